//! What goes through a vision tower at once.

use std::sync::Arc;

use sha2::{Digest, Sha256};

/// A rectangle of RGB: a whole image, or a square cut from one. Clones share its pixels.
#[derive(Clone)]
pub struct Tile {
    /// The key of the pixels in caches. Clients share those, so it must not be possible to forge.
    pub digest: [u8; 32],
    /// Its width and height.
    pub size: [usize; 2],
    /// The language model's rows for the tile.
    pub tokens: usize,
    /// Under M-RoPE, how many of those lie side by side.
    pub token_columns: Option<usize>,
    /// Its column and row among its image's tiles, unless it shows the whole image.
    pub place: Option<[usize; 2]>,
    pub(super) pixels: Arc<[u8]>,
}

impl std::fmt::Debug for Tile {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "Tile({:02x?})", &self.digest[..4])
    }
}

impl Tile {
    /// A tile from rows of RGB.
    pub fn new(pixels: Vec<u8>, size: [usize; 2], tokens: usize) -> Self {
        let digest = Sha256::new_with_prefix(size[0].to_le_bytes()).chain_update(&pixels).finalize().into();
        Self { digest, size, tokens, token_columns: None, place: None, pixels: pixels.into() }
    }
}
