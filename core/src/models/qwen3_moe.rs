//! Qwen3-MoE: Qwen3's attention, and experts in all layers or some.

use super::config::Config;
use super::dense_mlp::DenseMlp;
use super::experts::ExpertsConfig;
use super::layer::{AttentionConfig, Layer, Mixer, Mlp, sliding_mask};
use super::qwen3::normed;
use super::sizes::MAX_LAYERS;
use crate::Result;
use crate::checkpoint::Fields;

pub fn parse(fields: &Fields) -> Result<Config> {
    let mut attention = normed(fields, AttentionConfig::parse(fields, 32_768, None)?)?;
    if fields.flag("use_sliding_window")? {
        attention.mask = sliding_mask(fields)?;
    }
    let renormalizes = fields.flag("norm_topk_prob")?;
    let experts = ExpertsConfig { renormalizes, ..ExpertsConfig::parse(fields, "moe_intermediate_size")? };
    let mut config =
        Config::repeating(fields, Layer { mixer: Mixer::Attention(attention), mlp: Mlp::Experts(experts) })?;

    let dense_layers: Vec<usize> = fields.optional("mlp_only_layers")?.unwrap_or_default();
    let sparse_step = fields.count("decoder_sparse_step", MAX_LAYERS)?.unwrap_or(1);
    for (index, layer) in config.layers.iter_mut().enumerate() {
        if dense_layers.contains(&index) || !(index + 1).is_multiple_of(sparse_step) {
            layer.mlp = Mlp::Dense(DenseMlp::parse(fields)?);
        }
    }
    Ok(config)
}
