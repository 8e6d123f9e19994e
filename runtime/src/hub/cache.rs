//! One model's part of the cache, laid out as `huggingface_hub` does it.
//!
//! ```text
//! .locks/models--owner--name/ETAG.lock        held while that blob is written or linked
//! .locks/models--owner--name/halfbyte.lock    held while the model is downloaded or removed
//! models--owner--name/
//!     blobs/ETAG                              verified content; ETAG.incomplete until then
//!     refs/REVISION                           a commit hash, with no newline
//!     snapshots/COMMIT/FILE                   a relative link to a blob
//!     .no_exist/COMMIT/FILE                   an empty file: the commit has no FILE
//!     trees/COMMIT.json                       the commit's files, where huggingface_hub has listed them
//!     .halfbyte/verdicts/PATH                 whether the file at PATH in this folder matched its hash
//!     .halfbyte/replaced/COMMIT/FILE          what a small FILE held when it was found changed
//! ```

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

use halfbyte_core::Result;

use super::disk::{create_parent, disk_error};
use super::id::ModelId;
use super::locks::{self, locks_of};
use super::names::{Commit, Etag, FileName};
use super::settings::Settings;
use super::snapshot::Snapshot;

pub(super) struct Cache<'a> {
    id: &'a ModelId,
    root: PathBuf,
    locks: PathBuf,
    symlinks: bool,
}

/// The right to write one blob, until dropped.
pub(super) struct BlobLock {
    _file: Option<File>,
    /// Where the content goes until it is verified.
    pub partial: PathBuf,
    pub blob: PathBuf,
}

impl<'a> Cache<'a> {
    pub(super) fn new(settings: &Settings, id: &'a ModelId) -> Self {
        let root = settings.cache.join(id.folder());
        let locks = settings.cache.join(locks_of(id.folder()));
        Self { id, root, locks, symlinks: settings.symlinks }
    }

    pub(super) fn snapshot(&self, commit: Commit) -> Snapshot {
        Snapshot::new(self.root.clone(), commit)
    }

    /// The snapshot that the revision stood for when it was last fetched.
    pub(super) fn current(&self) -> Option<Snapshot> {
        let commit = self.id.commit().or_else(|| Commit::parse(fs::read_to_string(self.ref_path()).ok()?.trim()))?;
        Some(self.snapshot(commit))
    }

    /// Writes nothing if nothing changes, so a cache that is up to date can be read-only.
    pub(super) fn set_current(&self, commit: &Commit) -> Result<()> {
        if self.current().is_some_and(|current| current.commit() == commit) {
            return Ok(());
        }
        self.replace(&self.ref_path(), |scratch| fs::write(scratch, commit.as_str()))
    }

    /// Keeps the model from being removed until the result is dropped.
    pub(super) fn exclude_removal(&self) -> Option<File> {
        locks::exclude_removal(&self.locks)
    }

    /// Takes the blob's lock, calling `on_wait` first if someone else has it.
    pub(super) fn lock_blob(&self, etag: &Etag, on_wait: impl FnOnce()) -> Result<BlobLock> {
        let path = self.locks.join(format!("{}.lock", etag.as_str()));
        let blob = self.root.join("blobs").join(etag.as_str());
        create_parent(&path)?;
        create_parent(&blob)?;
        let lock = locks::open(&path).map_err(disk_error(&path))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                on_wait();
                lock.lock().map_err(disk_error(&path))?;
            }
            // Some network file systems have no locks. A private file is still safe, but a later run cannot resume it.
            Err(TryLockError::Error(_)) => return Ok(BlobLock { _file: None, partial: self.scratch(), blob }),
        }
        Ok(BlobLock { _file: Some(lock), partial: blob.with_extension("incomplete"), blob })
    }

    /// Makes a verified blob visible as `file`. Without links a `fresh` blob is moved, as nothing points to it yet, and
    /// an older one is copied.
    pub(super) fn link(&self, lock: &BlobLock, fresh: bool, snapshot: &Snapshot, file: &FileName) -> Result<()> {
        let mut target: PathBuf = file.as_str().split('/').map(|_| "..").chain(["..", "blobs"]).collect();
        target.extend(lock.blob.file_name());
        self.replace(&snapshot.path(file), |scratch| {
            if self.symlinks && symlink(&target, scratch).is_ok() {
                Ok(())
            } else if fresh {
                fs::rename(&lock.blob, scratch)
            } else {
                fs::copy(&lock.blob, scratch).and_then(|_| File::options().write(true).open(scratch)?.sync_all())
            }
        })
    }

    /// Has `make` create a file out of sight, then puts it at `path` in one step.
    fn replace(&self, path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let scratch = self.scratch();
        create_parent(&scratch)?;
        create_parent(path)?;
        let outcome = make(&scratch).and_then(|()| fs::rename(&scratch, path));
        if outcome.is_err() {
            let _ = fs::remove_file(&scratch);
        }
        outcome.map_err(disk_error(path))
    }

    /// A temporary file's path. The name is random, because containers that share a cache also share process ids.
    fn scratch(&self) -> PathBuf {
        self.root.join("blobs").join(format!("{:016x}.incomplete", RandomState::new().hash_one(())))
    }

    fn ref_path(&self) -> PathBuf {
        self.root.join("refs").join(self.id.revision())
    }
}

fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, link);
}
