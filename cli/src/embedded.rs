//! Loading and quantizing for a program that holds halfbyte, such as Python. It names its settings by the command line's
//! flags, so that both have the same defaults, limits and notices.

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, anyhow};
use clap::{Args, Command, FromArgMatches};
use halfbyte::Model;
use halfbyte::internal::Workload;

use crate::commands::quantize::Quantize;
pub use crate::console::{Output, divert};
use crate::flags::ServingFlags;
use crate::foreign::{ForBatch, ForeignFlags};

/// Room for the prefixes of some long conversations. With no bound, old prompts would in time fill the memory.
const IDLE_CACHE_TOKENS: usize = 1 << 16;

#[derive(Args)]
struct Load {
    #[command(flatten)]
    serving: ServingFlags,
    #[command(flatten)]
    foreign: ForeignFlags<ForBatch>,
}

/// Loads a model as `halfbyte batch` would with these arguments. It fails soon after `interrupted` is set.
pub fn load(arguments: Vec<OsString>, interrupted: Arc<AtomicBool>) -> Result<Model> {
    let Load { serving, foreign } = parse(arguments)?;
    foreign.check()?;
    let (_, defaults) = serving.settings()?;
    let folder = serving.model.folder()?.interruptible(interrupted);
    let workload = Workload { idle_cache_tokens: Some(IDLE_CACHE_TOKENS), ..Workload::default() };
    serving.load_folder(folder, defaults, workload)
}

/// Does what `halfbyte quantize` would with these arguments, and returns its report as JSON.
pub fn quantize(arguments: Vec<OsString>) -> Result<String> {
    Ok(serde_json::to_string(&parse::<Quantize>(arguments)?.convert()?)?)
}

fn parse<Flags: Args + FromArgMatches>(arguments: Vec<OsString>) -> Result<Flags> {
    let parser = Flags::augment_args(Command::new("halfbyte").no_binary_name(true));
    parser.try_get_matches_from(arguments).and_then(|matches| Flags::from_arg_matches(&matches)).map_err(|usage| {
        // Only the first paragraph is about the mistake. The others are about `--help`.
        let text = usage.to_string();
        let mistake = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
        anyhow!(Vec::from_iter(mistake.map(str::trim)).join(" "))
    })
}
