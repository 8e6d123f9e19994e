//! The store in which `huggingface_hub` keeps large files once for all repositories. halfbyte never adds to it.
//!
//! ```text
//! blobs/.huggingface-shared-blobs    the layout's version
//! blobs/XX/HASH                      content, which a repository's blobs/ETAG links to
//! blobs/XX/HASH.refs                 a line for each link that was ever made, as a path in the cache
//! blobs/XX/HASH.lock                 held while a link is made or the content is removed
//! ```

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::locks;

const LAYOUT_VERSION: &str = "1";

pub(super) struct SharedBlob<'a> {
    cache: &'a Path,
    path: &'a Path,
}

impl<'a> SharedBlob<'a> {
    /// `None` unless `path`, which is canonical, is content in a store of the known layout.
    pub(super) fn at(cache: &'a Path, path: &'a Path) -> Option<Self> {
        let store = cache.canonicalize().ok()?.join("blobs");
        let is_in_store = path.parent()?.parent()? == store;
        let version = || fs::read_to_string(store.join(".huggingface-shared-blobs"));
        (is_in_store && version().is_ok_and(|version| version.trim() == LAYOUT_VERSION)).then_some(Self { cache, path })
    }

    /// Returns the bytes freed. Content stays unless its list of links shows that none is left.
    pub(super) fn remove_if_unused(&self) -> io::Result<u64> {
        let lock = locks::open(&self.path.with_added_extension("lock"))?;
        let manifest = self.path.with_added_extension("refs");
        let Ok(links) = lock.lock().and_then(|()| fs::read_to_string(&manifest)) else { return Ok(0) };
        let may_be_live = |link: &str| match self.cache.join(link).canonicalize() {
            Ok(target) => target == self.path,
            Err(error) => error.kind() != ErrorKind::NotFound,
        };
        if links.lines().any(may_be_live) {
            return Ok(0);
        }
        let bytes = fs::metadata(self.path)?.len() + links.len() as u64;
        fs::remove_file(self.path)?;
        fs::remove_file(manifest)?;
        Ok(bytes)
    }
}
