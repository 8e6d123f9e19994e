//! The folder's text files: configs, vocabularies and templates.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// What git leaves in place of a large file when git-lfs is not installed.
const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// A text file, decoded and without its byte-order mark.
#[derive(Clone, Debug)]
pub struct Document {
    path: String,
    text: String,
}

impl Document {
    /// Decodes UTF-8, or the UTF-16 that Windows tools save. `path` is how errors name the file.
    pub fn new(path: impl Into<String>, bytes: Vec<u8>) -> Result<Self> {
        let path = path.into();
        refuse_lfs_pointer(&path, &bytes)?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed {
            return Err(Error::file(path, "is not UTF-8 text; save it as UTF-8"));
        }
        Ok(Self { path, text: text.into_owned() })
    }

    /// The file's name, without its folder.
    pub(super) fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// The file's content.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Parses the file as JSON, nested at most 128 deep.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(&self.text)
            .map_err(|cause| self.error(format!("cannot be read: {cause}; fix the file or download it again")))
    }

    /// An error that names this file.
    pub fn error(&self, problem: impl ToString) -> Error {
        Error::file(&self.path, problem)
    }
}

/// Lays `patch` over `base`. Objects are merged at every depth, and any other value replaces the one before.
pub fn merge_json(base: &mut Map<String, Value>, patch: &Map<String, Value>) {
    for (name, value) in patch {
        match (base.entry(name).or_insert(Value::Null), value) {
            (Value::Object(inner), Value::Object(patch)) => merge_json(inner, patch),
            (old, _) => old.clone_from(value),
        }
    }
}

/// The text files that were asked of a folder, and that it has.
#[derive(Clone, Debug)]
pub struct Documents {
    folder: String,
    by_name: BTreeMap<String, Document>,
    /// SentencePiece's model, the one file that is not text.
    sentencepiece: Option<Vec<u8>>,
}

impl Documents {
    /// The name of SentencePiece's model.
    pub const SENTENCEPIECE: &str = "tokenizer.model";

    /// No files yet. `folder` is how errors name the folder.
    pub fn new(folder: impl Into<String>) -> Self {
        Self { folder: folder.into(), by_name: BTreeMap::new(), sentencepiece: None }
    }

    /// Puts a file from elsewhere in the place of `name`.
    pub fn replace(&mut self, name: &str, document: Document) {
        self.by_name.insert(name.to_owned(), document);
    }

    /// Adds or replaces the file called `name`.
    pub fn insert(&mut self, name: &str, bytes: Vec<u8>) -> Result<()> {
        let path = format!("{}/{name}", self.folder);
        if name == Self::SENTENCEPIECE {
            self.sentencepiece = Some(bytes);
            return Ok(());
        }
        let document = Document::new(path, bytes)?;
        self.by_name.insert(name.to_owned(), document);
        Ok(())
    }

    /// The file called `name`, if the folder has it.
    pub fn get(&self, name: &str) -> Option<&Document> {
        self.by_name.get(name)
    }

    /// The path and the bytes of [`Self::SENTENCEPIECE`], if the folder has it.
    pub fn sentencepiece(&self) -> Option<(String, &[u8])> {
        Some((format!("{}/{}", self.folder, Self::SENTENCEPIECE), self.sentencepiece.as_deref()?))
    }

    /// An error that names the folder.
    pub fn error(&self, problem: impl ToString) -> Error {
        Error::file(&self.folder, problem)
    }
}

/// Fails if `start`, the first bytes of the file at `path`, shows that git-lfs has not fetched it.
pub fn refuse_lfs_pointer(path: &str, start: &[u8]) -> Result<()> {
    if start.starts_with(LFS_POINTER) {
        return Err(Error::file(path, "is a git-lfs pointer, not the file itself; run `git lfs pull` in its folder"));
    }
    Ok(())
}

#[test]
fn a_byte_order_mark_picks_the_encoding_and_malformed_text_is_refused() {
    // The bytes are those of Python's codecs.
    let cases: [(&[u8], Option<&str>); 10] = [
        (b"", Some("")),
        (b"a\xF0\x9F\x99\x82", Some("a🙂")),
        (b"\xEF\xBB\xBFa\xF0\x9F\x99\x82", Some("a🙂")),
        (b"\xFF\xFEa\0\x3D\xD8\x42\xDE", Some("a🙂")),
        (b"\xFE\xFF\0a\xD8\x3D\xDE\x42", Some("a🙂")),
        (b"\xEF\xBB\xBF\xEF\xBB\xBF\xEF\xBF\xBD", Some("\u{FEFF}\u{FFFD}")),
        (b"caf\xE9", None),
        (b"a\xF0\x9F", None),
        (b"\xFF\xFEa\0b", None),
        (b"\xFF\xFEa\0\x3D\xD8", None),
    ];
    for (bytes, text) in cases {
        assert_eq!(Document::new("file", bytes.into()).ok().as_ref().map(Document::text), text, "{bytes:?}");
    }
}
