//! Text from outside that becomes part of a path. Holding one of these types means that it has been checked.

use std::fmt;
use std::path::PathBuf;

/// A full git commit hash, in lower case.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Commit(String);

impl Commit {
    pub(super) fn parse(text: &str) -> Option<Self> {
        hex(text, 40).map(Self)
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

/// The hash of a file's content, which is also its name under `blobs/`.
pub(super) enum Etag {
    /// SHA-1 of git's blob header and the content.
    Git(String),
    /// SHA-256 of the content.
    Lfs(String),
}

impl Etag {
    pub(super) fn parse(header: &str) -> Option<Self> {
        let text = header.trim_start_matches("W/").trim_matches('"');
        hex(text, 40).map(Self::Git).or_else(|| hex(text, 64).map(Self::Lfs))
    }

    pub(super) fn as_str(&self) -> &str {
        let (Self::Git(hash) | Self::Lfs(hash)) = self;
        hash
    }
}

/// A relative path, with `/` between its parts, that stays inside its folder on every platform.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FileName(String);

impl FileName {
    pub(super) fn parse(text: &str) -> Option<Self> {
        // Windows drops trailing dots and spaces; refusing them also rules out `.` and `..`.
        let safe = |part: &str| {
            (1..=255).contains(&part.len())
                && !part.ends_with(['.', ' '])
                && !part.contains(|c: char| c.is_control() || r#"\:*?"<>|"#.contains(c))
        };
        text.split('/').all(safe).then(|| Self(text.to_owned()))
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }

    pub(super) fn to_path(&self) -> PathBuf {
        self.0.split('/').collect()
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn hex(text: &str, digits: usize) -> Option<String> {
    (text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| text.to_ascii_lowercase())
}
