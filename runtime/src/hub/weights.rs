//! Which of a repository's files are its weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use halfbyte_core::checkpoint::{Document, WEIGHT_FILES, unnamed_weight_files};
use halfbyte_core::{Error, Result};
use serde::Deserialize;

use super::api::Listing;
use super::id::ModelId;
use super::names::FileName;

/// The files that a loader starts from: one file, an index, or shards that have none. They are empty where `files` has
/// no weights. `named` are those that the settings prefer.
pub(super) fn entries(files: &[String], named: &[String]) -> Result<Vec<FileName>, String> {
    let entries = match named.iter().find(|name| files.contains(name)) {
        Some(name) => vec![name.as_str()],
        None => unnamed_weight_files(files)?,
    };
    Ok(entries.into_iter().filter_map(FileName::parse).collect())
}

/// [`entries`] of a repository, which must have some.
pub(super) fn listed_entries(id: &ModelId, listing: &Listing, named: &[String]) -> Result<Vec<FileName>> {
    let files = Vec::from_iter(listing.files.iter().cloned());
    let entries =
        entries(&files, named).map_err(|problem| Error::Download(format!("{id}: the repository {problem}")))?;
    if entries.is_empty() {
        let others =
            [".gguf", ".pt", ".onnx"].into_iter().find(|suffix| files.iter().any(|file| file.ends_with(suffix)));
        return Err(Error::Download(format!(
            "{id}: the repository has none of {} or other safetensors at its top level{}; pick a safetensors copy of \
             the model",
            WEIGHT_FILES.join(", "),
            others.map(|suffix| format!(", and halfbyte does not read {suffix} files")).unwrap_or_default(),
        )));
    }
    Ok(entries)
}

/// The further files that `entry` names, once it is at `path`.
pub(super) fn shards(entry: &FileName, path: &Path) -> Result<BTreeSet<FileName>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let Some(kind) = entry.as_str().strip_suffix(".index.json").and_then(|name| name.rsplit('.').next()) else {
        return Ok(BTreeSet::new());
    };
    let broken = |cause: String| Error::file(path.display(), format!("{cause}; try another revision of the model"));
    let bytes = fs::read(path).map_err(|error| broken(error.to_string()))?;
    let index: Index = serde_json::from_str(Document::new(path.display().to_string(), bytes)?.text())
        .map_err(|error| broken(format!("is not an index of shards ({error})")))?;
    if index.weight_map.is_empty() {
        return Err(broken("names no shards".to_owned()));
    }
    let shard = |name: &String| match FileName::parse(name) {
        Some(file) if name.ends_with(&format!(".{kind}")) => Ok(file),
        _ => Err(broken(format!("names {name:?}, which is not a {kind} file inside the repository"))),
    };
    index.weight_map.values().map(shard).collect()
}
