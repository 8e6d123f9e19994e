//! How much text a conversion needs, and how much it may read to find that.

use crate::settings::Calibration;
use crate::text_source::TextSource;

pub const HELD_OUT_LENGTH: usize = 512;
pub const HELD_OUT_WINDOWS: usize = 4;
/// Windows are spread over at least this much of a file's start, if it is that long.
pub(super) const SPREAD_TOKENS: usize = 1 << 18;
/// No real text has more bytes than this for each token, with its JSON.
const MAX_BYTES_PER_TOKEN: u64 = 32;

pub fn needed_tokens(calibration: &Calibration) -> usize {
    calibration.samples * calibration.length + HELD_OUT_WINDOWS * HELD_OUT_LENGTH
}

/// How much of a file is read.
pub fn max_file_bytes(calibration: &Calibration) -> u64 {
    MAX_BYTES_PER_TOKEN * needed_tokens(calibration).max(SPREAD_TOKENS) as u64
}

/// The memory that gathering the corpus can take.
pub fn max_gathering_bytes(calibration: &Calibration) -> u64 {
    let parquet_pages = if matches!(calibration.source, TextSource::Hub(_)) { 128 << 20 } else { 0 };
    3 * max_file_bytes(calibration) + parquet_pages
}
