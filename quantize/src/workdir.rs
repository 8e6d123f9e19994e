//! The output folder while it is being written. Every file is written under a temporary name, flushed and then renamed
//! into place, so at any moment each is whole or absent. What a resume needs lies in a hidden folder, which goes last.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use halfbyte_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::checksum;
use crate::report::{Report, Version};
use crate::settings::{Listener, Progress};

pub const CONFIG: &str = "config.json";
pub const REPORT: &str = "quantization_report.json";
/// The state that has the checksum of each file that need not be written again.
pub const CHECKSUMS: &str = "checksums.json";
const STATE: &str = ".halfbyte-unfinished";
const JOB: &str = "job.json";
const VERSION: &str = "version.json";
/// The temporary name of the one [`PartialFile`].
const PARTIAL: &str = "draft";
/// What systems put in an empty folder by themselves.
const CLUTTER: [&str; 4] = [".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"];
const SAVE_BYTES: usize = 4 << 20;
const TOO_NEW: &str = "was written by a newer halfbyte, in a format that this one does not know";

pub enum Opened {
    /// The conversion ran to its end here. Its files may have changed since.
    Finished(Box<Report>),
    Unfinished(Workdir),
}

impl Opened {
    pub fn version(&self) -> Version {
        match self {
            Self::Finished(report) => report.version,
            Self::Unfinished(workdir) => workdir.version,
        }
    }
}

pub struct Workdir {
    folder: PathBuf,
    fingerprint: String,
    version: Version,
    /// Whether `folder` was there before the conversion.
    existed: bool,
    lock: File,
}

impl Workdir {
    /// Takes an empty folder, or one that holds the conversion that has these `fingerprints`. A new one gets the first.
    pub fn open(folder: &Path, source: &Path, fingerprints: &[String]) -> Result<Opened> {
        let refuse = |problem: &str| Err(refusal(folder, problem));
        if lies_within(folder, source) {
            return refuse("is the model's own folder or inside it, which is never written to");
        }
        if folder.exists() && !folder.is_dir() {
            return refuse("is a file");
        }
        match read_report(folder) {
            Some(report) if report.version > Version::LATEST => return refuse(TOO_NEW),
            Some(report) if fingerprints.contains(&report.fingerprint) => {
                return Ok(Opened::Finished(Box::new(report)));
            }
            Some(_) => {
                return refuse("already holds other files: a conversion of other weights, or with other settings");
            }
            None => {}
        }
        if let Some(name) = first_visible_file(folder)
            && !folder.join(STATE).join(JOB).exists()
        {
            return refuse(&format!("already holds other files, such as {}", name.display()));
        }
        Self::take(folder, fingerprints, Version::LATEST).map(Opened::Unfinished)
    }

    /// Takes the folder of a finished conversion, to mend it.
    pub fn reopen(folder: &Path, report: &Report) -> Result<Self> {
        Self::take(folder, std::slice::from_ref(&report.fingerprint), report.version)
    }

    fn take(folder: &Path, fingerprints: &[String], version: Version) -> Result<Self> {
        let refuse = |problem: &str| Err(refusal(folder, problem));
        let state = folder.join(STATE);
        let existed = folder.exists();
        let lock = fs::create_dir_all(&state)
            .and_then(|()| File::create(state.join("lock")))
            .map_err(|cause| unwritable(folder, cause))?;
        // Some network file systems have no locks, which is no reason to stop.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return refuse("is being written by another conversion");
        }
        let mut workdir = Self { folder: folder.into(), fingerprint: fingerprints[0].clone(), version, existed, lock };
        if let Some(started) = workdir.load_state(JOB)? {
            workdir.fingerprint = started;
            workdir.version = workdir.load_state(VERSION)?.unwrap_or_default();
        }
        if workdir.version > Version::LATEST {
            return refuse(TOO_NEW);
        }
        if !fingerprints.contains(&workdir.fingerprint) {
            return refuse(
                "holds an unfinished conversion of another model, or with other settings; finish or remove that",
            );
        }
        workdir.save_state(VERSION, &workdir.version)?;
        workdir.save_state(JOB, &workdir.fingerprint)?;
        Ok(workdir)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// The path of a file that only a resume needs.
    pub fn state_path(&self, name: &str) -> PathBuf {
        self.folder.join(STATE).join(name)
    }

    /// Starts a file. Only one may be open at a time, because all have the same temporary name.
    pub fn create_partial(&self) -> Result<PartialFile> {
        self.partial(File::create(self.state_path(PARTIAL)))
    }

    /// The same, over the bytes of the first of some `spares` in the state that exists. That saves allocating them again.
    pub fn create_partial_over(&self, spares: &[&str]) -> Result<PartialFile> {
        let path = self.state_path(PARTIAL);
        if !spares.iter().any(|spare| fs::rename(self.state_path(spare), &path).is_ok()) {
            return self.create_partial();
        }
        // The new name must reach the disk before any new byte does.
        self.partial(File::options().write(true).open(path).and_then(|file| file.sync_all().map(|()| file)))
    }

    fn partial(&self, opened: io::Result<File>) -> Result<PartialFile> {
        let file = opened.map_err(|cause| unwritable(&self.folder, cause))?;
        Ok(PartialFile { writer: BufWriter::with_capacity(1 << 20, file), folder: self.folder.clone(), unsaved: 0 })
    }

    /// Makes `file` part of the model.
    pub fn publish(&self, file: PartialFile, name: &str) -> Result<()> {
        self.commit(file, &self.folder.join(name))
    }

    /// Makes `file` part of the state that a resume needs.
    pub fn keep_as_state(&self, file: PartialFile, name: &str) -> Result<()> {
        self.commit(file, &self.state_path(name))
    }

    /// Gives `file` a name in the state, without waiting for the disk.
    pub fn keep_as_scratch(&self, mut file: PartialFile, name: &str) -> Result<()> {
        let flushed = file.writer.flush();
        self.rename(file, flushed, &self.state_path(name))
    }

    fn commit(&self, mut file: PartialFile, path: &Path) -> Result<()> {
        let flushed = file.writer.flush().and_then(|()| file.writer.get_ref().sync_all());
        self.rename(file, flushed, path)
    }

    fn rename(&self, file: PartialFile, flushed: io::Result<()>, path: &Path) -> Result<()> {
        drop(file);
        flushed
            .and_then(|()| fs::rename(self.state_path(PARTIAL), path))
            .map_err(|cause| unwritable(&self.folder, cause))
    }

    pub fn publish_bytes(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let mut file = self.create_partial()?;
        file.write(bytes)?;
        self.publish(file, name)
    }

    /// Removes a file of the model, if it is there.
    pub fn remove(&self, name: &str) -> Result<()> {
        match fs::remove_file(self.folder.join(name)) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(unwritable(&self.folder, cause)),
            _ => Ok(()),
        }
    }

    /// Renames a file that may be someone's work to the first free `NAME.N.bak`, and says so.
    pub fn set_aside(&self, name: &str, listener: Listener) -> Result<()> {
        let backup = |number: u32| format!("{name}.{number}.bak");
        let taken = (1..).take_while(|&number| self.folder.join(backup(number)).symlink_metadata().is_ok()).count();
        let backup = backup(taken as u32 + 1);
        fs::rename(self.folder.join(name), self.folder.join(&backup))
            .map_err(|cause| unwritable(&self.folder, cause))?;
        listener(Progress::Notice(&format!("{name} may not be what the conversion wrote, so it is kept as {backup}")));
        Ok(())
    }

    pub fn save_state(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(value).map_err(|cause| unwritable(&self.folder, cause.into()))? + "\n";
        let mut file = self.create_partial()?;
        file.write(text.as_bytes())?;
        self.keep_as_state(file, name)
    }

    /// The checksum of a file of the model.
    pub fn checksum(&self, name: &str) -> Result<String> {
        let path = self.folder.join(name);
        checksum::of_file(&path).map_err(|cause| Self::damaged(&path, cause))
    }

    pub fn load_state<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.state_path(name);
        match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes).map(Some).map_err(|cause| Self::damaged(&path, cause)),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Self::damaged(&path, cause)),
        }
    }

    pub fn unwritable(&self, cause: io::Error) -> Error {
        unwritable(&self.folder, cause)
    }

    /// The error for a file of ours that is not as it was left.
    pub fn damaged(path: &Path, cause: impl Display) -> Error {
        Error::file(path.display(), format!("cannot be read back: {cause}; remove the output folder and start again"))
    }

    /// Leaves things as they were, when nothing has been converted yet.
    pub fn abandon(&self) {
        fs::remove_dir_all(self.state_path("")).ok();
        if !self.existed {
            fs::remove_dir(&self.folder).ok();
        }
    }

    pub fn close(self) -> Result<()> {
        drop(self.lock);
        fs::remove_dir_all(self.folder.join(STATE)).map_err(|cause| unwritable(&self.folder, cause))
    }
}

/// A file that is being written, and is not yet under its name.
pub struct PartialFile {
    writer: BufWriter<File>,
    folder: PathBuf,
    /// The bytes that were written since the last were saved.
    unsaved: usize,
}

impl PartialFile {
    pub fn write<T: bytemuck::Pod>(&mut self, items: &[T]) -> Result<()> {
        self.unsaved += size_of_val(items);
        self.writer.write_all(bytemuck::cast_slice(items)).map_err(|cause| unwritable(&self.folder, cause))
    }

    /// Saves to the disk now and then, so that little is left to wait for at the end.
    pub fn save_if_due(&mut self) -> Result<()> {
        if self.unsaved < SAVE_BYTES {
            return Ok(());
        }
        self.unsaved = 0;
        self.writer.get_ref().sync_data().map_err(|cause| unwritable(&self.folder, cause))
    }

    /// Adds a hole, which takes no room on most file systems until it is written to.
    pub fn set_len(&mut self, bytes: u64) -> Result<()> {
        self.writer.get_ref().set_len(bytes).map_err(|cause| unwritable(&self.folder, cause))
    }
}

/// Removes what a conversion left if it was stopped just as it ended.
pub fn remove_state(folder: &Path) {
    fs::remove_dir_all(folder.join(STATE)).ok();
}

/// The bytes of a JSON file of the model.
pub fn pretty_json(value: &impl Serialize) -> Result<Vec<u8>> {
    let text = serde_json::to_string_pretty(value).map_err(|cause| Error::Request(cause.to_string()))?;
    Ok((text + "\n").into())
}

fn read_report(folder: &Path) -> Option<Report> {
    serde_json::from_slice(&fs::read(folder.join(REPORT)).ok()?).ok()
}

fn refusal(folder: &Path, problem: &str) -> Error {
    Error::file(folder.display(), format!("{problem}; give another --work-dir"))
}

/// The first name in `folder`, in sorted order, that is neither the state's nor clutter.
fn first_visible_file(folder: &Path) -> Option<OsString> {
    let names = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.file_name());
    names.filter(|name| name != STATE && !CLUTTER.iter().any(|clutter| name == clutter)).min()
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

/// Whether `inner`, which need not exist yet, is `outer` or inside it.
fn lies_within(inner: &Path, outer: &Path) -> bool {
    let existing = std::path::absolute(inner)
        .ok()
        .and_then(|inner| inner.ancestors().find_map(|folder| folder.canonicalize().ok()));
    existing.zip(outer.canonicalize().ok()).is_some_and(|(inner, outer)| inner.starts_with(outer))
}
