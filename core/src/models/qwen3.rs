//! Qwen3: each query and key head is normalised.

use super::Config;
use crate::Result;
use crate::checkpoint::Fields;

pub fn parse(fields: &Fields) -> Result<Config> {
    let (config, biased) = (Config::standard(fields, 32_768, Some(128))?, fields.flag("attention_bias")?);
    let sliding_window = super::qwen2::window(fields, config.layers)?;
    Ok(Config { qkv_bias: biased, output_bias: biased, qk_norm: true, sliding_window, ..config })
}
