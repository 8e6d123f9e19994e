//! Reads the user's text and images as editors, shells and cameras really save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use halfbyte::internal::expand_home;
use halfbyte::{Image, Model};
use halfbyte_core::checkpoint::Document;
use halfbyte_core::image::MAX_IMAGE_BYTES;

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

pub fn read_image(path: &Path) -> Result<Image> {
    let mut bytes = Vec::new();
    let read =
        File::open(expand_home(path)).and_then(|file| file.take(MAX_IMAGE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("{}: cannot be read", path.display()))?;
    Image::decode(&bytes).with_context(|| path.display().to_string())
}

/// Refuses the image at `path` if the model takes none.
pub fn check_vision(model: &Model, path: &Path) -> Result<()> {
    model.prompter().pictures().with_context(|| path.display().to_string())?;
    ensure!(
        model.can_chat(),
        "{}: the model has no chat format to put an image in; use its chat version",
        path.display()
    );
    Ok(())
}
