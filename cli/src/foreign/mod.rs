//! The flags of lmdeploy and TensorRT-LLM that do nothing here, or that cannot be honoured. They are not in `--help`.

use std::ffi::OsString;
use std::marker::PhantomData;

use anyhow::Result;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::console;
use crate::flags::Usage;

/// What is done about a flag that was given.
pub enum Handling {
    /// Tells the user why the flag changes nothing.
    Notice(&'static str),
    /// Refuses any value but the harmless one, and says why.
    Refuse(Option<&'static str>, &'static str),
}

use Handling::{Notice, Refuse};

const ONE_PROCESS: &str = "one server runs one replica on one machine; start several behind a router";
/// The flags that take no value.
const SWITCHES: [&str; 9] = [
    "trust-remote-code",
    "enable-prefix-caching",
    "enable-metrics",
    "search-scale",
    "load-model-on-cpu",
    "per-group",
    "int8-kv-cache",
    "per-token",
    "per-channel",
];

/// One command's flags.
pub trait Table {
    const FLAGS: &[(&str, Handling)];
}

pub struct ForServe;

impl Table for ForServe {
    const FLAGS: &[(&str, Handling)] = &[
        ("dtype", Notice("each kernel has its own number format")),
        ("trust-remote-code", Notice("no code from a model's folder is ever run")),
        ("enable-prefix-caching", Notice("the prefix cache is always on")),
        ("enable-metrics", Notice("/metrics is always on")),
        ("cache-block-seq-len", Notice("a page always holds 32 tokens")),
        ("vision-max-batch-size", Notice("tiles are encoded one at a time")),
        ("reasoning-parser", Notice("the format of thinking is read from the tokenizer")),
        ("adapters", Refuse(None, "merge the LoRA into the model first")),
        ("dp", Refuse(Some("1"), ONE_PROCESS)),
        ("ep", Refuse(Some("1"), ONE_PROCESS)),
        ("nnodes", Refuse(Some("1"), ONE_PROCESS)),
    ];
}

pub struct ForQuantize;

const ANY_RANKS: &str = "one folder serves any number of devices";
const WEIGHTS_ONLY: &str = "only weights are quantized";

impl Table for ForQuantize {
    const FLAGS: &[(&str, Handling)] = &[
        ("search-scale", Notice("scales are always searched")),
        ("batch-size", Notice("samples are streamed")),
        ("device", Notice("--backend says where layers run")),
        ("dtype", Notice("an AWQ folder is f16, and an int8 one keeps the model's type")),
        ("trust-remote-code", Notice("no code from a model's folder is ever run")),
        ("load-model-on-cpu", Notice("one layer is in memory at a time")),
        ("workers", Notice("--threads sets the threads")),
        ("tp-size", Notice(ANY_RANKS)),
        ("pp-size", Notice(ANY_RANKS)),
        ("per-group", Notice("4-bit weights are always in groups")),
        ("per-channel", Notice("int8 always has one scale for each output")),
        ("per-token", Refuse(None, WEIGHTS_ONLY)),
        ("smoothquant", Refuse(None, WEIGHTS_ONLY)),
        ("int8-kv-cache", Refuse(None, "that needs no calibration here; run any model with --kv-cache int8")),
    ];
}

/// The command line, with `serve api_server` as `serve` and `lite auto_awq` as `quantize`.
pub fn arguments() -> Vec<OsString> {
    let mut all = Vec::from_iter(std::env::args_os());
    for (theirs, ours) in [(["serve", "api_server"], "serve"), (["lite", "auto_awq"], "quantize")] {
        if all.get(1..3).is_some_and(|words| words == theirs) {
            all.splice(1..3, [ours.into()]);
        }
    }
    all
}

/// Those of the flags that were given, with their first values.
pub struct ForeignFlags<T>(Vec<(usize, String)>, PhantomData<T>);

impl<T: Table> ForeignFlags<T> {
    /// Shows a notice for each flag that does nothing, and refuses any that cannot be honoured.
    pub fn check(&self) -> Result<()> {
        for (index, value) in &self.0 {
            match T::FLAGS[*index] {
                (name, Notice(why)) => console::notice(format_args!("--{name} changes nothing: {why}")),
                (_, Refuse(Some(harmless), _)) if value == harmless => {}
                (name, Refuse(_, why)) => {
                    let given = format!("--{name} {value}");
                    return Err(Usage(format!("{} is not supported: {why}", given.trim_end())).into());
                }
            }
        }
        Ok(())
    }
}

impl<T: Table> Args for ForeignFlags<T> {
    fn augment_args(command: Command) -> Command {
        command.args(T::FLAGS.iter().map(|&(name, _)| {
            let flag = Arg::new(name).long(name).hide(true).action(ArgAction::Set);
            match name {
                _ if SWITCHES.contains(&name) => flag.num_args(0).default_missing_value(""),
                "adapters" => flag.num_args(1..),
                _ => flag,
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Table> FromArgMatches for ForeignFlags<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = T::FLAGS.iter().enumerate();
        let given = given.filter_map(|(index, (name, _))| Some((index, matches.get_one::<String>(name)?.clone())));
        Ok(Self(given.collect(), PhantomData))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
