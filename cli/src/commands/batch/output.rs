//! The output file, which is also the journal: its whole records say how far the batch has come.

use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use halfbyte::internal::expand_home;

use super::fingerprint::{Fingerprint, ID_PREFIX};
use super::input::Line;
use super::record::{FORMAT_VERSION, Record};

const OR_ELSE: &str = "give another --output, or remove it to start over";

pub struct Output {
    name: String,
    file: File,
    pub fingerprint: Fingerprint,
    pub tally: Tally,
}

/// What the file holds.
#[derive(Default)]
pub struct Tally {
    pub records: usize,
    pub failures: usize,
    pub first_failure: Option<String>,
}

impl Output {
    /// Opens or makes the file, and takes from `lines` those that it answers already. It drops a last record that a
    /// kill cut short, and leaves any file alone that is not this job's.
    pub fn resume(path: &Path, fingerprint: Fingerprint, lines: impl Iterator<Item = Result<Line>>) -> Result<Self> {
        let name = path.display().to_string();
        let file = open(&expand_home(path)).with_context(|| name.clone())?;
        let mut output = Self { name, file, fingerprint, tally: Tally::default() };
        output.recover(lines).with_context(|| output.name.clone())?;
        Ok(output)
    }

    fn recover(&mut self, mut lines: impl Iterator<Item = Result<Line>>) -> Result<()> {
        let mut reader = BufReader::new(&self.file);
        let mut end = 0;
        while let Some(text) = read_whole_record(&mut reader)? {
            let number = self.tally.records + 1;
            let record = parse(&text).with_context(|| format!("line {number} cannot be resumed from; {OR_ELSE}"))?;
            let line = lines.next().transpose()?;
            ensure!(
                line.is_some_and(|line| self.fingerprint.record_id(&line) == record.id),
                "line {number} answers another input, model or flags; run the same command as before, {OR_ELSE}"
            );
            self.tally.add(&record);
            end = reader.stream_position()?;
        }
        self.file.set_len(end)?;
        self.file.seek(SeekFrom::Start(end))?;
        Ok(())
    }

    pub fn write(&mut self, record: &Record) -> Result<()> {
        let mut text = serde_json::to_vec(record)?;
        text.push(b'\n');
        self.file.write_all(&text).with_context(|| self.cannot_write())?;
        self.tally.add(record);
        Ok(())
    }

    pub fn finish(self) -> Result<Tally> {
        self.file.sync_all().with_context(|| self.cannot_write())?;
        Ok(self.tally)
    }

    fn cannot_write(&self) -> String {
        format!("{}: cannot be written; once that is mended, the same command resumes", self.name)
    }
}

impl Tally {
    fn add(&mut self, record: &Record) {
        self.records += 1;
        if let Some(failure) = &record.error {
            self.failures += 1;
            self.first_failure.get_or_insert_with(|| failure.message.clone());
        }
    }
}

fn open(path: &Path) -> Result<File> {
    let is_special = path == Path::new("-") || path.metadata().is_ok_and(|metadata| !metadata.is_file());
    ensure!(!is_special, "--output must be a regular file, since a batch resumes from it");
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
    let file = file.context("cannot be written")?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => bail!("another batch is writing it; wait for that, or give another --output"),
        Err(TryLockError::Error(cause)) => Err(cause).context("cannot be locked"),
    }
}

/// `None` at the end of the file, or for a record that the end cuts short.
fn read_whole_record(reader: &mut impl BufRead) -> Result<Option<String>> {
    let opening = format!("{{\"id\":\"{ID_PREFIX}");
    // Only the start is read at first, since a file of another kind may be one huge line.
    let mut bytes = Vec::new();
    reader.take(opening.len() as u64).read_until(b'\n', &mut bytes)?;
    let start = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
    ensure!(opening.as_bytes().starts_with(start), "is not the output of a batch; {OR_ELSE}");
    reader.read_until(b'\n', &mut bytes)?;
    Ok(bytes.ends_with(b"\n").then(|| String::from_utf8_lossy(&bytes).into_owned()))
}

fn parse(text: &str) -> Result<Record> {
    let text = text.trim_start_matches('\u{FEFF}');
    let Versioned { format_version } = serde_json::from_str(text)?;
    ensure!(format_version == FORMAT_VERSION, "its format is version {format_version}, which needs a newer halfbyte");
    Ok(serde_json::from_str(text)?)
}

#[derive(serde::Deserialize)]
struct Versioned {
    format_version: u32,
}
