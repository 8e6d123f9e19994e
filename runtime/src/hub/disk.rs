//! Writing to the cache's folders, with errors that say what to try.

use std::path::Path;
use std::{fs, io};

use halfbyte_core::{Error, Result};

pub(super) fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(disk_error(parent)))
}

pub(super) fn disk_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        Error::file(
            path.display(),
            format!("{error}; check free space and permissions, or set HF_HUB_CACHE to another folder"),
        )
    }
}

pub(super) fn removal_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::file(path.display(), format!("cannot be removed: {error}; check its permissions and try again"))
}
