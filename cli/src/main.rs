//! The `halfbyte` command. Results go to stdout, all else to stderr. It exits 0, 1 for a failure, or 2 for bad usage.

mod commands;
mod console;
mod flags;
mod foreign;
mod input;

use std::process::ExitCode;

use clap::{Arg, CommandFactory, FromArgMatches, Parser};

use commands::{bench, chat, doctor, eval, inspect, quantize, run, serve};

const EXAMPLES: &str = "\
Examples:
  halfbyte run Qwen/Qwen2.5-0.5B-Instruct-AWQ \"Why is the sky blue?\"
  halfbyte chat ~/models/my-model --quantize int8
  halfbyte serve Qwen/Qwen2.5-0.5B-Instruct-AWQ --port 8000
  halfbyte quantize ./my-model -o ./my-model-awq
  halfbyte bench ./my-model --prompt-tokens 512 --json";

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
}

fn main() -> ExitCode {
    let parser = Command::command().mut_subcommands(|command| command.mut_args(accept_underscores));
    let outcome = match Command::from_arg_matches(&parser.get_matches_from(foreign::arguments()))
        .unwrap_or_else(|usage| usage.exit())
    {
        Command::Run(command) => command.execute(),
        Command::Chat(command) => command.execute(),
        Command::Serve(command) => command.execute(),
        Command::Quantize(command) => command.execute(),
        Command::Bench(command) => command.execute(),
        Command::Eval(command) => command.execute(),
        Command::Inspect(command) => command.execute(),
        Command::Doctor(command) => command.execute(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has all that it wants.
        Err(error) if console::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            console::log(format_args!("error: {error:#}"));
            ExitCode::from(if error.is::<flags::Usage>() { 2 } else { 1 })
        }
    }
}

fn accept_underscores(flag: Arg) -> Arg {
    match flag.get_long().filter(|name| name.contains('-')).map(|name| name.replace('-', "_")) {
        Some(alias) => flag.alias(alias),
        None => flag,
    }
}
