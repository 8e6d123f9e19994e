//! Whether a file in the cache still has the content that the hub gave it.
//!
//! A file is hashed once. The verdict is kept with the file's size, time and first bytes, and holds until they change.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ring::digest::{Context, Digest, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde::{Deserialize, Serialize};

use super::disk::create_parent;
use super::names::Etag;

const BUFFER_BYTES: usize = 256 << 10;
/// How much of a file is read at every start: any header of weights, and most settings whole.
const START_BYTES: u64 = 1 << 20;
/// Hashing this much takes no time that a user would notice.
const QUICK_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Condition {
    /// It matches its hash, or cannot be checked: it is unreadable, or is large and its verdict could not be kept.
    Usable,
    /// Only the hub knows its hash, because another program stored it without a link.
    Unidentified,
    /// It differs from the hub's but is sound JSON, which no cut or garbled file would be.
    Edited,
    Damaged,
}

/// A file that holds content, as opposed to a link, and the place of its verdict.
pub(super) struct Stored {
    path: PathBuf,
    verdict_path: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Verdict {
    etag: String,
    is_intact: bool,
    stamp: Stamp,
}

/// What shows cheaply that a file has changed.
#[derive(Serialize, Deserialize)]
struct Stamp {
    size: u64,
    modified: Duration,
    start_hash: String,
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let modified = metadata.modified()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let mut start = Vec::new();
        file.take(START_BYTES).read_to_end(&mut start)?;
        Ok(Self { size: metadata.len(), modified, start_hash: hex(digest(&SHA256, &start)) })
    }

    fn is_unchanged_since(&self, earlier: &Self) -> bool {
        // Archives and container images keep only whole seconds.
        let times = [earlier.modified, Duration::from_secs(earlier.modified.as_secs())];
        self.size == earlier.size && self.start_hash == earlier.start_hash && times.contains(&self.modified)
    }
}

impl Stored {
    /// The file at `relative` in the model's folder of the cache, `root`.
    pub(super) fn new(root: &Path, relative: &Path) -> Self {
        Self { path: root.join(relative), verdict_path: root.join(".halfbyte/verdicts").join(relative) }
    }

    /// `etag` is the hash that it must have, if the caller knows. `on_wait` is called before a long read.
    pub(super) fn condition(&self, etag: Option<&Etag>, on_wait: impl FnOnce()) -> Condition {
        // Whoever loads a file that cannot be read says why, and no download would help.
        self.examine(etag, on_wait).unwrap_or(Condition::Usable)
    }

    fn examine(&self, etag: Option<&Etag>, on_wait: impl FnOnce()) -> io::Result<Condition> {
        let condition = |is_intact| if is_intact { Condition::Usable } else { Condition::Damaged };
        let mut file = File::open(&self.path)?;
        let stamp = Stamp::of(&file)?;
        let earlier = self.verdict();
        if let Some(verdict) = earlier.as_ref().filter(|verdict| stamp.is_unchanged_since(&verdict.stamp)) {
            return Ok(condition(verdict.is_intact));
        }
        let is_quick = stamp.size <= QUICK_BYTES;
        let recorded = earlier.and_then(|verdict| Etag::parse(&verdict.etag));
        let etag = etag.or(recorded.as_ref());
        let is_worth_checking_at_every_start = is_quick && etag.is_some();
        if !is_worth_checking_at_every_start && !self.can_keep_verdict() {
            return Ok(Condition::Usable);
        }
        let Some(etag) = etag else { return Ok(Condition::Unidentified) };
        if !is_quick {
            on_wait();
        }
        let is_intact = has_hash(&mut file, etag)?;
        self.keep(etag, is_intact, stamp);
        Ok(condition(is_intact))
    }

    /// Records that the file has just been verified.
    pub(super) fn mark_intact(&self, etag: &Etag) {
        if let Ok(stamp) = File::open(&self.path).and_then(|file| Stamp::of(&file)) {
            self.keep(etag, true, stamp);
        }
    }

    fn verdict(&self) -> Option<Verdict> {
        serde_json::from_slice(&fs::read(&self.verdict_path).ok()?).ok()
    }

    fn can_keep_verdict(&self) -> bool {
        create_parent(&self.verdict_path).is_ok()
            && File::options().append(true).create(true).open(&self.verdict_path).is_ok()
    }

    /// A verdict only saves work, so one that is lost or torn does no harm.
    fn keep(&self, etag: &Etag, is_intact: bool, stamp: Stamp) {
        let verdict = Verdict { etag: etag.as_str().to_owned(), is_intact, stamp };
        if let (Ok(()), Ok(json)) = (create_parent(&self.verdict_path), serde_json::to_vec(&verdict)) {
            let _ = fs::write(&self.verdict_path, json);
        }
    }
}

/// Reads all of `file`.
pub(super) fn has_hash(file: &mut File, etag: &Etag) -> io::Result<bool> {
    let (algorithm, header) = match etag {
        Etag::Git(_) => (&SHA1_FOR_LEGACY_USE_ONLY, format!("blob {}\0", file.metadata()?.len())),
        Etag::Lfs(_) => (&SHA256, String::new()),
    };
    let mut hash = Context::new(algorithm);
    hash.update(header.as_bytes());
    let mut buffer = vec![0; BUFFER_BYTES];
    file.rewind()?;
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hex(hash.finish()) == etag.as_str())
}

fn hex(hash: Digest) -> String {
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
