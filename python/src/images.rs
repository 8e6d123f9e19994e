//! The places that an image can come from.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use halfbyte::internal::{expand_home, fetch_media};
use halfbyte::{Error, Image, Result};
use halfbyte_core::image::{MAX_IMAGE_BYTES, check_size};
use pyo3::FromPyObject;
use pyo3::pybacked::PyBackedBytes;

use crate::job::Worker;

const DOWNLOAD_TIME: Duration = Duration::from_secs(30);

/// Each is a dict with these keys.
#[derive(FromPyObject)]
pub enum Source {
    #[pyo3(from_item_all)]
    Pixels { width: u32, height: u32, rgb: PyBackedBytes },
    #[pyo3(from_item_all)]
    File { file: PyBackedBytes },
    #[pyo3(from_item_all)]
    Path { path: PathBuf },
    #[pyo3(from_item_all)]
    DataUrl { data_url: String },
    #[pyo3(from_item_all)]
    Url { url: String },
    #[pyo3(from_item_all)]
    Downloaded { downloaded: Vec<u8> },
}

impl Source {
    /// A URL is fetched only the first time, and only from `hosts`, if those are given.
    pub fn decode(&mut self, hosts: Option<&[String]>, worker: &Worker) -> Result<Image> {
        match self {
            Self::Pixels { width, height, rgb } => {
                check_size(*width, *height)?;
                let is_whole = rgb.len() as u64 == 3 * u64::from(*width) * u64::from(*height);
                let image = is_whole.then(|| Image::from_rgb(*width, rgb.to_vec())).flatten();
                image.ok_or_else(|| Error::Request("the image must have three bytes for each pixel".into()))
            }
            Self::File { file } => Image::decode(file),
            Self::Downloaded { downloaded } => Image::decode(downloaded),
            Self::DataUrl { data_url } => Image::from_data_url(data_url),
            Self::Path { path } => {
                let bytes = read(&expand_home(path)).map_err(|cause| format!("cannot be read: {cause}"));
                let image = bytes.and_then(|bytes| Image::decode(&bytes).map_err(|error| error.to_string()));
                image.map_err(|problem| Error::file(path.display(), problem))
            }
            Self::Url { url } => {
                let is_wanted = || {
                    worker.stop_if_cancelled();
                    true
                };
                let downloaded = fetch_media(url, hosts, MAX_IMAGE_BYTES, Instant::now() + DOWNLOAD_TIME, is_wanted)?;
                *self = Self::Downloaded { downloaded };
                self.decode(hosts, worker)
            }
        }
    }
}

/// Reads no more than it takes to show that a file is too large.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_IMAGE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
