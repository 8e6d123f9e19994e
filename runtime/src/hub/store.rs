//! The whole cache, and the folders of the models in it. Other programs write here too, so no entry is trusted.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use halfbyte_core::{Error, Result};

use super::id::repo_of_folder;
use super::names::{Commit, FileName};
use super::settings::Settings;

/// A ref holds a commit hash, and perhaps an editor's line end.
const MAX_REF_BYTES: u64 = 64;

/// The cache that is shared with `huggingface_hub`. Nothing here makes a request.
pub struct HubCache {
    pub(super) path: PathBuf,
}

impl HubCache {
    /// The cache at `path`, or else the one that the environment names.
    pub fn new(path: Option<PathBuf>) -> Result<Self> {
        Ok(Self { path: path.map_or_else(|| Settings::from_env().map(|settings| settings.cache), Ok)? })
    }

    /// Each model's id and the name of its folder, in the order of the ids.
    pub(super) fn folders(&self) -> Result<Vec<(String, String)>> {
        let names = names_in(&self.path)
            .map_err(|error| Error::file(self.path.display(), format!("cannot be listed as the hub cache: {error}")))?;
        let is_folder = |name: &String| self.path.join(name).is_dir();
        let mut folders =
            Vec::from_iter(names.into_iter().filter(is_folder).filter_map(|name| Some((repo_of_folder(&name)?, name))));
        folders.sort_by_key(|(id, _)| (id.to_lowercase(), id.clone()));
        Ok(folders)
    }
}

/// The commits that have a snapshot in the model's folder, `root`.
pub(super) fn commits(root: &Path) -> Vec<Commit> {
    let snapshots = root.join("snapshots");
    let names = names_in(&snapshots).unwrap_or_default();
    names
        .iter()
        .filter_map(|name| Commit::parse(name))
        .filter(|commit| snapshots.join(commit.as_str()).is_dir())
        .collect()
}

/// Each branch or tag in the model's folder, `root`, with its commit.
pub(super) fn refs(root: &Path) -> Vec<(FileName, Commit)> {
    let folder = root.join("refs");
    let read = |(path, metadata): (PathBuf, Metadata)| {
        let is_plausible = metadata.is_file() && metadata.len() <= MAX_REF_BYTES;
        let parts = path.strip_prefix(&folder).ok().filter(|_| is_plausible)?;
        let name = parts.iter().map(|part| part.to_str()).collect::<Option<Vec<_>>>()?.join("/");
        Some((FileName::parse(&name)?, Commit::parse(fs::read_to_string(&path).ok()?.trim())?))
    };
    let mut refs = Vec::from_iter(files_under(&folder).unwrap_or_default().into_iter().filter_map(read));
    refs.sort_by(|(one, _), (other, _)| one.cmp(other));
    refs
}

/// The names in `folder`. One that does not exist has none.
pub(super) fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect(),
    }
}

/// All that is not a folder, at any depth of `folder`. Links in it are listed, and never followed.
pub(super) fn files_under(folder: &Path) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let mut files = Vec::new();
    let mut folders = Vec::from_iter(folder.is_dir().then(|| folder.to_owned()));
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            match entry.metadata() {
                Ok(metadata) if metadata.is_dir() => folders.push(entry.path()),
                Ok(metadata) => files.push((entry.path(), metadata)),
                // A download has just renamed it.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(files)
}
