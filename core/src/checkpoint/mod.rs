//! Reads a Hugging Face folder as it is.

mod document;

pub use document::{Document, Documents};
