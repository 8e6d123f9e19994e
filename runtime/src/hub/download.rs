//! Gets one file into a snapshot: transfer, resume, verify, publish.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use halfbyte_core::Result;

use super::api::{Api, Blob};
use super::cache::Cache;
use super::disk::disk_error;
use super::failure::Failure;
use super::integrity::{Condition, has_hash};
use super::names::{Commit, FileName};
use super::snapshot::Snapshot;
use crate::report::{Report, Reporter};

const BUFFER_BYTES: usize = 256 << 10;

/// Downloads `file` unless the snapshot has it undamaged, or the cache has its blob.
pub(super) fn ensure(api: &Api, cache: &Cache, snapshot: &Snapshot, file: &FileName, report: Reporter) -> Result<()> {
    let commit = snapshot.commit();
    let give_up = |failure| api.give_up(file, failure);
    let blob = match snapshot.condition(file, None, report) {
        Some(Condition::Usable | Condition::Edited) => return Ok(()),
        // Nothing says that this file is damaged, so it is not worth a wait or a failure.
        Some(Condition::Unidentified) => match api.describe(commit, file) {
            Ok(blob) => blob,
            Err(failure) => {
                report(Report::Notice(&format!("{failure}; using the cached {file} unchecked")));
                return Ok(());
            }
        },
        Some(Condition::Damaged) | None => api.backoff().run(report, || api.describe(commit, file)).map_err(give_up)?,
    };
    let etag = &blob.etag;
    let lock = cache.lock_blob(etag, || report(Report::Notice(&format!("waiting for another download of {file}"))))?;
    // Whoever held the lock may have done the work.
    let condition = snapshot.condition(file, Some(etag), report);
    if matches!(condition, Some(Condition::Usable | Condition::Edited)) {
        return Ok(());
    }

    let stored = snapshot.blob(etag);
    let fresh = !lock.blob.exists();
    let is_cached = fs::metadata(&lock.blob).is_ok_and(|found| found.len() == blob.size)
        && stored.condition(Some(etag), || report(Report::Notice(&format!("checking the cached {file}"))))
            == Condition::Usable;
    let is_damaged = condition.is_some() || !(fresh || is_cached);
    if is_damaged {
        let copy = snapshot
            .keep_copy(file, &lock.blob)?
            .map(|copy| format!(", and keeping what it held as {}", copy.display()));
        let notice = format!("the cached {file} is damaged or changed; fetching it again{}", copy.unwrap_or_default());
        report(Report::Notice(&notice));
    }
    if !is_cached {
        Transfer::open(api, commit, file, &blob, &lock.partial)?.finish(report).map_err(give_up)?;
        fs::rename(&lock.partial, &lock.blob).map_err(disk_error(&lock.blob))?;
        stored.mark_intact(etag);
    }
    cache.link(&lock, fresh, snapshot, file)?;
    snapshot.mark_intact(file, etag);
    Ok(())
}

struct Transfer<'a> {
    api: &'a Api<'a>,
    commit: &'a Commit,
    file: &'a FileName,
    blob: &'a Blob,
    path: &'a Path,
    partial: File,
    /// The length of `partial`, and its cursor.
    done: u64,
}

impl<'a> Transfer<'a> {
    fn open(api: &'a Api, commit: &'a Commit, file: &'a FileName, blob: &'a Blob, path: &'a Path) -> Result<Self> {
        let partial = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let mut partial = partial.map_err(disk_error(path))?;
        let done = partial.seek(SeekFrom::End(0)).map_err(disk_error(path))?;
        Ok(Self { api, commit, file, blob, path, partial, done })
    }

    /// Leaves the whole, verified content on disk. Damage earns one more try, since the bytes that an earlier run left
    /// may be the ones at fault.
    fn finish(mut self, report: Reporter) -> Result<(), Failure> {
        for is_last in [false, true] {
            self.fill(report)?;
            if self.is_intact().map_err(disk_error(self.path))? {
                return Ok(self.partial.sync_all().map_err(disk_error(self.path))?);
            }
            self.truncate(0)?;
            if !is_last {
                report(Report::Notice(&format!("{} does not match its checksum; starting it again", self.file)));
            }
        }
        drop(self.partial);
        let _ = fs::remove_file(self.path);
        Err(self.api.malformed(Some(self.file), "content that twice failed its size or checksum"))
    }

    /// Only failures in a row count against the retries, so a large file gets through a link that keeps dropping.
    fn fill(&mut self, report: Reporter) -> Result<(), Failure> {
        let mut backoff = self.api.backoff();
        let mut furthest = self.done;
        while self.done < self.blob.size {
            let outcome = self.receive(report);
            let advanced = self.done > furthest;
            if advanced {
                backoff = self.api.backoff();
                furthest = self.done;
            }
            match outcome {
                // Some servers cap the length of a range.
                Ok(()) if advanced || self.done >= self.blob.size => {}
                Ok(()) => backoff.wait(Failure::transient("the file ended early".to_owned()), report)?,
                Err(failure) => backoff.wait(failure, report)?,
            }
        }
        Ok(())
    }

    fn receive(&mut self, report: Reporter) -> Result<(), Failure> {
        let (reply, start) = self.api.open(self.commit, self.file, self.done)?;
        self.truncate(start)?;
        let total = self.blob.size;
        // One byte too many is enough to fail verification, and an endless body must not fill the disk.
        let mut body = reply.response.into_body().into_reader().take((total - start).saturating_add(1));
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            report(Report::Progress { file: self.file.as_str(), done: self.done.min(total), total });
            let count =
                body.read(&mut buffer).map_err(|error| Failure::network(&reply.url, error.into()).into_outage())?;
            if count == 0 {
                return Ok(());
            }
            self.partial.write_all(&buffer[..count]).map_err(disk_error(self.path))?;
            self.done += count as u64;
        }
    }

    fn truncate(&mut self, length: u64) -> Result<()> {
        self.partial.set_len(length).map_err(disk_error(self.path))?;
        self.done = self.partial.seek(SeekFrom::Start(length)).map_err(disk_error(self.path))?;
        Ok(())
    }

    /// Hashes what is on disk rather than what arrived, which covers resumed bytes too.
    fn is_intact(&mut self) -> io::Result<bool> {
        Ok(self.done == self.blob.size && has_hash(&mut self.partial, &self.blob.etag)?)
    }
}
