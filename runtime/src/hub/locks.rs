//! Keeps a model's downloads and its removal apart. On a file system with no locks, neither can see the other.

use std::fs::{File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use halfbyte_core::{Error, Result};

use super::disk::create_parent;
use super::store::files_under;

/// Downloads share this lock from their first file to their last, and a removal has it alone.
const MODEL_LOCK: &str = "halfbyte.lock";

/// Where in the cache the locks of a model's `folder` are.
pub(super) fn locks_of(folder: impl AsRef<Path>) -> PathBuf {
    Path::new(".locks").join(folder)
}

/// Reading is enough to lock a file that another user of a shared cache created.
pub(super) fn open(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).append(true).create(true).open(path);
    file.or_else(|error| File::open(path).map_err(|_| error))
}

/// Keeps removals out until the result is dropped. A cache that cannot be written needs no lock.
pub(super) fn exclude_removal(locks: &Path) -> Option<File> {
    loop {
        let lock = open_model_lock(locks)?;
        lock.lock_shared().ok()?;
        // A removal that was waited for has taken the file with it.
        if locks.join(MODEL_LOCK).exists() {
            return Some(lock);
        }
    }
}

/// Fails if any program is downloading the model, and keeps halfbyte's downloads out until the result is dropped.
pub(super) fn exclude_downloads(locks: &Path, id: &str) -> Result<Option<File>> {
    let is_taken = |lock: &File| matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
    let model_lock = open_model_lock(locks);
    // `huggingface_hub` takes only the lock of the blob that it is writing.
    let files = files_under(locks).unwrap_or_default();
    let blob_locks = files.iter().filter(|(path, metadata)| metadata.is_file() && !path.ends_with(MODEL_LOCK));
    let mut blob_locks = blob_locks.filter_map(|(path, _)| File::open(path).ok());
    if model_lock.as_ref().is_some_and(is_taken) || blob_locks.any(|lock| is_taken(&lock)) {
        return Err(Error::file(id, "is being downloaded; stop that download or wait for it, and try again"));
    }
    Ok(model_lock)
}

fn open_model_lock(locks: &Path) -> Option<File> {
    let path = locks.join(MODEL_LOCK);
    create_parent(&path).ok()?;
    open(&path).ok()
}
