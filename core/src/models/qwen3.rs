//! Qwen3: each query and key head is normalised.

use super::config::Config;
use super::layer::{AttentionConfig, DenseMlp};
use super::qwen2::with_windows;
use crate::Result;
use crate::checkpoint::Fields;

pub fn parse(fields: &Fields) -> Result<Config> {
    let bias = fields.flag("attention_bias")?;
    let plain = AttentionConfig::parse(fields, 32_768, Some(128))?;
    let attention = AttentionConfig { qkv_bias: bias, output_bias: bias, qk_norm: true, ..plain };
    with_windows(fields, Config::uniform(fields, attention, DenseMlp::parse(fields)?)?)
}
