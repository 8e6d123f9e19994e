//! Qwen3.5, dense or with experts: gated DeltaNet in most layers, and gated attention in the others.

use super::config::Config;
use super::dense_mlp::DenseMlp;
use super::experts::ExpertsConfig;
use super::layer::{AttentionConfig, Layer, Mixer, Mlp, all_but_every, layers_of_type};
use super::names::{Names, Qkv};
use super::qwen2_vl::with_qwen3_tower;
use super::qwen3::normed;
use super::sizes::{MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_WIDTH};
use crate::Result;
use crate::checkpoint::Fields;
use crate::graph::StateShape;

const NAMES: Names =
    Names { qkv: Qkv::Gated(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]), ..Names::NESTED };

/// Every so many layers have attention, if the config does not say.
const USUAL_INTERVAL: usize = 4;

pub fn parse(fields: &Fields) -> Result<Config> {
    parse_with(fields, Mlp::Dense(DenseMlp::parse(&fields.text_config()?)?))
}

pub fn parse_moe(fields: &Fields) -> Result<Config> {
    let text = &fields.text_config()?;
    let shared = Some(DenseMlp::new(text.size("shared_expert_intermediate_size", MAX_WIDTH)?));
    parse_with(fields, Mlp::Experts(ExpertsConfig { shared, ..ExpertsConfig::parse(text, "moe_intermediate_size")? }))
}

fn parse_with(fields: &Fields, mlp: Mlp) -> Result<Config> {
    let language = language_model(&fields.text_config()?, mlp)?;
    if fields.child("vision_config")?.is_none() {
        return Ok(language);
    }
    with_qwen3_tower(fields, language, [11, 11, 10], &[])
}

fn language_model(fields: &Fields, mlp: Mlp) -> Result<Config> {
    let fields = &fields.with_defaults([("partial_rotary_factor", 0.25.into())]);
    fields.expect("attn_output_gate", true.into())?;
    let attention = normed(fields, AttentionConfig::parse_partial(fields, 32_768, Some(256))?)?;
    let mut config = Config::repeating(fields, Layer { mixer: Mixer::Attention(attention), mlp })?;

    let interval = fields.count("full_attention_interval", MAX_LAYERS)?.unwrap_or(USUAL_INTERVAL);
    let listed = layers_of_type(fields, "linear_attention", config.layers.len())?;
    let is_linear = listed.unwrap_or_else(|| all_but_every(interval, config.layers.len()));
    if !is_linear.contains(&false) {
        return Err(fields.unsupported("a model with no `full_attention` layer", "those with at least one"));
    }
    let shape = delta_net(fields)?;
    for (layer, _) in config.layers.iter_mut().zip(is_linear).filter(|(_, is_linear)| *is_linear) {
        layer.mixer = Mixer::DeltaNet(shape);
    }
    let mtp_layers = fields.optional("mtp_num_hidden_layers")?.unwrap_or(0);
    Ok(Config { names: NAMES, norm_offset: 1.0, mtp_layers, ..config })
}

fn delta_net(fields: &Fields) -> Result<StateShape> {
    fields.expect("linear_conv_kernel_dim", StateShape::TAPS.into())?;
    let head_dim = |name| match fields.size(name, MAX_HEAD_DIM)? {
        size if StateShape::HEAD_DIMS.contains(&size) => Ok(size),
        _ => Err(fields.unsupported(fields.quote(name), &format!("the sizes {:?}", StateShape::HEAD_DIMS))),
    };
    let key_heads = fields.size("linear_num_key_heads", MAX_HEADS)?;
    let value_heads = fields.size("linear_num_value_heads", MAX_HEADS)?;
    if !value_heads.is_multiple_of(key_heads) {
        let problem =
            format!("`linear_num_key_heads` {key_heads} does not divide `linear_num_value_heads` {value_heads}");
        return Err(fields.error(problem));
    }
    Ok(StateShape {
        key_heads,
        value_heads,
        key_dim: head_dim("linear_key_head_dim")?,
        value_dim: head_dim("linear_value_head_dim")?,
    })
}
