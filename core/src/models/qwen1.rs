//! The first Qwen. Its folders have no chat template, and it has two ways of its own to read past its trained length.

use super::config::MAX_WIDTH;
use super::names::{Names, Qkv};
use super::{ChatMl, Config};
use crate::Result;
use crate::checkpoint::{Fields, MAX_POSITIONS, RopeConfig};
use crate::weights::Float;

const NAMES: Names = Names {
    embedding: "transformer.wte",
    norm: "transformer.ln_f",
    layers: "transformer.h",
    attention_norm: "ln_1",
    qkv: Qkv::Stacked("attn.c_attn"),
    output: "attn.c_proj",
    mlp_norm: "ln_2",
    mlp: ["mlp.w2", "mlp.w1", "mlp.c_proj"],
    ..Names::STANDARD
};

const CHAT: ChatMl = ChatMl { separator: "\n", system: "You are a helpful assistant.", overrules_folder: false };

pub fn parse(fields: &Fields) -> Result<Config> {
    fields.expect("rotary_pct", 1.into())?;
    fields.expect("scale_attn_weights", true.into())?;
    let config = Config::standard(fields, 8192, fields.count("kv_channels", MAX_WIDTH)?)?;
    let is_on = |name| Ok(fields.optional(name)? != Some(false));
    let (theta, positions) =
        (fields.positive("rotary_emb_base")?.unwrap_or(10_000.0), fields.size("seq_length", MAX_POSITIONS)?);
    let biased = !is_on("no_bias")?;
    Ok(Config {
        names: NAMES,
        // It counts the gate and the up projection together.
        intermediate: (config.intermediate / 2).max(1),
        epsilon: fields.positive("layer_norm_epsilon")?.unwrap_or(1e-6) as f32,
        qkv_bias: true,
        output_bias: biased,
        mlp_bias: biased,
        rope: RopeConfig::stretching(theta, positions, is_on("use_dynamic_ntk")?, is_on("use_logn_attn")?),
        float: if fields.flag("bf16")? { Float::Bf16 } else { config.float },
        chat: Some(CHAT),
        ..config
    })
}
