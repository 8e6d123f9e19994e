//! The first Qwen. Its folders have no chat template, and it has two ways of its own to read past its trained length.

use super::config::{ChatMl, Config};
use super::dense_mlp::DenseMlp;
use super::layer::AttentionConfig;
use super::names::{Names, Qkv};
use super::sizes::MAX_WIDTH;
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
    let is_on = |name| Ok(fields.optional(name)? != Some(false));
    let bias = !is_on("no_bias")?;

    let plain = AttentionConfig::parse(fields, 8192, fields.count("kv_channels", MAX_WIDTH)?)?;
    let theta = fields.positive("rotary_emb_base")?.unwrap_or(10_000.0);
    let positions = fields.size("seq_length", MAX_POSITIONS)?;
    let rope = RopeConfig::stretching(theta, positions, is_on("use_dynamic_ntk")?, is_on("use_logn_attn")?);
    let attention = AttentionConfig { qkv_bias: true, output_bias: bias, rope, ..plain };

    // Its `intermediate_size` counts the gate and the up projection together.
    let intermediate = (DenseMlp::parse(fields)?.intermediate / 2).max(1);
    let config = Config::uniform(fields, attention, DenseMlp { bias, ..DenseMlp::new(intermediate) })?;
    Ok(Config {
        names: NAMES,
        epsilon: fields.positive("layer_norm_epsilon")?.unwrap_or(1e-6) as f32,
        float: if fields.flag("bf16")? { Float::Bf16 } else { config.float },
        chat: Some(CHAT),
        ..config
    })
}
