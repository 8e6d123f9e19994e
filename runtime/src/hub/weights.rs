//! Which of a repository's files are its weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use halfbyte_core::checkpoint::{Document, WEIGHT_FILES};
use halfbyte_core::{Error, Result};
use serde::Deserialize;

use super::api::Listing;
use super::id::ModelId;
use super::names::FileName;

/// A way of storing weights, named by the file that a loader opens first.
#[derive(Clone, Copy)]
pub(super) struct Layout(&'static str);

impl Layout {
    /// The preferred layout among those whose entry file `exists`.
    pub(super) fn find(exists: impl Fn(&FileName) -> bool) -> Option<Self> {
        WEIGHT_FILES.into_iter().map(Self).find(|layout| exists(&layout.entry()))
    }

    pub(super) fn of(id: &ModelId, listing: &Listing) -> Result<Self> {
        Self::find(|file| listing.has(file)).ok_or_else(|| {
            let has = |suffix: &&str| listing.files.iter().any(|file| file.ends_with(suffix));
            let others = [".gguf", ".pt", ".onnx"].into_iter().find(has);
            Error::Download(format!(
                "{id}: the repository has none of {} at its top level{}; pick a safetensors copy of the model",
                WEIGHT_FILES.join(", "),
                others.map(|suffix| format!(", and halfbyte does not read {suffix} files")).unwrap_or_default(),
            ))
        })
    }

    pub(super) fn entry(self) -> FileName {
        FileName::literal(self.0)
    }

    /// The further files that the entry file at `path` names.
    pub(super) fn shards(self, path: &Path) -> Result<BTreeSet<FileName>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        let Some(kind) = self.0.strip_suffix(".index.json").and_then(|name| name.rsplit('.').next()) else {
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
}
