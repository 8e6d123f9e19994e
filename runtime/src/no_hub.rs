//! Takes the place of `hub/` in a build without the `hub` feature. Every download is refused, and the types have no
//! values.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::Instant;

use halfbyte_core::{Error, Result};

use crate::feature::Feature;
use crate::report::Reporter;

pub enum HubModel {}

impl HubModel {
    pub fn find(name: &Path, _cache: Option<PathBuf>) -> Result<Option<Self>> {
        let reason = Feature::Hub.missing();
        Err(Error::Download(format!("{}: no such folder, and a hub id cannot be used: {reason}", name.display())))
    }

    pub fn fetch(&self, _documents: &[&str], _weights: bool, _report: Reporter) -> Result<PathBuf> {
        match *self {}
    }
}

/// A remote file, which this build cannot open.
pub enum DatasetFile {}

impl DatasetFile {
    /// Always fails.
    pub fn new(_repository: &str, _path: &str) -> Result<Self> {
        Err(Feature::Hub.missing())
    }
}

impl Read for DatasetFile {
    fn read(&mut self, _into: &mut [u8]) -> io::Result<usize> {
        match *self {}
    }
}

impl Seek for DatasetFile {
    fn seek(&mut self, _to: SeekFrom) -> io::Result<u64> {
        match *self {}
    }
}

/// Always fails.
pub fn fetch_media(_address: &str, _hosts: &[String], _max_bytes: usize, _deadline: Instant) -> Result<Vec<u8>> {
    Err(Error::Request(format!("the image cannot be fetched: {}; send a data: URL", Feature::Hub.missing())))
}
