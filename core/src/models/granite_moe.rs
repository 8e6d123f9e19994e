//! Granite MoE: Llama's attention, stacked experts, and a multiplier on the embedding, the scores, the blocks and the logits.

use super::config::Config;
use super::experts::{ExpertsConfig, Storage};
use super::layer::{AttentionConfig, Layer, Mixer, Mlp};
use crate::Result;
use crate::checkpoint::Fields;

const ROUTER: &str = "block_sparse_moe.router.layer";
const STORAGE: Storage =
    Storage::Stacked { gate_up: "block_sparse_moe.input_linear.weight", down: "block_sparse_moe.output_linear.weight" };

pub fn parse(fields: &Fields) -> Result<Config> {
    let multiplier = |name| Ok(fields.positive(name)?.unwrap_or(1.0) as f32);
    let bias = fields.flag("attention_bias")?;
    let plain = AttentionConfig::parse(fields, 2048, None)?;
    let attention =
        AttentionConfig { qkv_bias: bias, output_bias: bias, scale: multiplier("attention_multiplier")?, ..plain };
    let experts =
        ExpertsConfig { router: ROUTER, storage: STORAGE, ..ExpertsConfig::parse(fields, "intermediate_size")? };
    let config = Config::repeating(fields, Layer { mixer: Mixer::Attention(attention), mlp: Mlp::Experts(experts) })?;

    // The residual stream is kept in units of the blocks' multiplier, so that blocks add to it unscaled. Only norms read it,
    // and they give the same if their epsilon is in those units too.
    let unit = multiplier("residual_multiplier")?;
    Ok(Config {
        embedding_scale: multiplier("embedding_multiplier")? / unit,
        epsilon: config.epsilon / (unit * unit),
        logit_scale: multiplier("logits_scaling")?.recip(),
        ..config
    })
}
