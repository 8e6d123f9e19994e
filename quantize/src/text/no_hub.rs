//! Takes the place of `hub.rs` in a build without the `hub` feature.

use halfbyte::internal::Feature;
use halfbyte_core::{Error, Result};

use super::pool::Pool;
use crate::text_source::Dataset;

pub(super) fn read(Dataset { repository, path, .. }: &Dataset, _max_bytes: u64, _pool: &mut Pool) -> Result<()> {
    let reason = Feature::Hub.missing();
    Err(Error::Download(format!("{path} of the data set {repository}: {reason}; give --calib-dataset a file")))
}
