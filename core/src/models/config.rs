//! `config.json`, in its many spellings, as one typed value. Defaults are those of transformers' config classes.

use std::sync::Arc;

use super::{Names, Vision};
use crate::Result;
use crate::checkpoint::{Fields, MAX_POSITIONS, RopeConfig};
use crate::weights::Float;

pub(crate) const MAX_LAYERS: usize = 1 << 10;
pub(crate) const MAX_HEADS: usize = 1 << 10;
const MAX_HEAD_DIM: usize = 1 << 10;
pub(crate) const MAX_WIDTH: usize = 1 << 20;
const MAX_VOCABULARY: usize = 1 << 22;

/// The shape of a decoder-only transformer, and of the vision tower before it if there is one.
#[derive(Clone, Debug)]
pub struct Config {
    /// The class name that transformers gives it.
    pub architecture: &'static str,
    /// What its tensors are called.
    pub names: Names,
    /// Rows of the embedding table and of the head.
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width inside the MLP.
    pub intermediate: usize,
    /// Decoder layers.
    pub layers: usize,
    /// Query heads.
    pub heads: usize,
    /// Key heads, and as many value heads.
    pub kv_heads: usize,
    /// The width of a head.
    pub head_dim: usize,
    /// The epsilon of every norm.
    pub epsilon: f32,
    /// Whether the head is the embedding table.
    pub tied: bool,
    /// Whether queries, keys and values have a bias.
    pub qkv_bias: bool,
    /// Whether attention's output projection has a bias.
    pub output_bias: bool,
    /// Whether the MLP's projections have a bias.
    pub mlp_bias: bool,
    /// Whether each query and key head is normalised.
    pub qk_norm: bool,
    /// The position encoding.
    pub rope: RopeConfig,
    /// How far back attention looks, if it slides. Up to this length it equals full attention.
    pub sliding_window: Option<usize>,
    /// The type that the dense weights are said to have.
    pub float: Float,
    /// The chat format of a family that keeps it in code.
    pub chat: Option<ChatMl>,
    /// How it sees images.
    pub vision: Option<Arc<dyn Vision>>,
}

/// A dialect of ChatML.
#[derive(Clone, Copy, Debug)]
pub struct ChatMl {
    /// Goes between one turn's end and the next one's start.
    pub separator: &'static str,
    /// The system message of a chat that has none.
    pub system: &'static str,
    /// Whether it holds even where the folder has a template.
    pub overrules_folder: bool,
}

impl Config {
    /// Reads the fields that every family shares, as Llama spells them. The rest is plain, with no biases.
    pub(crate) fn standard(fields: &Fields, usual_positions: usize, usual_head_dim: Option<usize>) -> Result<Self> {
        fields.expect_word("hidden_act", &["silu", "swish"], "activation")?;
        let (hidden, heads) = (fields.size("hidden_size", MAX_WIDTH)?, fields.size("num_attention_heads", MAX_HEADS)?);
        let kv_heads = fields.count("num_key_value_heads", MAX_HEADS)?.unwrap_or(heads);
        if heads % kv_heads != 0 {
            let problem = format!("`num_key_value_heads` {kv_heads} does not divide `num_attention_heads` {heads}");
            return Err(fields.error(problem));
        }
        let head_dim = fields.count("head_dim", MAX_HEAD_DIM)?.or(usual_head_dim).unwrap_or(hidden / heads);
        Ok(Self {
            architecture: "",
            names: Names::STANDARD,
            vocabulary: fields.size("vocab_size", MAX_VOCABULARY)?,
            hidden,
            intermediate: fields.size("intermediate_size", MAX_WIDTH)?,
            layers: fields.size("num_hidden_layers", MAX_LAYERS)?,
            heads,
            kv_heads,
            head_dim: Self::checked_head_dim(fields, head_dim)?,
            epsilon: fields.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            tied: fields.flag("tie_word_embeddings")?,
            qkv_bias: false,
            output_bias: false,
            mlp_bias: false,
            qk_norm: false,
            rope: RopeConfig::parse(fields, usual_positions)?,
            sliding_window: None,
            float: match fields.word("dtype")?.or(fields.word("torch_dtype")?).as_deref() {
                Some("float32") => Float::F32,
                Some("bfloat16") => Float::Bf16,
                _ => Float::F16,
            },
            chat: None,
            vision: None,
        })
    }

    pub(crate) fn checked_head_dim(fields: &Fields, head_dim: usize) -> Result<usize> {
        if !head_dim.is_multiple_of(2) || !(4..=MAX_HEAD_DIM).contains(&head_dim) {
            return Err(fields.error(format!("`head_dim` is {head_dim}; it must be even, from 4 to {MAX_HEAD_DIM}")));
        }
        Ok(head_dim)
    }

    /// The window of a family whose attention slides.
    pub(crate) fn window(fields: &Fields) -> Result<Option<usize>> {
        if fields.mentions("sliding_window") { fields.count("sliding_window", MAX_POSITIONS) } else { Ok(Some(4096)) }
    }
}
