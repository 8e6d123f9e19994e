//! Mistral: Llama, with a sliding window.

use super::config::Config;
use super::dense_mlp::DenseMlp;
use super::layer::{AttentionConfig, sliding_mask};
use crate::Result;
use crate::checkpoint::Fields;

pub fn parse(fields: &Fields) -> Result<Config> {
    let attention = AttentionConfig { mask: sliding_mask(fields)?, ..AttentionConfig::parse(fields, 131_072, None)? };
    Config::uniform(fields, attention, DenseMlp::parse(fields)?)
}
