//! What the reader of each vocabulary format gives.

use super::decoder::Decoder;
use super::encoder::Encoder;
use super::post_processor::PostProcessor;

/// A tokenizer's stages, before the settings are applied.
pub(super) struct Parts {
    pub encoder: Encoder,
    /// Only `tokenizer.json` saves one.
    pub post_processor: Option<PostProcessor>,
    pub decoder: Decoder,
    pub highest_id: u32,
}
