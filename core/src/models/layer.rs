//! A decoder layer as data. Defaults are those of transformers' config classes.

use std::ops::Range;

use super::dense_mlp::DenseMlp;
use super::experts::ExpertsConfig;
use super::sizes::{MAX_HEAD_DIM, MAX_HEADS, MAX_WIDTH, checked_head_dim};
use crate::Result;
use crate::checkpoint::{Fields, MAX_POSITIONS, RopeConfig};
use crate::graph::{Attention, Axis, Mask, Rotary, StateShape};

/// The window of a config that does not mention one.
const USUAL_WINDOW: usize = 4096;

/// Two pre-norm blocks, each added to the residual stream.
#[derive(Clone, Debug)]
pub struct Layer {
    /// The block that moves information between tokens.
    pub mixer: Mixer,
    /// The block that works on each token alone.
    pub mlp: Mlp,
}

/// The kinds of token mixer.
#[derive(Clone, Debug)]
pub enum Mixer {
    /// Grouped-query attention with rope.
    Attention(AttentionConfig),
    /// Gated DeltaNet.
    DeltaNet(StateShape),
}

/// The kinds of MLP.
#[derive(Clone, Debug)]
pub enum Mlp {
    /// One gated MLP for every token.
    Dense(DenseMlp),
    /// A few of many for each token.
    Experts(ExpertsConfig),
}

impl Layer {
    /// Its mixer's settings, if that is attention.
    pub fn attention(&self) -> Option<&AttentionConfig> {
        if let Mixer::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }

    /// Its MLP's settings, if that is dense.
    pub fn dense_mlp(&self) -> Option<&DenseMlp> {
        if let Mlp::Dense(mlp) = &self.mlp { Some(mlp) } else { None }
    }

    /// Its experts' settings, if it has any.
    pub fn experts(&self) -> Option<&ExpertsConfig> {
        if let Mlp::Experts(experts) = &self.mlp { Some(experts) } else { None }
    }
}

/// Whether each of so many layers is of the `other` type, and not `full_attention`. `None` if the config has no list.
pub(super) fn layers_of_type(fields: &Fields, other: &str, layers: usize) -> Result<Option<Vec<bool>>> {
    let Some(kinds) = fields.optional::<Vec<String>>("layer_types")? else { return Ok(None) };
    if kinds.len() < layers {
        let problem = format!("`layer_types` names {} layers, but `num_hidden_layers` is {layers}", kinds.len());
        return Err(fields.error(problem));
    }
    if let Some(kind) = kinds.iter().find(|kind| !["full_attention", other].contains(&kind.as_str())) {
        return Err(fields.unsupported(format_args!("layer type `{kind}`"), &format!("full_attention and {other}")));
    }
    Ok(Some(kinds[..layers].iter().map(|kind| kind == other).collect()))
}

/// Whether each layer is not the last of its `period`, which has full attention.
pub(super) fn all_but_every(period: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(period)).collect()
}

/// One layer's attention.
#[derive(Clone, Debug)]
pub struct AttentionConfig {
    /// Query heads.
    pub heads: usize,
    /// Key heads, and as many value heads.
    pub kv_heads: usize,
    /// The width of a head.
    pub head_dim: usize,
    /// How many of a head's numbers rope turns, from the first. Even.
    pub rotated: usize,
    /// Whether queries, keys and values have a bias.
    pub qkv_bias: bool,
    /// Whether the output projection has a bias.
    pub output_bias: bool,
    /// Whether each query and key head is normalised.
    pub qk_norm: bool,
    /// Which keys a query sees.
    pub mask: Mask,
    /// The position encoding.
    pub rope: RopeConfig,
    /// See [`Rotary::axes`].
    pub axes: Vec<Axis>,
    /// The softmax scale.
    pub scale: f32,
}

impl AttentionConfig {
    /// Causal attention with no biases, from the fields that every family shares.
    pub(super) fn parse(fields: &Fields, usual_positions: usize, usual_head_dim: Option<usize>) -> Result<Self> {
        let share = RopeConfig::rotated_share(fields)?;
        if share != 1.0 {
            let what = format_args!("`partial_rotary_factor` {share}");
            return Err(fields.unsupported(what, "this architecture with rope on whole heads"));
        }
        Self::parse_partial(fields, usual_positions, usual_head_dim)
    }

    /// [`Self::parse`], for a family whose rope may turn only part of a head.
    pub(super) fn parse_partial(
        fields: &Fields,
        usual_positions: usize,
        usual_head_dim: Option<usize>,
    ) -> Result<Self> {
        let hidden = fields.size("hidden_size", MAX_WIDTH)?;
        let heads = fields.size("num_attention_heads", MAX_HEADS)?;
        let kv_heads = fields.count("num_key_value_heads", MAX_HEADS)?.unwrap_or(heads);
        if heads % kv_heads != 0 {
            let problem = format!("`num_key_value_heads` {kv_heads} does not divide `num_attention_heads` {heads}");
            return Err(fields.error(problem));
        }
        let head_dim = fields.count("head_dim", MAX_HEAD_DIM)?.or(usual_head_dim).unwrap_or(hidden / heads);
        let share = RopeConfig::rotated_share(fields)?;
        let rotated = (checked_head_dim(fields, head_dim)? as f64 * share) as usize;
        if !rotated.is_multiple_of(2) || !(4..=head_dim).contains(&rotated) {
            return Err(fields.error(format!(
                "`partial_rotary_factor` {share} turns {rotated} numbers; that must be even, from 4 to {head_dim}"
            )));
        }
        let rope = RopeConfig::parse(fields, usual_positions)?;
        rope.check_width(fields, rotated)?;
        Ok(Self {
            heads,
            kv_heads,
            head_dim,
            rotated,
            qkv_bias: false,
            output_bias: false,
            qk_norm: false,
            mask: Mask::Causal,
            rope,
            axes: Vec::new(),
            scale: Attention::usual_scale(head_dim),
        })
    }

    /// Its rope over whole heads, whose numbers are in [`Self::head_order`].
    pub fn rotary(&self, context: usize) -> Rotary {
        let mut rotary = Rotary { axes: self.axes.clone(), ..self.rope.rotary(self.rotated, context) };
        rotary.frequencies.resize(self.head_dim / 2, 0.0);
        rotary
    }

    /// The order that a query's or key's numbers are loaded in. Kernels pair each number with the one half a head on, so a
    /// partial rope's pairs are moved there. Queries and keys are reordered alike, which changes no score.
    pub(super) fn head_order(&self) -> Vec<Range<usize>> {
        let &Self { head_dim, rotated, .. } = self;
        let middle_of_rest = rotated.midpoint(head_dim);
        vec![0..rotated / 2, rotated..middle_of_rest, rotated / 2..rotated, middle_of_rest..head_dim]
    }

    /// Whether rope leaves part of a head alone.
    pub fn has_partial_rope(&self) -> bool {
        self.rotated < self.head_dim
    }
}

/// The mask of a layer whose attention slides. A `sliding_window` of null switches the window off.
pub(super) fn sliding_mask(fields: &Fields) -> Result<Mask> {
    if !fields.mentions("sliding_window") {
        return Ok(Mask::Window(USUAL_WINDOW));
    }
    Ok(fields.count("sliding_window", MAX_POSITIONS)?.map_or(Mask::Causal, Mask::Window))
}
