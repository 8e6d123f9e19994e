//! Starts the CUDA backend.

pub use halfbyte_cuda::{cards, open, open_rank};
