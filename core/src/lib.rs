//! The portable heart of halfbyte. It opens no file, socket or thread, so it builds for wasm32 unchanged.

pub mod checkpoint;
mod error;
pub mod text;

pub use error::{Error, Result};

/// An index into a model's vocabulary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct TokenId(pub u32);

impl TokenId {
    /// The token's row in the embedding table and its place among the logits.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}
