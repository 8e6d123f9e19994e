//! The `halfbyte` command. Results go to stdout, all else to stderr. It exits 0, 1 for a failure, or 2 for bad usage.
//!
//! This library is for halfbyte's own binary and Python wheel. Anything here may change in any release.

mod answering;
mod chat_template;
mod commands;
mod console;
pub mod embedded;
mod flags;
mod foreign;
mod input;
mod tips;
#[cfg(all(target_os = "linux", feature = "wgpu"))]
#[expect(unsafe_code, reason = "a C library takes this setting only from the environment")]
mod wayland;

use std::ffi::OsString;

use clap::{Arg, CommandFactory, FromArgMatches, Parser};
use clap_complete::Shell;

use commands::{batch, bench, chat, doctor, eval, inspect, list, pull, quantize, rm, run, serve};

const EXAMPLES: &str = "\
Examples:
  halfbyte run Qwen/Qwen2.5-0.5B-Instruct-AWQ \"Why is the sky blue?\"
  halfbyte chat ~/models/my-model --quantize int8
  halfbyte serve Qwen/Qwen2.5-0.5B-Instruct-AWQ --port 8000
  halfbyte quantize ./my-model -o ./my-model-awq
  halfbyte bench ./my-model --prompt \"Write a story.\" --json";

/// Runs 4-bit language models straight from a Hugging Face folder.
#[derive(Parser)]
#[command(name = "halfbyte", version, after_help = EXAMPLES, max_term_width = 110)]
enum Command {
    /// Answer one prompt
    Run(run::Run),
    /// Hold a conversation in the terminal
    Chat(chat::Chat),
    /// Serve OpenAI's HTTP API
    Serve(serve::Serve),
    /// Answer a file of prompts or requests
    Batch(batch::Batch),
    /// Download a model from the hub
    Pull(pull::Pull),
    /// List the downloaded models
    #[command(alias = "ls")]
    List(list::List),
    /// Remove a downloaded model
    #[command(alias = "remove")]
    Rm(rm::Rm),
    /// Make an AWQ or int8 folder from a dense model
    Quantize(quantize::Quantize),
    /// Measure speed and memory
    Bench(bench::Bench),
    /// Measure perplexity, or save logits
    Eval(eval::Eval),
    /// Describe a model without loading its weights
    Inspect(inspect::Inspect),
    /// List devices and check every kernel against the reference
    Doctor(doctor::Doctor),
    /// Print a completion script for a shell
    #[command(hide = true)]
    Completions { shell: Shell },
    /// Measure what a grammar costs to compile, for `serve`
    #[command(hide = true, name = halfbyte_server::TRIAL_COMMAND)]
    Trial { budget: usize },
}

/// Runs the command in `words`, and returns its exit code. It takes the process over: call it before any thread starts.
pub fn main(words: Vec<OsString>) -> u8 {
    #[cfg(all(target_os = "linux", feature = "wgpu"))]
    wayland::rule_out_if_absent();
    let parser = Command::command().mut_subcommands(|command| command.mut_args(accept_underscores));
    let words = foreign::respell(&parser, words);
    let matches = parser.try_get_matches_from(words).unwrap_or_else(|usage| tips::without_false_tip(usage).exit());
    let outcome = match Command::from_arg_matches(&matches).unwrap_or_else(|usage| usage.exit()) {
        Command::Run(command) => command.execute(),
        Command::Chat(command) => command.execute(),
        Command::Serve(command) => command.execute(),
        Command::Batch(command) => command.execute(),
        Command::Pull(command) => command.execute(),
        Command::List(command) => command.execute(),
        Command::Rm(command) => command.execute(),
        Command::Quantize(command) => command.execute(),
        Command::Bench(command) => command.execute(),
        Command::Eval(command) => command.execute(),
        Command::Inspect(command) => command.execute(),
        Command::Doctor(command) => command.execute(),
        Command::Completions { shell } => completions(shell).and_then(console::emit),
        Command::Trial { budget } => halfbyte_server::run_trial(budget).map_err(Into::into).and_then(console::emit),
    };
    match outcome {
        Ok(()) => 0,
        // A closed pipe means that the reader, such as `head`, has all that it wants.
        Err(error) if console::is_closed_pipe(&error) => 0,
        Err(error) => {
            console::error(&error);
            if error.is::<flags::Usage>() { 2 } else { 1 }
        }
    }
}

fn completions(shell: Shell) -> anyhow::Result<String> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut as_in_help(&Command::command()), "halfbyte", &mut script);
    Ok(String::from_utf8(script)?)
}

/// A copy of `command` without its hidden flags and subcommands, which the generator would offer.
fn as_in_help(command: &clap::Command) -> clap::Command {
    clap::Command::new(command.get_name().to_owned())
        .about(command.get_about().cloned().unwrap_or_default())
        .version(command.get_version().and(Some(env!("CARGO_PKG_VERSION"))))
        .args(command.get_arguments().filter(|flag| !flag.is_hide_set()).cloned())
        .subcommands(command.get_subcommands().filter(|inner| !inner.is_hide_set()).map(as_in_help))
}

fn accept_underscores(flag: Arg) -> Arg {
    match flag.get_long().filter(|name| name.contains('-')).map(|name| name.replace('-', "_")) {
        Some(alias) => flag.alias(alias),
        None => flag,
    }
}

#[test]
fn completions_offer_what_help_shows_and_no_more() {
    for &shell in <Shell as clap::ValueEnum>::value_variants() {
        let script = completions(shell).unwrap();
        assert!(script.contains("cpu-kernels") && script.contains("doctor"), "{shell}");
        assert!(!script.contains("trust-remote-code") && !script.contains("completion script"), "{shell}");
    }
}
