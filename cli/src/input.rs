//! Reads the user's text as editors and shells really save it.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use halfbyte_core::checkpoint::Document;

/// Tokenizing takes about a hundred times a text's size in memory.
const MAX_TEXT_BYTES: u64 = 16 << 20;

/// Decodes a whole text, without its byte-order mark. `name` is for errors.
pub fn read_text(name: &str, reader: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    reader.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes).with_context(|| format!("{name}: cannot be read"))?;
    ensure!(
        bytes.len() as u64 <= MAX_TEXT_BYTES,
        "{name}: is over the limit of {MAX_TEXT_BYTES} bytes; give a part of it"
    );
    Ok(Document::new(name, bytes)?.text().to_owned())
}

/// Makes every line end in `\n`, as Python does when it reads a text file.
pub fn with_plain_newlines(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}
