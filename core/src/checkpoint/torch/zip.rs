//! Finds the members of an uncompressed zip archive by ranged reads, as PKWARE's APPNOTE lays one out.

use std::collections::HashMap;
use std::ops::Range;

use super::endian::little_endian;
use crate::checkpoint::Source;
use crate::checkpoint::listing::damaged;
use crate::{Error, Result};

const MAX_DIRECTORY_BYTES: u64 = 16 << 20;
/// The end record with the longest comment, and the two zip64 records before it.
const TAIL_BYTES: u64 = 22 + 65_535 + 20 + 56;
const LOCAL_HEADER_BYTES: u64 = 30;
/// A 32-bit field whose value is in the zip64 extra field.
const IN_ZIP64: u64 = u32::MAX as u64;
const ZIP64_EXTRA_ID: u64 = 1;

struct Member {
    /// Where its local header starts.
    header: u64,
    size: u64,
    is_compressed: bool,
}

pub struct Archive<'a> {
    source: &'a dyn Source,
    file: &'a str,
    size: u64,
    /// Keyed by their names inside the one folder that PyTorch puts them in.
    members: HashMap<Vec<u8>, Member>,
}

impl<'a> Archive<'a> {
    pub async fn open(source: &'a dyn Source, file: &'a str, size: u64) -> Result<Self> {
        let mut archive = Self { source, file, size, members: HashMap::new() };
        let tail = source.read(file, size.saturating_sub(TAIL_BYTES)..size).await?;
        let extent = central_directory(&tail)
            .filter(|extent| extent.end <= size && extent.end - extent.start <= MAX_DIRECTORY_BYTES);
        let directory =
            source.read(file, extent.ok_or_else(|| archive.damaged("is cut short, or has no zip directory"))?).await?;
        let mut rest = &directory[..];
        while !rest.is_empty() {
            let (name, member) =
                next_member(&mut rest).ok_or_else(|| archive.damaged("has a damaged zip directory"))?;
            archive.members.insert(name.splitn(2, |&byte| byte == b'/').last().unwrap_or(name).into(), member);
        }
        Ok(archive)
    }

    /// Where a member's bytes are.
    pub async fn find(&self, name: &str) -> Result<Range<u64>> {
        let unusable = || self.damaged(&format!("has no whole, uncompressed `{name}`"));
        let member = self.members.get(name.as_bytes());
        let member = member
            .filter(|member| !member.is_compressed && member.header.saturating_add(LOCAL_HEADER_BYTES) <= self.size)
            .ok_or_else(unusable)?;
        let header = self.source.read(self.file, member.header..member.header + LOCAL_HEADER_BYTES).await?;
        let start = number(&header, 26, 2)
            .zip(number(&header, 28, 2))
            .map(|(name, extra)| member.header + LOCAL_HEADER_BYTES + name + extra);
        let bytes = start.and_then(|start| Some(start..start.checked_add(member.size)?));
        bytes.filter(|bytes| header.starts_with(b"PK\x03\x04") && bytes.end <= self.size).ok_or_else(unusable)
    }

    fn damaged(&self, problem: &str) -> Error {
        damaged(self.source, self.file, problem)
    }
}

fn central_directory(tail: &[u8]) -> Option<Range<u64>> {
    let end = tail.windows(4).rposition(|bytes| bytes == b"PK\x05\x06")?;
    let (size, start) = match end.checked_sub(20 + 56).filter(|&zip64| tail[zip64..].starts_with(b"PK\x06\x06")) {
        Some(zip64) => (number(tail, zip64 + 40, 8)?, number(tail, zip64 + 48, 8)?),
        None => (number(tail, end + 12, 4)?, number(tail, end + 16, 4)?),
    };
    Some(start..start.checked_add(size)?)
}

fn next_member<'a>(rest: &mut &'a [u8]) -> Option<(&'a [u8], Member)> {
    let fixed = rest.split_off(..46).filter(|fixed| fixed.starts_with(b"PK\x01\x02"))?;
    let [name, extra, _comment] = [28, 30, 32].map(|length| rest.split_off(..number(fixed, length, 2)? as usize));
    let mut extra = extra?;
    let mut zip64 = &[][..];
    while let Some(head) = extra.split_off(..4) {
        let field = extra.split_off(..number(head, 2, 2)? as usize)?;
        if number(head, 0, 2)? == ZIP64_EXTRA_ID {
            zip64 = field;
        }
    }
    // The zip64 field holds these in this order, each only if it did not fit in 32 bits.
    let [size, _compressed, header] = [24, 20, 42].map(|at| match number(fixed, at, 4)? {
        IN_ZIP64 => number(zip64.split_off(..8)?, 0, 8),
        value => Some(value),
    });
    Some((name?, Member { header: header?, size: size?, is_compressed: number(fixed, 10, 2)? != 0 }))
}

fn number(bytes: &[u8], at: usize, length: usize) -> Option<u64> {
    bytes.get(at..at + length).map(little_endian)
}
