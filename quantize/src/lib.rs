//! Turns a dense model into an AWQ or int8 folder, with one layer in memory at a time.

mod awq;
mod conversion;
mod layer;
mod memory;
mod output;
mod quality;
mod runner;
mod settings;
mod stream;
mod text;

pub use conversion::quantize;
pub use output::shard::header as safetensors_header;
pub use quality::{LayerError, Report};
pub use settings::{Calibration, Progress, Scheme, Settings};
pub use text::TextSource;
