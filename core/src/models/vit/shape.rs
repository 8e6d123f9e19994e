//! The sizes and the kinds of block of a vision transformer.

use crate::Result;
use crate::checkpoint::Fields;
use crate::graph::{FastGelu, Function};
use crate::models::sizes::{MAX_HEADS, MAX_LAYERS, MAX_WIDTH, checked_head_dim};

/// Patches along a square tile's side, and pixels along a patch's.
const MAX_GRID: usize = 128;
const MAX_PATCH: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub layers: usize,
    pub width: usize,
    pub inner: usize,
    pub heads: usize,
    /// Pixels along a patch's side.
    pub patch: usize,
    pub epsilon: f32,
    pub norm: NormKind,
    pub activation: Activation,
    pub qkv_bias: bool,
    /// Whether queries and keys turn by their patch's row and column.
    pub has_rope: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Layer,
    Rms,
}

#[derive(Clone, Copy, Debug)]
pub enum Activation {
    /// Between two matmuls.
    Plain(Function),
    /// With a gate beside the first.
    SwiGlu,
}

impl Activation {
    pub const GELU: Self = Self::Plain(Function::Gelu);

    /// The GELU that `hidden_act` names, or else the `usual` one.
    pub fn parse_gelu(fields: &Fields, usual: &str) -> Result<Self> {
        let names = ["gelu", "gelu_pytorch_tanh", "gelu_new", "quick_gelu"];
        fields.expect_word("hidden_act", &names, "the vision activation")?;
        Ok(match fields.word("hidden_act")?.as_deref().unwrap_or(usual) {
            "gelu" => Self::GELU,
            "quick_gelu" => Self::Plain(Function::FastGelu(FastGelu::Quick)),
            _ => Self::Plain(Function::FastGelu(FastGelu::Tanh)),
        })
    }
}

impl Shape {
    /// Layer norms, GELU and biases, from the fields that name its layers, width and heads.
    pub fn parse(fields: &Fields, [layers, width, heads]: [&str; 3], inner: usize) -> Result<Self> {
        let width = fields.size(width, MAX_WIDTH)?;
        let heads = fields.size(heads, MAX_HEADS)?;
        checked_head_dim(fields, if width.is_multiple_of(heads) { width / heads } else { 0 })?;
        Ok(Self {
            layers: fields.size(layers, MAX_LAYERS)?,
            width,
            inner: inner.clamp(1, MAX_WIDTH),
            heads,
            patch: fields.size("patch_size", MAX_PATCH)?,
            epsilon: fields.positive("layer_norm_eps")?.unwrap_or(1e-6) as f32,
            norm: NormKind::Layer,
            activation: Activation::GELU,
            qkv_bias: true,
            has_rope: false,
        })
    }

    /// The same, in the names that most of transformers' towers have.
    pub fn parse_standard(fields: &Fields) -> Result<Self> {
        let inner = fields.size("intermediate_size", MAX_WIDTH)?;
        Self::parse(fields, ["num_hidden_layers", "hidden_size", "num_attention_heads"], inner)
    }

    /// The patches along a side of so many pixels, which must make whole cells of `merge`. Pixels left over are not seen.
    pub fn grid(&self, fields: &Fields, side: usize, merge: usize) -> Result<usize> {
        let grid = side / self.patch;
        if !(1..=MAX_GRID).contains(&grid) || !grid.is_multiple_of(merge) {
            return Err(fields.error(format!(
                "an image of {side} pixels has {grid} patches of {} to a side; that must be a multiple of {merge}, \
                 up to {MAX_GRID}",
                self.patch
            )));
        }
        Ok(grid)
    }
}
