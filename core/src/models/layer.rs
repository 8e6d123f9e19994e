//! A decoder layer as data. Defaults are those of transformers' config classes.

use super::sizes::{MAX_HEAD_DIM, MAX_HEADS, MAX_WIDTH, checked_head_dim};
use crate::Result;
use crate::checkpoint::{Fields, MAX_POSITIONS, RopeConfig};
use crate::graph::{Attention, Mask};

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
}

/// The kinds of MLP.
#[derive(Clone, Debug)]
pub enum Mlp {
    /// One SwiGLU MLP for every token.
    Dense(DenseMlp),
}

impl Layer {
    /// Its mixer's settings.
    pub fn attention(&self) -> &AttentionConfig {
        let Mixer::Attention(attention) = &self.mixer;
        attention
    }

    /// Its MLP's settings.
    pub fn dense_mlp(&self) -> &DenseMlp {
        let Mlp::Dense(mlp) = &self.mlp;
        mlp
    }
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
    /// The softmax scale.
    pub scale: f32,
}

impl AttentionConfig {
    /// Causal attention with no biases, from the fields that every family shares.
    pub(super) fn parse(fields: &Fields, usual_positions: usize, usual_head_dim: Option<usize>) -> Result<Self> {
        let hidden = fields.size("hidden_size", MAX_WIDTH)?;
        let heads = fields.size("num_attention_heads", MAX_HEADS)?;
        let kv_heads = fields.count("num_key_value_heads", MAX_HEADS)?.unwrap_or(heads);
        if heads % kv_heads != 0 {
            let problem = format!("`num_key_value_heads` {kv_heads} does not divide `num_attention_heads` {heads}");
            return Err(fields.error(problem));
        }
        let head_dim = fields.count("head_dim", MAX_HEAD_DIM)?.or(usual_head_dim).unwrap_or(hidden / heads);
        Ok(Self {
            heads,
            kv_heads,
            head_dim: checked_head_dim(fields, head_dim)?,
            qkv_bias: false,
            output_bias: false,
            qk_norm: false,
            mask: Mask::Causal,
            rope: RopeConfig::parse(fields, usual_positions)?,
            scale: Attention::usual_scale(head_dim),
        })
    }
}

/// The mask of a layer whose attention slides. A `sliding_window` of null switches the window off.
pub(super) fn sliding_mask(fields: &Fields) -> Result<Mask> {
    if !fields.mentions("sliding_window") {
        return Ok(Mask::Window(USUAL_WINDOW));
    }
    Ok(fields.count("sliding_window", MAX_POSITIONS)?.map_or(Mask::Causal, Mask::Window))
}

/// One layer's SwiGLU MLP.
#[derive(Clone, Copy, Debug)]
pub struct DenseMlp {
    /// The width between its projections.
    pub intermediate: usize,
    /// Whether they have a bias.
    pub bias: bool,
}

impl DenseMlp {
    /// An MLP with no biases, from the fields that every family shares.
    pub(super) fn parse(fields: &Fields) -> Result<Self> {
        fields.expect_word("hidden_act", &["silu", "swish"], "activation")?;
        Ok(Self { intermediate: fields.size("intermediate_size", MAX_WIDTH)?, bias: false })
    }
}
