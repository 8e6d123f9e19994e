//! Llama, and the many models that take its shape.

use super::config::Config;
use super::dense_mlp::DenseMlp;
use super::layer::AttentionConfig;
use crate::Result;
use crate::checkpoint::Fields;

pub fn parse(fields: &Fields) -> Result<Config> {
    let bias = fields.flag("attention_bias")?;
    let attention =
        AttentionConfig { qkv_bias: bias, output_bias: bias, ..AttentionConfig::parse(fields, 2048, None)? };
    let mlp = DenseMlp { bias: fields.flag("mlp_bias")?, ..DenseMlp::parse(fields)? };
    Config::uniform(fields, attention, mlp)
}
