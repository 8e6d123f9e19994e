//! Removes a model, or one revision of it, from the cache.
//!
//! A name is only compared with what the cache lists, and never becomes a path. Nothing is removed through a link.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use halfbyte_core::{Error, Result};

use super::disk::removal_error;
use super::locks::{exclude_downloads, locks_of};
use super::names::{Commit, FileName};
use super::shared_blobs::SharedBlob;
use super::store::{HubCache, commits, files_under, names_in, refs};
use crate::gguf;
use crate::report::{Report, Reporter};

/// The fewest digits that name a commit, as in git.
const SHORT_HASH_DIGITS: usize = 7;

impl HubCache {
    /// Removes `owner/name`, or only `owner/name@revision`, and returns the bytes that this frees.
    pub fn remove(&self, name: &str, report: Reporter) -> Result<u64> {
        let (id, revision) = name.split_once('@').map_or((name, None), |(id, revision)| (id, Some(revision)));
        let folder = self.folder_of(id)?;
        let _lock = exclude_downloads(&self.path.join(locks_of(&folder)), id)?;
        let paths = match revision {
            Some(revision) => self.parts_of_revision(&folder, name, revision, report)?,
            None => parts_of_model(&folder),
        };
        let mut freed = 0;
        for path in paths {
            freed += self.remove_path(&path, report)?;
        }
        Ok(freed)
    }

    fn folder_of(&self, id: &str) -> Result<PathBuf> {
        let folders = self.folders()?;
        if let Some((_, folder)) = folders.iter().find(|(cached, _)| cached == id) {
            return Ok(folder.into());
        }
        let hint = match folders.iter().find(|(cached, _)| cached.eq_ignore_ascii_case(id)) {
            Some((cached, _)) => format!("did you mean {cached}?"),
            None if Path::new(id).exists() => "only downloads are removed, and never your own folders".to_owned(),
            None => gguf::advice_on_name(Path::new(id)).unwrap_or_else(|| "`halfbyte list` shows what is".to_owned()),
        };
        Err(Error::file(id, format!("is not in the cache at {}; {hint}", self.path.display())))
    }

    /// What only `revision` uses, in an order that never leaves a ref or a link to something that is gone.
    fn parts_of_revision(&self, folder: &Path, name: &str, revision: &str, report: Reporter) -> Result<Vec<PathBuf>> {
        let root = self.path.join(folder);
        if let Some(link) = ["refs", "snapshots", "blobs"].iter().find_map(|part| self.link_in(&folder.join(part))) {
            let problem = format!("{} is a link, and nothing is removed through one; leave out the @", link.display());
            return Err(Error::file(name, problem));
        }
        let refs = refs(&root);
        let commit = resolve(revision, &refs, commits(&root)).ok_or_else(|| {
            Error::file(name, "names no cached revision, or several; `halfbyte list` shows the revisions")
        })?;
        let names = Vec::from_iter(refs.iter().filter(|(_, target)| *target == commit).map(|(name, _)| name));
        let ref_path = |name: &FileName| folder.join("refs").join(name.to_path());
        let named = names.iter().find(|name| name.as_str() == revision);
        let other = names.iter().find(|name| name.as_str() != revision);
        if let Some((named, other)) = named.zip(other) {
            report(Report::Notice(&format!("the files of {name} stay, because {other} is the same commit")));
            return Ok(vec![ref_path(named)]);
        }

        let commit = commit.as_str();
        let snapshots = root.join("snapshots");
        let mut others = names_in(&snapshots).map_err(removal_error(&snapshots))?;
        others.retain(|other| other != commit && snapshots.join(other).is_dir());
        if others.is_empty() {
            return Ok(parts_of_model(folder));
        }
        let mut blobs = linked_blobs(&snapshots.join(commit))?;
        for other in others {
            blobs = &blobs - &linked_blobs(&snapshots.join(other))?;
        }

        let mut paths = Vec::from_iter(names.into_iter().map(ref_path));
        let by_commit = ["snapshots", ".no_exist", ".halfbyte/verdicts/snapshots", ".halfbyte/replaced"];
        paths.extend(by_commit.map(|part| folder.join(part).join(commit)));
        paths.push(folder.join("trees").join(commit).with_extension("json"));
        for blob in blobs {
            paths.extend(["blobs", ".halfbyte/verdicts/blobs"].map(|part| folder.join(part).join(&blob)));
            paths.push(locks_of(folder).join(&blob).with_added_extension("lock"));
        }
        Ok(paths)
    }

    /// The first link on the way from the cache to `relative`, which counts too.
    fn link_in(&self, relative: &Path) -> Option<PathBuf> {
        let ancestors = relative.ancestors().filter(|ancestor| !ancestor.as_os_str().is_empty());
        ancestors.map(|ancestor| self.path.join(ancestor)).filter(|path| path.is_symlink()).last()
    }

    /// Removes the file, link or folder at `relative`, if it is there, and returns the bytes that this frees.
    fn remove_path(&self, relative: &Path, report: Reporter) -> Result<u64> {
        let path = self.path.join(relative);
        let is_inside = relative.parent().and_then(|parent| self.link_in(parent)).is_none();
        let Some(metadata) = path.symlink_metadata().ok().filter(|_| is_inside) else { return Ok(0) };
        let is_folder = metadata.is_dir();
        let files =
            if is_folder { files_under(&path).map_err(removal_error(&path))? } else { vec![(path.clone(), metadata)] };
        let links = files.iter().filter(|(_, metadata)| metadata.is_symlink()).map(|(link, _)| link);
        let targets = BTreeSet::from_iter(links.filter_map(|link| link.canonicalize().ok()));

        let outcome = if is_folder { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
        outcome.map_err(removal_error(&path))?;
        let mut freed = files.iter().filter(|(_, metadata)| metadata.is_file()).map(|(_, file)| file.len()).sum();
        for target in targets {
            if target.is_dir() {
                report(Report::Notice(&format!("{} stays: the cache had only a link to it", target.display())));
            } else if let Some(shared) = SharedBlob::at(&self.path, &target) {
                freed += shared.remove_if_unused().map_err(removal_error(&target))?;
            }
        }
        Ok(freed)
    }
}

fn parts_of_model(folder: &Path) -> Vec<PathBuf> {
    vec![folder.to_owned(), locks_of(folder)]
}

/// The commit of the ref called `revision`, or else the only one that starts so.
fn resolve(revision: &str, refs: &[(FileName, Commit)], mut commits: Vec<Commit>) -> Option<Commit> {
    if let Some((_, commit)) = refs.iter().find(|(name, _)| name.as_str() == revision) {
        return Some(commit.clone());
    }
    let digits = revision.to_ascii_lowercase();
    commits.retain(|commit| digits.len() >= SHORT_HASH_DIGITS && commit.as_str().starts_with(&digits));
    commits.pop().filter(|_| commits.is_empty())
}

/// The names of the blobs that a snapshot links to.
fn linked_blobs(snapshot: &Path) -> Result<BTreeSet<OsString>> {
    let files = files_under(snapshot).map_err(removal_error(snapshot))?;
    Ok(files.iter().filter_map(|(path, _)| Some(fs::read_link(path).ok()?.file_name()?.to_owned())).collect())
}
