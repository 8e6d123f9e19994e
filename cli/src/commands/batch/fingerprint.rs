//! Ties each record to its line and to the flags that decide answers, so that only the same job is resumed.

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use sha2::{Digest, Sha256};

use super::input::Line;

pub const ID_PREFIX: &str = "batch_req_";

/// Only those that are given count, so the list may grow at its end. The others, such as `--backend` and
/// `--max-batch-size`, may change between runs.
const DECISIVE_FLAGS: &[&str] = &[
    "model",
    "revision",
    "quantize",
    "chat_template",
    "hf_overrides",
    "rope_scaling_factor",
    "tool_call_parser",
    "generation_config",
    "override_generation_config",
    "default_chat_template_kwargs",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "seed",
    "max_tokens",
    "max_dynamic_patch",
    "raw",
    "system",
    "json_schema",
    "no_thinking",
    "adapters",
    "quantize_vision",
    "max_pixels",
];

/// A hash of those flags, as typed.
#[derive(Clone)]
pub struct Fingerprint(Sha256);

impl Fingerprint {
    /// The `id` of the record that answers `line`.
    pub fn record_id(&self, line: &Line) -> String {
        let digest = self.0.clone().chain_update(format!("{}\0", line.number)).chain_update(&line.bytes).finalize();
        format!("{ID_PREFIX}{digest:.32x}")
    }
}

impl FromArgMatches for Fingerprint {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut hash = Sha256::new();
        for &flag in DECISIVE_FLAGS.iter().filter(|flag| matches.value_source(flag) == Some(ValueSource::CommandLine)) {
            for value in matches.get_raw(flag).into_iter().flatten() {
                hash.update(format!("{flag}={}\0", value.display()));
            }
        }
        Ok(Self(hash))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|fingerprint| *self = fingerprint)
    }
}

impl Args for Fingerprint {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
