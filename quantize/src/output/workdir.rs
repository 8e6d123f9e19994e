//! The output folder while it is being written. Every file is drafted, flushed and then renamed into place, so at any
//! moment each is whole or absent. What a resume needs lies in a hidden folder, which goes last.

use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use halfbyte_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Report;

pub const CONFIG: &str = "config.json";
pub const REPORT: &str = "quantization_report.json";
const STATE: &str = ".halfbyte-unfinished";
const JOB: &str = "job.json";
/// What systems put in an empty folder by themselves.
const CLUTTER: [&str; 4] = [".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"];

pub enum Opened {
    Finished(Box<Report>),
    Unfinished(Workdir),
}

pub struct Workdir {
    folder: PathBuf,
    fingerprint: String,
    was_there: bool,
    lock: File,
}

impl Workdir {
    /// Takes an empty folder, or one that holds the conversion with this `fingerprint`.
    pub fn open(folder: &Path, source: &Path, fingerprint: String) -> Result<Opened> {
        let refuse = |problem: &str| Err(Error::file(folder.display(), format!("{problem}; give another --work-dir")));
        if lies_within(folder, source) {
            return refuse("is the model's own folder or inside it, which is never written to");
        }
        let (state, was_there) = (folder.join(STATE), folder.exists());
        if was_there && !folder.is_dir() {
            return refuse("is a file");
        }
        let finished =
            fs::read(folder.join(REPORT)).ok().and_then(|bytes| serde_json::from_slice::<Report>(&bytes).ok());
        if let Some(report) =
            finished.filter(|report| report.fingerprint == fingerprint && folder.join(CONFIG).exists())
        {
            fs::remove_dir_all(state).ok();
            return Ok(Opened::Finished(Box::new(report)));
        }
        let names = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
        let other = names.filter(|name| name != STATE && !CLUTTER.iter().any(|clutter| name == clutter)).min();
        if let Some(name) = other.filter(|_| !state.join(JOB).exists()) {
            return refuse(&format!("already holds other files, such as {}", name.display()));
        }

        let lock = fs::create_dir_all(&state)
            .and_then(|()| File::create(state.join("lock")))
            .map_err(|cause| unwritable(folder, cause))?;
        // Some network file systems have no locks, which is no reason to stop.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return refuse("is being written by another conversion");
        }
        let workdir = Self { folder: folder.into(), fingerprint, was_there, lock };
        match workdir.recall::<String>(JOB)? {
            Some(begun) if begun != workdir.fingerprint => {
                refuse("holds an unfinished conversion of another model, or with other settings; finish or remove that")
            }
            _ => workdir.remember(JOB, &workdir.fingerprint).map(|()| Opened::Unfinished(workdir)),
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// The path of a file that only a resume needs.
    pub fn state(&self, name: &str) -> PathBuf {
        self.folder.join(STATE).join(name)
    }

    /// There is one at a time.
    pub fn draft(&self) -> Result<PartialFile> {
        let file = File::create(self.state("draft")).map_err(|cause| unwritable(&self.folder, cause))?;
        Ok(PartialFile { writer: BufWriter::with_capacity(1 << 20, file), folder: self.folder.clone() })
    }

    /// Makes a draft part of the model.
    pub fn publish(&self, draft: PartialFile, name: &str) -> Result<()> {
        self.settle(draft, &self.folder.join(name))
    }

    /// Makes a draft part of the unfinished state.
    pub fn keep(&self, draft: PartialFile, name: &str) -> Result<()> {
        self.settle(draft, &self.state(name))
    }

    fn settle(&self, mut draft: PartialFile, place: &Path) -> Result<()> {
        let flushed = draft.writer.flush().and_then(|()| draft.writer.get_ref().sync_all());
        drop(draft);
        flushed.and_then(|()| fs::rename(self.state("draft"), place)).map_err(|cause| unwritable(&self.folder, cause))
    }

    pub fn publish_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.publish(self.drafted(serde_json::to_string_pretty(value))?, name)
    }

    pub fn remember(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.keep(self.drafted(serde_json::to_string(value))?, name)
    }

    fn drafted(&self, json: serde_json::Result<String>) -> Result<PartialFile> {
        let mut draft = self.draft()?;
        draft.write((json.map_err(|cause| unwritable(&self.folder, cause.into()))? + "\n").as_bytes())?;
        Ok(draft)
    }

    pub fn recall<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.state(name);
        match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes).map(Some).map_err(|cause| Self::damaged(&path, cause)),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Self::damaged(&path, cause)),
        }
    }

    /// The error for a file of ours that is not as it was left.
    pub fn damaged(path: &Path, cause: impl Display) -> Error {
        Error::file(path.display(), format!("cannot be read back: {cause}; remove the output folder and start again"))
    }

    /// Leaves things as they were, when nothing has been converted yet.
    pub fn abandon(&self) {
        fs::remove_dir_all(self.state("")).ok();
        if !self.was_there {
            fs::remove_dir(&self.folder).ok();
        }
    }

    pub fn close(self) -> Result<()> {
        drop(self.lock);
        fs::remove_dir_all(self.folder.join(STATE)).map_err(|cause| unwritable(&self.folder, cause))
    }
}

/// A file on its way.
pub struct PartialFile {
    writer: BufWriter<File>,
    folder: PathBuf,
}

impl PartialFile {
    pub fn write<T: bytemuck::Pod>(&mut self, items: &[T]) -> Result<()> {
        self.writer.write_all(bytemuck::cast_slice(items)).map_err(|cause| unwritable(&self.folder, cause))
    }
}

fn unwritable(folder: &Path, cause: io::Error) -> Error {
    let fix = match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            "make room, and the same command will resume"
        }
        _ => "give a --work-dir that you may write to",
    };
    Error::file(folder.display(), format!("cannot be written: {cause}; {fix}"))
}

/// `inner` need not exist yet.
fn lies_within(inner: &Path, outer: &Path) -> bool {
    let existing = std::path::absolute(inner)
        .ok()
        .and_then(|inner| inner.ancestors().find_map(|folder| folder.canonicalize().ok()));
    existing.zip(outer.canonicalize().ok()).is_some_and(|(inner, outer)| inner.starts_with(outer))
}
