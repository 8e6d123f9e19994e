//! Reads ranges of the files in a folder on disk.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use halfbyte_core::checkpoint::Source;
use halfbyte_core::{Error, Pending, Result, ready};

/// A folder on disk.
#[derive(Clone, Debug)]
pub struct Files {
    pub(crate) path: PathBuf,
    name: String,
    /// Once this is set, every read fails.
    pub(crate) interrupted: Arc<AtomicBool>,
}

impl Files {
    /// Reads nothing yet.
    pub fn new(path: &Path) -> Self {
        let path = path.components().as_path().to_owned();
        Self { name: path.display().to_string(), path, interrupted: Arc::default() }
    }

    fn read_all(&self, file: &str, starts: impl ExactSizeIterator<Item = u64>, length: u64) -> Result<Vec<u8>> {
        let read = || {
            if self.interrupted.load(Ordering::Relaxed) {
                return Err(io::Error::other("the load was interrupted"));
            }
            let mut opened = File::open(self.path.join(file))?;
            let mut bytes = Vec::with_capacity(starts.len() * length as usize);
            for start in starts {
                opened.seek(SeekFrom::Start(start))?;
                if (&mut opened).take(length).read_to_end(&mut bytes)? as u64 != length {
                    return Err(io::Error::other("it shrank while it was being read"));
                }
            }
            Ok(bytes)
        };
        read().map_err(|cause| Error::file(self.path(file), format!("cannot be read: {cause}")))
    }
}

impl Source for Files {
    fn name(&self) -> &str {
        &self.name
    }

    fn size<'a>(&'a self, file: &'a str) -> Pending<'a, Option<u64>> {
        let path = self.path.join(file);
        let refuse = |problem: &str| Err(Error::file(self.path(file), problem));
        ready(match fs::metadata(&path) {
            Ok(metadata) if metadata.is_file() => Ok(Some(metadata.len())),
            Ok(_) => refuse("is not a regular file"),
            Err(_) if path.is_symlink() => refuse("is a link to a file that is gone; download the model again"),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => refuse(&format!("cannot be read: {cause}")),
        })
    }

    fn read<'a>(&'a self, file: &'a str, range: Range<u64>) -> Pending<'a, Vec<u8>> {
        ready(self.read_all(file, [range.start].into_iter(), range.end - range.start))
    }

    fn list(&self) -> Pending<'_, Vec<String>> {
        let names = fs::read_dir(&self.path).and_then(|entries| {
            entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect::<io::Result<_>>()
        });
        ready(names.map_err(|cause| Error::file(&self.name, format!("cannot be listed: {cause}"))))
    }

    fn seeks_cheaply(&self) -> bool {
        true
    }

    fn read_strided<'a>(&'a self, file: &'a str, first: Range<u64>, stride: u64, count: u64) -> Pending<'a, Vec<u8>> {
        let starts = (0..count as usize).map(|index| first.start + index as u64 * stride);
        ready(self.read_all(file, starts, first.end - first.start))
    }
}
