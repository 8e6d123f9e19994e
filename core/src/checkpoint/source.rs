//! Where a checkpoint's bytes come from.

use std::ops::Range;

use super::Documents;
use crate::{Error, Pending, Result};

/// The largest settings or tokenizer file that is read. Real ones stay under 40 MB.
const MAX_DOCUMENT_BYTES: u64 = 256 << 20;

/// A folder that can be read in ranges: on a disk, behind HTTP, or picked in a browser.
pub trait Source {
    /// How errors name the folder, with no trailing slash.
    fn name(&self) -> &str;

    /// A file's length, or `None` if there is no such file.
    fn size<'a>(&'a self, file: &'a str) -> Pending<'a, Option<u64>>;

    /// Exactly the bytes in `range`.
    fn read<'a>(&'a self, file: &'a str, range: Range<u64>) -> Pending<'a, Vec<u8>>;

    /// `count` ranges like `first`, each `stride` bytes after the last, joined. A source that can seek cheaply skips
    /// the bytes between them.
    fn read_strided<'a>(&'a self, file: &'a str, first: Range<u64>, stride: u64, count: u64) -> Pending<'a, Vec<u8>> {
        Box::pin(async move {
            let all = self.read(file, first.start..first.end + (count - 1) * stride).await?;
            let length = (first.end - first.start) as usize;
            Ok(Vec::from_iter(all.chunks(stride as usize).map(|row| &row[..length])).concat())
        })
    }

    /// The names of the folder's files, or none if it cannot list them.
    fn list(&self) -> Pending<'_, Vec<String>> {
        crate::ready(Ok(Vec::new()))
    }

    /// Whether hundreds of small reads cost no more than one large one.
    fn seeks_cheaply(&self) -> bool {
        false
    }

    /// Whether the last failure was only that the folder's server cannot be reached. If so, it is forgotten.
    fn forget_outage(&self) -> bool {
        false
    }

    /// How errors name a file.
    fn path(&self, file: &str) -> String {
        format!("{}/{file}", self.name())
    }
}

/// `None` if a check could not reach its server. A browser's cache from before that check lacks the bytes for it, and
/// must still open offline.
pub fn unless_unreachable<T>(source: &dyn Source, check: Result<T>) -> Result<Option<T>> {
    match check {
        Err(_) if source.forget_outage() => Ok(None),
        check => check.map(Some),
    }
}

/// Reads each of the text files `names` that exists.
pub async fn read_documents(source: &dyn Source, names: &[&str]) -> Result<Documents> {
    let mut documents = Documents::new(source.name());
    add_documents(&mut documents, source, names).await?;
    Ok(documents)
}

/// [`read_documents`], into some that are already read.
pub async fn add_documents(documents: &mut Documents, source: &dyn Source, names: &[&str]) -> Result<()> {
    for name in names {
        let Some(size) = source.size(name).await? else { continue };
        if size > MAX_DOCUMENT_BYTES {
            let problem =
                format!("has {size} bytes, over the limit of {MAX_DOCUMENT_BYTES} for settings and tokenizers");
            return Err(Error::file(source.path(name), problem));
        }
        documents.insert(name, source.read(name, 0..size).await?)?;
    }
    Ok(())
}
