//! Qwen1.5, Qwen2 and Qwen2.5: queries, keys and values have a bias.

use super::config::Config;
use super::dense_mlp::DenseMlp;
use super::layer::{AttentionConfig, layers_of_type, sliding_mask};
use crate::Result;
use crate::checkpoint::Fields;

/// The layers before the first that slides, if the config does not say.
const USUAL_FULL_LAYERS: usize = 28;

pub fn parse(fields: &Fields) -> Result<Config> {
    let attention = AttentionConfig { qkv_bias: true, ..AttentionConfig::parse(fields, 32_768, None)? };
    with_windows(fields, Config::uniform(fields, attention, DenseMlp::parse(fields)?)?)
}

/// Gives the sliding layers their window. Most of these models name one and do not use it.
pub fn with_windows(fields: &Fields, mut config: Config) -> Result<Config> {
    if !fields.flag("use_sliding_window")? {
        return Ok(config);
    }
    let slides = sliding_layers(fields, config.layers.len())?;
    for (attention, slides) in config.attentions_mut().zip(slides) {
        if slides {
            attention.mask = sliding_mask(fields)?;
        }
    }
    Ok(config)
}

/// Whether each layer slides.
fn sliding_layers(fields: &Fields, layers: usize) -> Result<Vec<bool>> {
    let full_layers = fields.optional("max_window_layers")?.unwrap_or(USUAL_FULL_LAYERS);
    let listed = layers_of_type(fields, "sliding_attention", layers)?;
    Ok(listed.unwrap_or_else(|| (0..layers).map(|layer| layer >= full_layers).collect()))
}
