//! Turns a dense model into an AWQ or int8 folder, with one layer in memory at a time.
//!
//! A module imports only from earlier lines:
//!
//! ```text
//! checksum, licence
//! text_source, report
//! settings
//! job
//! workdir, rounding, text
//! calibration, fingerprint
//! awq, quality
//! output
//! memory, mending
//! conversion
//! ```

mod awq;
mod calibration;
mod checksum;
mod conversion;
mod fingerprint;
mod job;
mod licence;
mod memory;
mod mending;
mod output;
mod quality;
mod report;
mod rounding;
mod settings;
mod text;
mod text_source;
mod workdir;

pub use conversion::quantize;
pub use licence::LICENCE_FILES;
pub use output::shard::header as safetensors_header;
pub use report::{LayerError, Report, Version};
pub use settings::{Calibration, Progress, Scheme, Settings};
pub use text_source::TextSource;
