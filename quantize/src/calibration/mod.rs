//! Runs one layer at a time over the corpus. Activations stay on disk, so memory does not grow with the samples.

mod block;
mod layer;
mod norm;
mod runner;
mod stream;
mod windows;

pub use block::Block;
pub use layer::Layer;
pub use norm::{GRAIN_ROWS, inverse_rms, normalize};
pub use runner::{Runner, linear_graph, run_linear};
pub use stream::{ResidualStream, Streams};
pub use windows::{Windows, total_rows};
