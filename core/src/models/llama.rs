//! Llama, and the many models that take its shape.

use super::Config;
use crate::Result;
use crate::checkpoint::Fields;

pub fn parse(fields: &Fields) -> Result<Config> {
    let (biased, mlp_bias) = (fields.flag("attention_bias")?, fields.flag("mlp_bias")?);
    Ok(Config { qkv_bias: biased, output_bias: biased, mlp_bias, ..Config::standard(fields, 2048, None)? })
}
