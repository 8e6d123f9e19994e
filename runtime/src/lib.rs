//! Run 4-bit language models straight from a Hugging Face folder.

pub mod hub;
