//! A calibration file: plain text, or JSON records if it is named so.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use halfbyte_core::checkpoint::Document;
use halfbyte_core::text::with_plain_newlines;
use halfbyte_core::{Error, Result};

use super::pool::Pool;
use super::records;

pub fn read_start(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(max_bytes).read_to_end(&mut bytes));
    read.map_err(|cause| Error::file(path.display(), format!("cannot be read: {cause}")))?;
    Ok(bytes)
}

pub(super) fn read(path: &Path, max_bytes: u64, pool: &mut Pool) -> Result<()> {
    let mut bytes = read_start(path, max_bytes)?;
    let is_cut = bytes.len() as u64 == max_bytes;
    if is_cut {
        drop_last_character(&mut bytes);
    }
    let document = Document::new(path.display().to_string(), bytes)?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    if ["jsonl", "ndjson", "json"].iter().any(|json| extension == *json) {
        return records::read(document.text().as_bytes(), || is_cut, pool).map_err(|problem| document.error(problem));
    }
    if document.text().contains('\0') {
        return Err(document.error("is not text; give a text or JSONL file"));
    }
    pool.add(&with_plain_newlines(document.text()))
}

/// Drops what may be part of a character: the byte limit can fall inside one, in UTF-16 or in UTF-8.
fn drop_last_character(bytes: &mut Vec<u8>) {
    let is_high_surrogate = |byte: &u8| byte & 0xFC == 0xD8;
    let end = match &bytes[..] {
        [0xFF, 0xFE, .., _, high] | [0xFE, 0xFF, .., high, _] => bytes.len() - 2 * usize::from(is_high_surrogate(high)),
        _ => bytes.iter().rposition(|byte| byte & 0xC0 != 0x80).unwrap_or(0),
    };
    bytes.truncate(end);
}
