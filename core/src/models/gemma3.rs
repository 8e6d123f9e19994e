//! Gemma 3's language model: mostly sliding windows, a rope for each kind of layer, GeGLU, and norms around every block.

use serde_json::Value;

use super::config::Config;
use super::dense_mlp::DenseMlp;
use super::layer::{AttentionConfig, all_but_every, layers_of_type, sliding_mask};
use super::names::Names;
use super::qwen3::normed;
use super::sizes::{MAX_LAYERS, MAX_WIDTH};
use crate::Result;
use crate::checkpoint::Fields;
use crate::graph::Glu;

const NAMES: Names = Names { mlp_norm: "pre_feedforward_layernorm", ..Names::STANDARD };

/// Folders with a tower leave out every size that is one of these.
const USUAL_SIZES: [(&str, u32); 8] = [
    ("vocab_size", 262_208),
    ("hidden_size", 2304),
    ("intermediate_size", 9216),
    ("num_hidden_layers", 26),
    ("num_attention_heads", 8),
    ("num_key_value_heads", 4),
    ("query_pre_attn_scalar", 256),
    ("sliding_window_pattern", 6),
];

pub fn parse(fields: &Fields) -> Result<Config> {
    let fields = fields.text_config()?.with_defaults(USUAL_SIZES.map(|(name, size)| (name, size.into())));
    let fields = &fields.with_defaults([("tie_word_embeddings", true.into())]);
    fields.expect_word("hidden_activation", &["gelu_pytorch_tanh"], "activation")?;
    fields.expect("use_bidirectional_attention", false.into())?;
    for cap in ["attn_logit_softcapping", "final_logit_softcapping"] {
        fields.expect(cap, Value::Null)?;
    }

    let mlp = DenseMlp { glu: Glu::GeGlu, ..DenseMlp::new(fields.size("intermediate_size", MAX_WIDTH)?) };
    let mut config = Config::uniform(fields, attention(&global_fields(fields)?)?, mlp)?;
    let local = AttentionConfig { mask: sliding_mask(fields)?, ..attention(&local_fields(fields)?)? };
    let slides = match layers_of_type(fields, "sliding_attention", config.layers.len())? {
        Some(listed) => listed,
        None => all_but_every(fields.size("sliding_window_pattern", MAX_LAYERS)?, config.layers.len()),
    };
    for (attention, _) in config.attentions_mut().zip(slides).filter(|(_, slides)| *slides) {
        *attention = local.clone();
    }
    let embedding_scale = (config.hidden as f32).sqrt();
    Ok(Config { names: NAMES, norm_offset: 1.0, has_post_norms: true, embedding_scale, ..config })
}

fn attention(fields: &Fields) -> Result<AttentionConfig> {
    let scale = (fields.size("query_pre_attn_scalar", MAX_WIDTH)? as f32).sqrt().recip();
    normed(fields, AttentionConfig { scale, ..AttentionConfig::parse(fields, 131_072, Some(256))? })
}

/// The settings with only the global layers' rope.
fn global_fields<'a>(fields: &Fields<'a>) -> Result<Fields<'a>> {
    with_rope_of(fields.with_defaults([("rope_theta", 1e6.into())]), "full_attention")
}

/// The settings with only the sliding layers' rope, which is not scaled.
fn local_fields<'a>(fields: &Fields<'a>) -> Result<Fields<'a>> {
    let mut local = fields.clone();
    local.object_mut().insert("rope_theta".into(), fields.positive("rope_local_base_freq")?.unwrap_or(1e4).into());
    local.object_mut().insert("rope_scaling".into(), Value::Null);
    with_rope_of(local, "sliding_attention")
}

/// transformers 5 has `rope_parameters` for each type of layer.
fn with_rope_of<'a>(mut fields: Fields<'a>, layer_type: &str) -> Result<Fields<'a>> {
    if let Some(by_type) = fields.child("rope_parameters")? {
        let own =
            by_type.optional(layer_type)?.ok_or_else(|| by_type.missing(&format!("rope_parameters.{layer_type}")))?;
        fields.object_mut().insert("rope_parameters".into(), own);
    }
    Ok(fields)
}
