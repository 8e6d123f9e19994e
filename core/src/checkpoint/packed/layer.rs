//! The tensors of one quantized layer.

use std::ops::Range;

use half::f16;

use super::layout::{Layout, Method};
use crate::Error;
use crate::checkpoint::Tensor;
use crate::weights::{Bits, Grouping};

/// The tensors of one quantized layer, with their types and shapes checked.
#[derive(Clone, Debug)]
pub struct Packed {
    pub layout: Layout,
    /// Shapes give only the number of groups. Their size is the least that it can be, until the settings are consulted.
    pub grouping: Grouping,
    /// The last may be short.
    pub groups: usize,
    pub outputs: usize,
    pub inputs: usize,
    pub levels: Tensor,
    pub scales: Tensor,
    /// Without this tensor, every zero point is the middle level.
    pub zeros: Option<Tensor>,
    pub zero_format: ZeroFormat,
    /// Each input's group, if that is stored.
    pub g_idx: Option<Tensor>,
    /// The scale and the zero point of a layer whose outputs all share them.
    pub only_group: Option<(f16, u8)>,
}

/// What a stored zero point means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ZeroFormat {
    Exact,
    /// GPTQ's first format, where each wraps around alone.
    LessOne,
    /// The same from GPTQModel, which subtracts from whole words.
    LessOneWithBorrow,
    /// A symmetric layer's, which is stored as the middle level or as one less.
    Middle,
}

impl Packed {
    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        self.levels.error(problem)
    }

    /// The layer's tensors, in the order that they are read.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let of_groups = [&self.scales].into_iter().chain(&self.zeros).filter(|_| self.only_group.is_none());
        of_groups.chain([&self.levels])
    }

    /// Whether one output's levels lie together in the file, rather than one input's.
    pub fn is_output_major(&self) -> bool {
        self.layout == Layout::AwqGemv || self.layout.method() == Method::CompressedTensors
    }

    /// Whether groups of this size would be as many as the layer has.
    pub fn allows_group(&self, size: usize) -> bool {
        self.inputs.div_ceil(size) == self.groups
    }
}

/// The words that hold a range of levels.
pub(super) fn words_of(bits: Bits, levels: Range<usize>) -> Range<usize> {
    levels.start / bits.per_word()..levels.end.div_ceil(bits.per_word())
}
