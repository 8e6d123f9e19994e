//! Qwen1.5, Qwen2 and Qwen2.5: queries, keys and values have a bias.

use super::Config;
use crate::Result;
use crate::checkpoint::Fields;

pub fn parse(fields: &Fields) -> Result<Config> {
    let config = Config::standard(fields, 32_768, None)?;
    Ok(Config { qkv_bias: true, sliding_window: window(fields, config.layers)?, ..config })
}

/// Most of these models name a window and do not use it.
pub fn window(fields: &Fields, layers: usize) -> Result<Option<usize>> {
    let slides = fields.flag("use_sliding_window")?
        && match fields.optional::<Vec<String>>("layer_types")? {
            Some(kinds) => kinds.iter().any(|kind| kind != "full_attention"),
            None => fields.optional("max_window_layers")?.unwrap_or(28) < layers,
        };
    if slides { Config::window(fields) } else { Ok(None) }
}
