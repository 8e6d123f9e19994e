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

    /// How errors name a file.
    fn path(&self, file: &str) -> String {
        format!("{}/{file}", self.name())
    }
}

/// Reads each of the text files `names` that exists.
pub async fn read_documents(source: &dyn Source, names: &[&str]) -> Result<Documents> {
    let mut documents = Documents::new(source.name());
    for name in names {
        let Some(size) = source.size(name).await? else { continue };
        if size > MAX_DOCUMENT_BYTES {
            let problem = format!("has {size} bytes, over the limit of {MAX_DOCUMENT_BYTES}; download it again");
            return Err(Error::file(source.path(name), problem));
        }
        documents.insert(name, source.read(name, 0..size).await?)?;
    }
    Ok(documents)
}
