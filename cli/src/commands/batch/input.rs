//! The input's lines, read one at a time.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use halfbyte::internal::expand_home;

/// The server's limit on a body with images.
pub const MAX_LINE_BYTES: usize = 64 << 20;

pub struct Input {
    pub name: String,
    file: File,
    /// Whether lines are OpenAI's requests, and not prompts.
    pub has_requests: bool,
    /// The lines that are not blank.
    pub count: usize,
}

pub struct Line {
    /// From 1, as an editor counts.
    pub number: usize,
    /// Without its line end. One that is over the limit is cut just past it.
    pub bytes: Vec<u8>,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
        let file = if is_stdin { spool(io::stdin()) } else { open_seekable(&expand_home(path)) };
        let file = file.with_context(|| format!("{name}: cannot be read"))?;
        let mut input = Self { name, file, has_requests: false, count: 0 };

        let first = input.lines()?.next().transpose()?;
        let first = first.with_context(|| format!("{}: is empty; give one prompt or request to a line", input.name))?;
        ensure!(!first.bytes.contains(&0), "{}: is not text; save it as UTF-8, uncompressed", input.name);
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        input.has_requests = ["jsonl", "ndjson", "json"].iter().any(|json| extension == *json) || first.is_request();
        let count = input.lines()?.try_fold(0, |count, line| line.map(|_| count + 1))?;
        Ok(Self { count, ..input })
    }

    /// From the start. UTF-16 becomes UTF-8, and bytes that are not UTF-8 stay, so that only their line fails.
    pub fn lines(&self) -> Result<impl Iterator<Item = Result<Line>>> {
        let cannot_read = || format!("{}: cannot be read", self.name);
        (&self.file).rewind().with_context(cannot_read)?;
        let mut reader = BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).build(&self.file));
        let lines = (1..).map_while(move |number| read_line(&mut reader, number).with_context(cannot_read).transpose());
        Ok(lines.filter(|line| !line.as_ref().is_ok_and(|line| line.bytes.trim_ascii().is_empty())))
    }
}

impl fmt::Display for Input {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.count, if self.has_requests { "requests" } else { "prompts" })
    }
}

impl Line {
    /// Even a broken request is told from a prompt that happens to be JSON.
    fn is_request(&self) -> bool {
        let text = String::from_utf8_lossy(&self.bytes);
        text.trim_start().starts_with('{') && ["\"custom_id\"", "\"body\""].iter().any(|field| text.contains(field))
    }
}

fn open_seekable(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { spool(file) }
}

/// The input is read twice, so a pipe is copied to disk.
fn spool(mut pipe: impl Read) -> io::Result<File> {
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut pipe, &mut copy).map(|_| copy)
}

fn read_line(reader: &mut impl BufRead, number: usize) -> io::Result<Option<Line>> {
    // There is room for a byte-order mark and CRLF.
    let limit = MAX_LINE_BYTES as u64 + 5;
    let mut bytes = Vec::new();
    if reader.take(limit).read_until(b'\n', &mut bytes)? == 0 {
        return Ok(None);
    }
    if bytes.pop_if(|last| *last == b'\n').is_none() {
        reader.skip_until(b'\n')?;
    }
    bytes.pop_if(|last| *last == b'\r');
    // Files that were joined have a mark at the start of each.
    let mark = "\u{FEFF}".as_bytes();
    if bytes.starts_with(mark) {
        bytes.drain(..mark.len());
    }
    Ok(Some(Line { number, bytes }))
}
