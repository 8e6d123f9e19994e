//! The content of `quantization_report.json`.

use serde::{Deserialize, Serialize};

use crate::checksum::Checksums;

/// What a conversion made, and how much accuracy that cost.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// The format, in words.
    pub format: String,
    /// The calibration text, in words.
    pub calibration: String,
    /// The text that the figures are from, in words.
    pub held_out: String,
    /// How many held-out tokens were scored.
    pub tokens: usize,
    /// The dense model's perplexity.
    pub perplexity_before: f64,
    /// The quantized model's perplexity.
    pub perplexity_after: f64,
    /// The mean KL(dense ‖ quantized), in nats.
    pub kl: f64,
    /// The share of positions with the same best token.
    pub top1: f64,
    /// The greatest of `layer_errors`.
    pub worst_layers: Vec<LayerError>,
    /// Each layer's mean `‖quantized − dense‖ / ‖dense‖` over its output rows, given the dense model's input.
    pub layer_errors: Vec<f64>,
    /// A hash of the model, the text and the settings.
    pub fingerprint: String,
    /// The SHA-256 of every other file that the conversion wrote. The first release kept none.
    #[serde(default, skip_serializing_if = "Checksums::is_empty")]
    pub sha256: Checksums,
}

/// One of [`Report::layer_errors`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LayerError {
    /// Counted from 0, as tensors' names do.
    pub layer: usize,
    /// The layer's relative error.
    pub error: f64,
}
