//! The flags of `lmdeploy serve api_server` that do nothing here, or that cannot be honoured. They are not in `--help`.

use std::ffi::OsString;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::console;
use crate::flags::Usage;

enum Fate {
    /// With why it changes nothing.
    Notice(&'static str),
    /// Any value but the one given, with why.
    Refuse(Option<&'static str>, &'static str),
}

use Fate::{Notice, Refuse};

const ONE_PROCESS: &str = "one server runs one replica on one machine; start several behind a router";
const SWITCHES: [&str; 4] = ["trust-remote-code", "eager-mode", "enable-prefix-caching", "enable-metrics"];
const FLAGS: [(&str, Fate); 15] = [
    ("dtype", Notice("each kernel has its own number format")),
    ("trust-remote-code", Notice("no code from a model's folder is ever run")),
    ("eager-mode", Notice("recorded graphs give the same results")),
    ("enable-prefix-caching", Notice("the prefix cache is always on")),
    ("enable-metrics", Notice("/metrics is always on")),
    ("cache-block-seq-len", Notice("a page always holds 32 tokens")),
    ("vision-max-batch-size", Notice("no architecture in this build takes images")),
    ("allowed-media-domains", Notice("no architecture in this build takes images")),
    ("tool-call-parser", Notice("the format of tool calls is read from the chat template")),
    ("reasoning-parser", Notice("the format of thinking is read from the tokenizer")),
    ("quant-policy", Refuse(Some("0"), "the KV cache is always f16")),
    ("adapters", Refuse(None, "merge the LoRA into the model first")),
    ("dp", Refuse(Some("1"), ONE_PROCESS)),
    ("ep", Refuse(Some("1"), ONE_PROCESS)),
    ("nnodes", Refuse(Some("1"), ONE_PROCESS)),
];

/// The command line, with `serve api_server` as `serve`.
pub fn arguments() -> Vec<OsString> {
    let mut all = Vec::from_iter(std::env::args_os());
    if all.get(1..3).is_some_and(|words| words == ["serve", "api_server"]) {
        all.remove(2);
    }
    all
}

/// Those of the flags that were given, with their first values.
pub struct ForeignFlags(Vec<(usize, String)>);

impl ForeignFlags {
    pub fn settle(&self) -> Result<()> {
        for (index, value) in &self.0 {
            match FLAGS[*index] {
                (name, Notice(why)) => console::notice(format_args!("--{name} changes nothing: {why}")),
                (_, Refuse(Some(harmless), _)) if value == harmless => {}
                (name, Refuse(_, why)) => return Err(Usage(format!("--{name} {value} is not supported: {why}")).into()),
            }
        }
        Ok(())
    }
}

impl Args for ForeignFlags {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.map(|(name, _)| {
            let flag = Arg::new(name).long(name).hide(true).action(ArgAction::Set);
            match name {
                _ if SWITCHES.contains(&name) => flag.num_args(0).default_missing_value(""),
                "adapters" | "allowed-media-domains" => flag.num_args(1..),
                _ => flag,
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for ForeignFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = FLAGS
            .iter()
            .enumerate()
            .filter_map(|(index, (name, _))| Some((index, matches.get_one::<String>(name)?.clone())));
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
