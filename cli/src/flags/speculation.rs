//! vLLM's and lmdeploy's spellings of `--draft-model`.

use std::path::PathBuf;

use clap::Args;
use halfbyte::Drafter;
use serde_json::Value;

use super::json::{Object, merged, object};
use crate::console;

#[derive(Args)]
pub struct SpeculationFlags {
    /// vLLM's: a method, and perhaps a model
    #[arg(long, value_name = "JSON", value_parser = object, hide = true, conflicts_with = "draft_model")]
    speculative_config: Vec<Object>,
    /// lmdeploy's method
    #[arg(long, value_name = "NAME", hide = true, conflicts_with_all = ["draft_model", "speculative_config"])]
    speculative_algorithm: Option<String>,
    /// lmdeploy's model
    #[arg(long, value_name = "MODEL", hide = true, conflicts_with_all = ["draft_model", "speculative_config"])]
    speculative_draft_model: Option<String>,
}

/// Reads the value of `--draft-model`. A folder that is called `mtp` can be given as `./mtp`.
pub fn drafter(value: PathBuf) -> Drafter {
    if value.as_os_str() == "mtp" { Drafter::Mtp } else { Drafter::Model(value) }
}

impl SpeculationFlags {
    /// The drafter that they ask for, or else why they change nothing.
    pub fn drafter(&self) -> Result<Option<Drafter>, String> {
        let config = merged(&self.speculative_config);
        let field = |name: &str| config.get(name).and_then(Value::as_str);
        let method = self.speculative_algorithm.as_deref().or(field("method"));
        let model = self.speculative_draft_model.as_deref().or(field("model"));
        // vLLM takes `ngram` as a model too.
        match (method, model) {
            (Some("ngram"), _) | (None, None | Some("ngram")) => Ok(None),
            (Some("mtp" | "qwen3_next_mtp" | "qwen3_5_mtp"), _) => Ok(Some(Drafter::Mtp)),
            (Some("draft_model") | None, Some(model)) => Ok(Some(Drafter::Model(model.into()))),
            (Some("draft_model"), None) => Err("it names no model".into()),
            (Some(method), _) => Err(format!("drafts come from prompt lookup or --draft-model, not {method}")),
        }
    }

    /// Tells the user of what they ask for in vain.
    pub fn show_notices(&self) {
        let config = merged(&self.speculative_config);
        let flag = if config.is_empty() { "--speculative-algorithm" } else { "--speculative-config" };
        let unread = Vec::from_iter(config.keys().map(String::as_str).filter(|key| !["method", "model"].contains(key)));
        if let Err(reason) = self.drafter() {
            console::notice(format_args!("{flag} changes nothing: {reason}"));
        } else if !unread.is_empty() {
            let unread = unread.join(", ");
            console::notice(format_args!("{flag}: {unread} changes nothing: each draft is as long as pays"));
        }
    }
}
