//! What the cache has of one commit, and whether that is enough.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Document, Source, WEIGHT_FILES};
use halfbyte_core::models::Checkpoint;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::disk::{create_parent, disk_error};
use super::integrity::{Condition, Stored};
use super::names::{Commit, Etag, FileName};
use super::weights::{entries, shards};
use crate::files::Files;
use crate::report::{Report, Reporter};

/// People edit settings and templates in the cache, and those are smaller than this.
const MAX_EDITED_BYTES: u64 = 1 << 20;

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

    /// `None` if the file was never here. `etag` is its hash, if the hub has said.
    pub(super) fn condition(&self, file: &FileName, etag: Option<&Etag>, report: Reporter) -> Option<Condition> {
        if !self.has(file) {
            return self.path(file).is_symlink().then_some(Condition::Damaged);
        }
        let on_wait = || report(Report::Notice(&format!("checking the cached {file}")));
        let condition = match self.linked_etag(file) {
            Some(linked) => self.blob(&linked).condition(Some(&linked), on_wait),
            None => self.unlinked(file).condition(etag, on_wait),
        };
        Some(if condition == Condition::Damaged && self.is_sound_json(file) { Condition::Edited } else { condition })
    }

    pub(super) fn is_sound_json(&self, file: &FileName) -> bool {
        let parses =
            |bytes| Document::new(file.as_str(), bytes).and_then(|text| text.json::<HashMap<String, IgnoredAny>>());
        file.as_str().ends_with(".json") && fs::read(self.path(file)).is_ok_and(|bytes| parses(bytes).is_ok())
    }

    /// The condition of each of `documents` that is here and, if `weights`, of each file of those.
    pub(super) fn survey(&self, documents: &[FileName], weights: bool, report: Reporter) -> Vec<(FileName, Condition)> {
        let mut files = documents.to_vec();
        for entry in self.weight_entries().into_iter().filter(|_| weights) {
            files.extend(shards(&entry, &self.path(&entry)).unwrap_or_default());
            files.push(entry);
        }
        files.into_iter().filter_map(|file| self.condition(&file, None, report).map(|found| (file, found))).collect()
    }

    /// Records that `file` has just been verified. A link's verdict is its blob's.
    pub(super) fn mark_intact(&self, file: &FileName, etag: &Etag) {
        if self.linked_etag(file).is_none() {
            self.unlinked(file).mark_intact(etag);
        }
    }

    /// Copies a file, or else its `blob`, that is about to be replaced, if someone may have edited it, and says where to.
    pub(super) fn keep_copy(&self, file: &FileName, blob: &Path) -> Result<Option<PathBuf>> {
        let path = if self.has(file) { self.path(file) } else { blob.to_owned() };
        if !fs::metadata(&path).is_ok_and(|found| (1..=MAX_EDITED_BYTES).contains(&found.len())) {
            return Ok(None);
        }
        let copy = self.root.join(".halfbyte/replaced").join(self.commit.as_str()).join(file.to_path());
        create_parent(&copy)?;
        fs::copy(path, &copy).map_err(disk_error(&copy))?;
        Ok(Some(copy))
    }

    pub(super) fn blob(&self, etag: &Etag) -> Stored {
        Stored::new(&self.root, &Path::new("blobs").join(etag.as_str()))
    }

    fn unlinked(&self, file: &FileName) -> Stored {
        Stored::new(&self.root, &Path::new("snapshots").join(self.commit.as_str()).join(file.to_path()))
    }

    /// A blob is named by its hash.
    fn linked_etag(&self, file: &FileName) -> Option<Etag> {
        Etag::parse(fs::read_link(self.path(file)).ok()?.file_name()?.to_str()?)
    }

    pub(super) fn checkpoint(&self) -> Result<Checkpoint> {
        pollster::block_on(Checkpoint::open(&Files::new(&self.folder())))
    }

    /// The files of weights that the settings here prefer.
    pub(super) fn named_weight_files(&self) -> Vec<String> {
        self.checkpoint().map_or_else(|_| WEIGHT_FILES.map(String::from).into(), |checkpoint| checkpoint.weight_files)
    }

    /// The files here that a loader would start from, even if they are links to nothing.
    fn weight_entries(&self) -> Vec<FileName> {
        let files = pollster::block_on(Files::new(&self.folder()).list()).unwrap_or_default();
        entries(&files, &self.named_weight_files()).unwrap_or_default()
    }

    pub(super) fn has_weights(&self) -> bool {
        let is_whole = |entry: &FileName| {
            self.has(entry)
                && shards(entry, &self.path(entry)).is_ok_and(|shards| shards.iter().all(|shard| self.has(shard)))
        };
        let entries = self.weight_entries();
        !entries.is_empty() && entries.iter().all(is_whole)
    }

    /// Whether the snapshot can stand in for the hub. It must have all the weights, and not every document in doubt.
    pub(super) fn can_serve(&self, documents: &[FileName], weights: bool) -> bool {
        self.folder().is_dir()
            && (!weights || self.has_weights())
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
