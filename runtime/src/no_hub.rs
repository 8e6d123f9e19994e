//! Takes the place of `hub/` in a build without the `hub` feature. Every download is refused.

use std::path::{Path, PathBuf};
use std::time::Instant;

use halfbyte_core::{Error, Result};

use crate::cached::CachedModel;
use crate::feature::Feature;
use crate::report::Reporter;

/// Has no values, since [`Self::find`] always fails.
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

/// Has no values, since [`Self::new`] always fails.
pub enum HubCache {}

impl HubCache {
    /// Always fails.
    pub fn new(_path: Option<PathBuf>) -> Result<Self> {
        Err(Error::Download(format!("there is no hub cache: {}", Feature::Hub.missing())))
    }

    /// Cannot be called.
    pub fn models(&self) -> Result<Vec<CachedModel>> {
        match *self {}
    }

    /// Cannot be called.
    pub fn remove(&self, _name: &str, _report: Reporter) -> Result<u64> {
        match *self {}
    }
}

/// Always fails.
pub fn fetch_media(
    _address: &str,
    _hosts: Option<&[String]>,
    _max_bytes: usize,
    _deadline: Instant,
    _is_wanted: impl Fn() -> bool,
) -> Result<Vec<u8>> {
    Err(Error::Request(format!("the image cannot be fetched: {}; send a data: URL", Feature::Hub.missing())))
}
