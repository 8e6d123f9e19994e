//! Which of a folder's files hold its weights.

use std::collections::BTreeSet;

use super::{Documents, Fields};
use crate::Result;

/// The files that transformers starts from, best first. One that ends in `.json` is an index of shards.
pub const WEIGHT_FILES: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

/// The files that a folder's weights may start from, best first: transformers' own, and those that its settings name.
pub(crate) fn named_weight_files(config: &Fields, documents: &Documents) -> Result<Vec<String>> {
    let mut names = Vec::from_iter(config.optional::<String>("transformers_weights")?);
    names.extend(WEIGHT_FILES.map(String::from));
    if let Some(gptq) = Fields::of(documents, "quantize_config.json")?.or(config.child("quantization_config")?) {
        let usual = gptq.optional::<i64>("bits").ok().flatten().zip(gptq.optional::<i64>("group_size").ok().flatten());
        let usual = usual.map(|(bits, group)| format!("gptq_model-{bits}bit-{group}g"));
        for base in gptq.optional("model_file_base_name")?.into_iter().chain(usual) {
            names.extend(
                ["safetensors", "safetensors.index.json", "bin", "pt"].map(|suffix| format!("{base}.{suffix}")),
            );
        }
    }
    names.retain(|name| is_beside(name));
    Ok(names)
}

/// Whether a name stays within its folder.
pub(super) fn is_beside(name: &str) -> bool {
    !name.contains(['/', '\\', ':'])
}

/// The files to start from in a folder that has none of the named ones: its only index, its only file of weights, or
/// its only set of shards. If there are several, the error says so.
pub fn unnamed_weight_files(listing: &[String]) -> Result<Vec<&str>, String> {
    // `._` is how macOS saves a file's attributes elsewhere.
    let is_other = |name: &str| ["._", "adapter", "optimizer"].iter().any(|start| name.starts_with(start));
    let kinds =
        [("", ".safetensors.index.json"), ("", ".safetensors"), ("gptq_model", ".bin"), ("pytorch_model", ".bin")];
    for (start, end) in kinds {
        let is_of_kind = |name: &&str| {
            let name = name.to_lowercase();
            name.starts_with(start) && name.ends_with(end) && is_beside(&name) && !is_other(&name)
        };
        let mut files = Vec::from_iter(listing.iter().map(String::as_str).filter(is_of_kind));
        files.sort_unstable();
        match BTreeSet::from_iter(files.iter().map(|file| shard_set(file))).len() {
            0 => {}
            1 => return Ok(files),
            _ => {
                let fix = "name one as `transformers_weights` in config.json";
                return Err(format!(
                    "has several sets of weights, and nothing says which to run: {}; {fix}",
                    files.join(", ")
                ));
            }
        }
    }
    Ok(Vec::new())
}

/// What the shards `NAME-00001-of-00002.EXT` have in common. Any other file is a set of its own.
fn shard_set(file: &str) -> (&str, &str) {
    let parts = file.rsplit_once("-of-").map(|(start, end)| (start.trim_end_matches(char::is_numeric), end));
    parts.unwrap_or((file, ""))
}
