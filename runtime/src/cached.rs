//! What the hub cache holds, as plain data.

use std::path::PathBuf;
use std::time::SystemTime;

/// One repository's part of the cache.
pub struct CachedModel {
    /// `owner/name`, or the bare name that a few old repositories have.
    pub id: String,
    /// The size of its files and unfinished downloads. A file that revisions share counts once.
    pub bytes: u64,
    /// When a file last arrived.
    pub modified: SystemTime,
    /// `main` first, and then the newest.
    pub revisions: Vec<CachedRevision>,
}

/// One commit of a [`CachedModel`].
pub struct CachedRevision {
    /// The full hash.
    pub commit: String,
    /// The branches and tags that stand for it.
    pub refs: Vec<String>,
    /// Its snapshot.
    pub folder: PathBuf,
    /// `dense`, `gguf`, or the quantization that its settings name.
    pub format: Option<&'static str>,
    /// Whether it can run.
    pub readiness: Readiness,
}

/// What a revision's settings and headers show, with the reason if it cannot run. No file is hashed for this.
pub enum Readiness {
    /// It runs with no network.
    Whole,
    /// A file is missing or damaged, and a download would mend that.
    Incomplete(String),
    /// halfbyte does not run it.
    Unsupported(String),
}
