//! Reads the user's text and images as editors, shells and cameras really save them.

use std::fs::File;
use std::io::{IsTerminal, Read, stdin};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use halfbyte::internal::expand_home;
use halfbyte::{Image, Model};
use halfbyte_core::checkpoint::Document;
use halfbyte_core::image::MAX_IMAGE_BYTES;

/// Tokenizing takes about a hundred times a text's size in memory.
pub const MAX_TEXT_BYTES: u64 = 16 << 20;
/// How errors name standard input.
pub const STDIN: &str = "standard input";

pub fn open(path: &Path) -> Result<File> {
    File::open(expand_home(path)).with_context(|| format!("{}: cannot be read", path.display()))
}

/// Decodes a whole text, without its byte-order mark. `name` is for errors.
pub fn read_text(name: &str, reader: impl Read) -> Result<String> {
    read_text_within(MAX_TEXT_BYTES, name, reader)
}

/// [`read_text`], for a file that is not all to be tokenized.
pub fn read_text_within(max_bytes: u64, name: &str, reader: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    reader.take(max_bytes + 1).read_to_end(&mut bytes).with_context(|| format!("{name}: cannot be read"))?;
    ensure!(bytes.len() as u64 <= max_bytes, "{name}: is over the limit of {max_bytes} bytes; give a part of it");
    Ok(Document::new(name, bytes)?.text().to_owned())
}

/// Whether standard input is a pipe, or a file with something in it. It is neither read nor waited for.
pub fn is_stdin_fed() -> bool {
    #[cfg(unix)]
    {
        use std::os::fd::AsFd;
        use std::os::unix::fs::FileTypeExt;

        let is_null = |it: std::fs::Metadata| it.file_type().is_char_device() || (it.is_file() && it.len() == 0);
        if stdin().as_fd().try_clone_to_owned().and_then(|copy| File::from(copy).metadata()).is_ok_and(is_null) {
            return false;
        }
    }
    !stdin().is_terminal()
}

/// An image with the bytes of its file, which is how a saved chat holds it.
#[derive(Clone)]
pub struct Picture {
    pub image: Image,
    pub file: Vec<u8>,
}

impl Picture {
    pub fn decode(file: Vec<u8>) -> Result<Self> {
        Ok(Self { image: Image::decode(&file)?, file })
    }

    pub fn read(path: &Path) -> Result<Self> {
        let mut file = Vec::new();
        let read = open(path)?.take(MAX_IMAGE_BYTES as u64 + 1).read_to_end(&mut file);
        read.with_context(|| format!("{}: cannot be read", path.display()))?;
        Self::decode(file).with_context(|| path.display().to_string())
    }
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
