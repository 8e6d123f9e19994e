//! Lists the cache, from settings and headers alone.

use std::cmp::Reverse;
use std::fs::{self, Metadata};
use std::path::Path;
use std::time::SystemTime;

use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Method, Tensors};
use halfbyte_core::models::Checkpoint;
use pollster::block_on;

use super::names::FileName;
use super::snapshot::Snapshot;
use super::store::{HubCache, commits, files_under, refs};
use crate::cached::{CachedModel, CachedRevision, Readiness};
use crate::files::Files;
use crate::gguf;

const VOCABULARIES: [&str; 4] = ["tokenizer.json", "tokenizer.model", "vocab.json", "qwen.tiktoken"];

impl HubCache {
    /// Every model, whichever program put it there. Whatever else is in the cache is passed over.
    pub fn models(&self) -> Result<Vec<CachedModel>> {
        Ok(self.folders()?.into_iter().map(|(id, folder)| describe_model(id, &self.path.join(folder))).collect())
    }
}

fn describe_model(id: String, root: &Path) -> CachedModel {
    let files = |folder| files_under(&root.join(folder)).unwrap_or_default().into_iter();
    // A blob may be a link into the store that models share, and without links a snapshot holds its own files.
    let blobs = files("blobs").filter_map(|(path, _)| fs::metadata(path).ok());
    let contents = blobs.chain(files("snapshots").map(|(_, metadata)| metadata)).filter(Metadata::is_file);
    let contents = Vec::from_iter(contents);
    let newest = contents.iter().filter_map(|metadata| metadata.modified().ok()).max();

    let refs = refs(root);
    let mut revisions = Vec::from_iter(commits(root).into_iter().map(|commit| {
        let names = refs.iter().filter(|(_, target)| *target == commit).map(|(name, _)| name.to_string()).collect();
        describe_revision(&Snapshot::new(root.to_owned(), commit), names)
    }));
    revisions.sort_by_cached_key(|revision| {
        Reverse((revision.refs.iter().any(|name| name == "main"), modified(&revision.folder)))
    });
    let bytes = contents.iter().map(Metadata::len).sum();
    CachedModel { id, bytes, modified: newest.unwrap_or_else(|| modified(root)), revisions }
}

fn modified(path: &Path) -> SystemTime {
    fs::metadata(path).and_then(|metadata| metadata.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}

fn describe_revision(snapshot: &Snapshot, refs: Vec<String>) -> CachedRevision {
    let (format, readiness) = match (gguf::advice_on_folder(&snapshot.folder()), snapshot.checkpoint()) {
        (Some(advice), _) => (Some("gguf"), Readiness::Unsupported(advice)),
        (None, Ok(checkpoint)) => {
            let declared = checkpoint.declared.as_ref();
            let format = declared.map_or(Some("dense"), |declared| declared.method().map(Method::name));
            (format, lack(snapshot, &checkpoint).map_or(Readiness::Whole, Readiness::Incomplete))
        }
        (None, Err(error)) if has_all_of_its_config(snapshot) => (None, Readiness::Unsupported(error.to_string())),
        (None, Err(error)) => (None, Readiness::Incomplete(error.to_string())),
    };
    CachedRevision { commit: snapshot.commit().as_str().to_owned(), refs, folder: snapshot.folder(), format, readiness }
}

/// Whether `config.json` is sound, or the commit is known to have none.
fn has_all_of_its_config(snapshot: &Snapshot) -> bool {
    FileName::parse("config.json").is_some_and(|config| {
        if snapshot.has(&config) { snapshot.is_sound_json(&config) } else { snapshot.unaccounted(&[config]).is_empty() }
    })
}

/// What a snapshot with good settings still needs.
fn lack(snapshot: &Snapshot, checkpoint: &Checkpoint) -> Option<String> {
    let folder = snapshot.folder();
    match block_on(Tensors::open(&Files::new(&folder), &checkpoint.weight_files)) {
        Err(error) => Some(error.to_string()),
        Ok(None) => Some("has no weights".to_owned()),
        Ok(Some(_)) if VOCABULARIES.iter().any(|name| folder.join(name).is_file()) => None,
        Ok(Some(_)) => Some("has no tokenizer".to_owned()),
    }
}
