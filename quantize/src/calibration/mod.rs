//! Runs one layer at a time over the corpus. Activations stay on disk, so memory does not grow with the samples.

mod layer;
mod runner;
mod stream;
mod windows;

pub use layer::Layer;
pub use runner::Runner;
pub use stream::{ResidualStream, Streams};
pub use windows::{Windows, total_rows};
