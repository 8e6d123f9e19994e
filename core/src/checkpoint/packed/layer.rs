//! The tensors of one quantized layer, and the reads that every format shares.

use std::ops::Range;

use half::f16;
use half::vec::HalfFloatVecExt;

use super::method::Method;
use crate::checkpoint::{Source, Tensor};
use crate::weights::{Bits, Grouping};
use crate::{Error, Result};

/// The tensors of one quantized layer, with their types and shapes checked.
#[derive(Clone, Debug)]
pub struct Packed {
    pub method: Method,
    pub grouping: Grouping,
    pub(super) levels: Tensor,
    pub(super) scales: Tensor,
    /// Without this tensor, every zero point is the middle level.
    pub(super) zeros: Option<Tensor>,
    /// Added to each stored zero point, because the first GPTQ format stores them less one.
    pub zero_offset: u32,
    /// Each input's group, if that is stored.
    pub g_idx: Option<Tensor>,
}

/// The scales and the zero points of a rectangle, as `[group][output]`.
pub(super) type Groups = (Vec<f16>, Vec<u8>);

impl Packed {
    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        self.levels.error(problem)
    }

    /// The layer's tensors, in the order that they are read.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.scales].into_iter().chain(&self.zeros).chain([&self.levels])
    }

    /// Whether one output's levels lie together in the file, rather than one input's.
    pub fn is_output_major(&self) -> bool {
        self.method == Method::CompressedTensors
    }

    pub(super) async fn read_scales(
        &self,
        source: &dyn Source,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Result<Vec<f16>> {
        let scales = Vec::<f16>::from_f32_slice(&self.scales.read_floats(source, rows, columns).await?.to_f32());
        if scales.iter().all(|scale| scale.is_finite()) { Ok(scales) } else { Err(self.scales.not_finite()) }
    }

    /// The words of zero points in a rectangle of their tensor.
    pub(super) async fn read_zeros(
        &self,
        source: &dyn Source,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Result<Vec<u32>> {
        let middles = if self.grouping.bits == Bits::Four { 0x8888_8888 } else { 0x8080_8080 };
        match &self.zeros {
            Some(zeros) => zeros.read_words(source, rows, columns).await,
            None => Ok(vec![middles; rows.len() * columns.len()]),
        }
    }
}

/// The words that hold a range of levels.
pub(super) fn words_of(bits: Bits, levels: Range<usize>) -> Range<usize> {
    levels.start / bits.per_word()..levels.end.div_ceil(bits.per_word())
}
