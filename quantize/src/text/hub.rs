//! Reads a data set from the hub. Only as much of it is fetched as is needed.

use std::cell::Cell;
use std::io::{self, BufReader, Read};

use halfbyte::internal::DatasetFile;
use halfbyte_core::{Error, Result};

use super::pool::Pool;
use super::{parquet, records};
use crate::text_source::Dataset;

pub(super) fn read(Dataset { repository, path, .. }: &Dataset, max_bytes: u64, pool: &mut Pool) -> Result<()> {
    let mut read = || {
        let file = DatasetFile::new(repository, path).map_err(|error| error.to_string())?;
        let decompressed: Box<dyn Read> = match path.rsplit('.').next() {
            Some("gz") => Box::new(flate2::read::MultiGzDecoder::new(file)),
            Some("zst") => Box::new(
                ruzstd::decoding::StreamingDecoder::new(BufReader::new(file)).map_err(|cause| cause.to_string())?,
            ),
            _ => return parquet::read(file, pool),
        };
        let remaining = Cell::new(max_bytes);
        records::read(
            BufReader::new(Limited { inner: decompressed, remaining: &remaining }),
            || remaining.get() == 0,
            pool,
        )
    };
    read().map_err(|problem| {
        Error::Download(format!(
            "{path} of the data set {repository}: {problem}; or leave out --calib-dataset, which works offline"
        ))
    })
}

/// Like [`io::Take`], but the remaining bytes can be seen while a parser owns the reader.
struct Limited<'a> {
    inner: Box<dyn Read>,
    remaining: &'a Cell<u64>,
}

impl Read for Limited<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = (&mut self.inner).take(self.remaining.get()).read(into)?;
        self.remaining.set(self.remaining.get() - count as u64);
        Ok(count)
    }
}
