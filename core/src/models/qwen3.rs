//! Qwen3: each query and key head is normalised.

use super::config::Config;
use super::dense_mlp::DenseMlp;
use super::layer::AttentionConfig;
use super::qwen2::with_windows;
use crate::Result;
use crate::checkpoint::Fields;

pub fn parse(fields: &Fields) -> Result<Config> {
    let attention = normed(fields, AttentionConfig::parse(fields, 32_768, Some(128))?)?;
    with_windows(fields, Config::uniform(fields, attention, DenseMlp::parse(fields)?)?)
}

/// Gives plain attention its norms, and any biases.
pub fn normed(fields: &Fields, plain: AttentionConfig) -> Result<AttentionConfig> {
    let bias = fields.flag("attention_bias")?;
    Ok(AttentionConfig { qkv_bias: bias, output_bias: bias, qk_norm: true, ..plain })
}
