//! The content of `quantization_report.json`.

use serde::{Deserialize, Serialize};

use crate::checksum::Checksums;

/// What a conversion made, and how much accuracy that cost.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// How the folder is laid out. The first release did not say.
    #[serde(default)]
    pub version: Version,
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

impl Report {
    /// The main figures, each with its name, for people to read.
    pub fn summary(&self) -> [(&'static str, String); 7] {
        let before = self.perplexity_before;
        let after = self.perplexity_after;
        let worst =
            self.worst_layers.iter().map(|LayerError { layer, error }| format!("{layer} ({:.1}%)", 100.0 * error));
        [
            ("format", self.format.clone()),
            ("calibration", self.calibration.clone()),
            ("held out", format!("{} tokens of {}", self.tokens, self.held_out)),
            ("perplexity", format!("{before:.3} before, {after:.3} after ({:+.2}%)", 100.0 * (after / before - 1.0))),
            ("KL divergence", format!("{:.4}", self.kl)),
            ("same best token", format!("{:.1}%", 100.0 * self.top1)),
            ("worst layers", Vec::from_iter(worst).join(", ")),
        ]
    }
}

/// The format version of an output folder. A conversion is resumed and mended in the one that it was begun in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
pub struct Version(u32);

impl Version {
    /// A shard for each layer, and no model card.
    pub(crate) const FIRST: Self = Self(1);
    pub(crate) const LATEST: Self = Self(2);
}

impl Default for Version {
    fn default() -> Self {
        Self::FIRST
    }
}

/// One of [`Report::layer_errors`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LayerError {
    /// Counted from 0, as tensors' names do.
    pub layer: usize,
    /// The layer's relative error.
    pub error: f64,
}
