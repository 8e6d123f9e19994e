//! What the cache has of one commit, and whether that is enough.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use halfbyte_core::Result;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::disk::{create_parent, disk_error};
use super::names::{Commit, FileName};
use super::weights::Layout;

pub(super) struct Snapshot {
    /// The model's folder in the cache.
    root: PathBuf,
    commit: Commit,
}

#[derive(Deserialize)]
struct Tree {
    files: HashMap<String, IgnoredAny>,
}

impl Snapshot {
    pub(super) fn new(root: PathBuf, commit: Commit) -> Self {
        Self { root, commit }
    }

    pub(super) fn commit(&self) -> &Commit {
        &self.commit
    }

    pub(super) fn folder(&self) -> PathBuf {
        self.root.join("snapshots").join(self.commit.as_str())
    }

    pub(super) fn create(&self) -> Result<()> {
        let folder = self.folder();
        fs::create_dir_all(&folder).map_err(disk_error(&folder))
    }

    pub(super) fn path(&self, file: &FileName) -> PathBuf {
        self.folder().join(file.to_path())
    }

    /// A link whose blob was deleted does not count.
    pub(super) fn has(&self, file: &FileName) -> bool {
        self.path(file).is_file()
    }

    pub(super) fn has_weights(&self) -> bool {
        let shards = Layout::find(|file| self.has(file)).map(|layout| layout.shards(&self.path(&layout.entry())));
        matches!(shards, Some(Ok(shards)) if shards.iter().all(|shard| self.has(shard)))
    }

    /// Whether the snapshot can stand in for the hub. It must have all the weights, no lost document, and not every
    /// document in doubt.
    pub(super) fn can_serve(&self, documents: &[FileName], weights: bool) -> bool {
        let is_dangling = |file| self.path(file).is_symlink() && !self.has(file);
        self.folder().is_dir()
            && (!weights || self.has_weights())
            && !documents.iter().any(is_dangling)
            && (documents.iter().any(|file| self.has(file)) || self.unaccounted(documents).is_empty())
    }

    /// The documents that are neither here nor known to be absent from the commit.
    pub(super) fn unaccounted<'a>(&self, documents: &'a [FileName]) -> Vec<&'a str> {
        let tree = self.tree();
        let absent = |file: &FileName| {
            self.marker(file).is_file() || tree.as_ref().is_some_and(|tree| !tree.files.contains_key(file.as_str()))
        };
        documents.iter().filter(|file| !self.has(file) && !absent(file)).map(FileName::as_str).collect()
    }

    /// The marker only saves a request, so a read-only cache may go without.
    pub(super) fn mark_absent(&self, file: &FileName) {
        let marker = self.marker(file);
        if !marker.exists() && create_parent(&marker).is_ok() {
            let _ = fs::write(marker, "");
        }
    }

    fn marker(&self, file: &FileName) -> PathBuf {
        self.root.join(".no_exist").join(self.commit.as_str()).join(file.to_path())
    }

    fn tree(&self) -> Option<Tree> {
        let path = self.root.join("trees").join(self.commit.as_str()).with_extension("json");
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }
}
