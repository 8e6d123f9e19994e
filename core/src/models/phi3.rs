//! Phi-3 and Phi-4: Llama with fused projections, LongRoPE, and in Phi-4-mini a partial rope.

use super::config::Config;
use super::dense_mlp::DenseMlp;
use super::layer::AttentionConfig;
use super::names::{Names, Qkv};
use crate::Result;
use crate::checkpoint::{Fields, MAX_POSITIONS};
use crate::graph::Mask;

const NAMES: Names = Names {
    qkv: Qkv::Stacked("self_attn.qkv_proj"),
    mlp: ["mlp.gate_up_proj", "mlp.gate_up_proj", "mlp.down_proj"],
    ..Names::STANDARD
};

pub fn parse(fields: &Fields) -> Result<Config> {
    let fields = &with_long_rope_named(fields.with_defaults([("rms_norm_eps", 1e-5.into())]));
    let mut attention = AttentionConfig::parse_partial(fields, 4096, None)?;
    // Models with long contexts name a window that is longer still.
    let window = fields.count("sliding_window", MAX_POSITIONS)?;
    if let Some(window) = window.filter(|&window| window < attention.rope.longest_context()) {
        attention.mask = Mask::Window(window);
    }
    Ok(Config { names: NAMES, ..Config::uniform(fields, attention, DenseMlp::parse(fields)?)? })
}

/// Early folders call LongRoPE `su` or `yarn`.
fn with_long_rope_named(mut fields: Fields) -> Fields {
    let objects = fields.object_mut().iter_mut().filter(|(name, _)| name.starts_with("rope_"));
    for (_, setting) in objects.filter_map(|(_, value)| value.as_object_mut()).flatten() {
        if matches!(setting.as_str(), Some("su" | "yarn")) {
            *setting = "longrope".into();
        }
    }
    fields
}
