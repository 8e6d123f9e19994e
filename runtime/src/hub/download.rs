//! Gets one file into a snapshot: transfer, resume, verify, publish.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use halfbyte_core::Result;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::api::{Api, Blob};
use super::cache::Cache;
use super::disk::disk_error;
use super::failure::Failure;
use super::names::{Commit, Etag, FileName};
use super::snapshot::Snapshot;
use crate::report::{Report, Reporter};

const BUFFER_BYTES: usize = 256 << 10;

/// Downloads `file` unless the snapshot has it, or the cache has its blob.
pub(super) fn ensure(api: &Api, cache: &Cache, snapshot: &Snapshot, file: &FileName, report: Reporter) -> Result<()> {
    if snapshot.has(file) {
        return Ok(());
    }
    let commit = snapshot.commit();
    let give_up = |failure| api.give_up(file, failure);
    let blob = api.backoff().run(report, || api.describe(commit, file)).map_err(give_up)?;
    let lock =
        cache.lock_blob(&blob.etag, || report(Report::Notice(&format!("waiting for another download of {file}"))))?;
    // Whoever held the lock may have done the work.
    if snapshot.has(file) {
        return Ok(());
    }
    let fresh = !lock.blob.exists();
    let is_cached = fs::metadata(&lock.blob).is_ok_and(|found| found.len() == blob.size);
    if !is_cached {
        Transfer::open(api, commit, file, &blob, &lock.partial)?.finish(report).map_err(give_up)?;
        fs::rename(&lock.partial, &lock.blob).map_err(disk_error(&lock.blob))?;
    }
    cache.link(&lock, fresh, snapshot, file)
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
        if self.done != self.blob.size {
            return Ok(false);
        }
        let (algorithm, header) = match self.blob.etag {
            Etag::Git(_) => (&SHA1_FOR_LEGACY_USE_ONLY, format!("blob {}\0", self.blob.size)),
            Etag::Lfs(_) => (&SHA256, String::new()),
        };
        let mut hash = Context::new(algorithm);
        hash.update(header.as_bytes());
        let mut buffer = vec![0; BUFFER_BYTES];
        self.partial.rewind()?;
        while let count @ 1.. = self.partial.read(&mut buffer)? {
            hash.update(&buffer[..count]);
        }
        let digest: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(digest == self.blob.etag.as_str())
    }
}
