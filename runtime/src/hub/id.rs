//! The name of a model on the hub.

use std::fmt;

use super::names::{Commit, FileName};

/// A model on the hub, written `owner/name[@revision]`. The revision is a branch, a tag, a commit hash or a ref such
/// as `refs/pr/1`, and defaults to `main`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ModelId {
    repo: String,
    revision: Option<String>,
}

impl ModelId {
    /// Returns `None` unless `text` follows the hub's naming rules.
    pub fn parse(text: &str) -> Option<Self> {
        let (repo, revision) = text.split_once('@').map_or((text, None), |(repo, revision)| (repo, Some(revision)));
        let (owner, name) = repo.split_once('/')?;
        let valid = is_name(owner) && is_name(name) && !name.ends_with(".git") && revision.is_none_or(is_revision);
        valid.then(|| Self { repo: repo.to_owned(), revision: revision.map(str::to_owned) })
    }

    pub(super) fn repo(&self) -> &str {
        &self.repo
    }

    /// The name of the repository's folder in the cache. No two share one, since no name has `--` in it or `-` at an end.
    pub(super) fn folder(&self) -> String {
        format!("models--{}", self.repo.replace('/', "--"))
    }

    pub(super) fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }

    /// The revision, if it is a full commit hash and so can never move.
    pub(super) fn commit(&self) -> Option<Commit> {
        Commit::parse(self.revision())
    }
}

impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.revision {
            Some(revision) => write!(f, "{}@{revision}", self.repo),
            None => f.write_str(&self.repo),
        }
    }
}

/// The repository that a folder of the cache is named for. A few old ones, such as `gpt2`, have no owner.
pub(super) fn repo_of_folder(folder: &str) -> Option<String> {
    let repo = folder.strip_prefix("models--")?.replacen("--", "/", 1);
    repo.split('/').all(is_name).then_some(repo)
}

fn is_name(text: &str) -> bool {
    let word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.len() <= 96
        && text.starts_with(word)
        && text.ends_with(word)
        && text.chars().all(|c| word(c) || c == '-' || c == '.')
        && !text.contains("--")
        && !text.contains("..")
}

/// A revision becomes a path under `refs/`, so it has to be a safe one as well as a name that git allows.
fn is_revision(text: &str) -> bool {
    FileName::parse(text).is_some() && !text.contains("..") && !text.contains([' ', '~', '^', '['])
}
