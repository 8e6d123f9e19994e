//! AWQ's GEMV layout: `qweight` i32 `[out, in / 8]`, `qzeros` i32 `[out, groups / 8]`, `scales` `[out, groups]`. The
//! groups are padded with scales of zero. The first number of a word is in its lowest bits.

use std::ops::Range;

use super::layer::{Packed, words_of};
use super::layout::Layout;
use super::module::Module;
use crate::Result;
use crate::checkpoint::{Source, Tensor};
use crate::weights::Bits;

pub(super) fn fits(module: &Module, levels: &Tensor, scales: &Tensor) -> bool {
    levels.shape == [module.outputs, module.inputs.div_ceil(8)] && scales.shape.first() == Some(&module.outputs)
}

pub(super) async fn find(module: &Module<'_>, levels: Tensor, scales: Tensor, source: &dyn Source) -> Result<Packed> {
    let Module { outputs, inputs, .. } = *module;
    levels.expect_words(&[outputs, inputs.div_ceil(8)])?;
    let padded = module.groups(&scales, 1)?;
    scales.expect_shape(&[outputs, padded])?;
    // Several group sizes are padded to the same shape, but AutoAWQ gives no real group a scale of zero.
    let first_row = scales.read_floats(source, 0..1, 0..padded).await?.to_f32();
    let last =
        first_row.iter().rposition(|&scale| scale != 0.0).ok_or_else(|| scales.error("starts with no scales"))?;
    let layer = module.layer(Layout::AwqGemv, Bits::Four, last + 1, levels, scales)?;
    if let Some(zeros) = &layer.zeros {
        zeros.expect_words(&[outputs, padded.div_ceil(8)])?;
    }
    Ok(layer)
}

pub(super) async fn read_zeros(
    tensor: &Tensor,
    source: &dyn Source,
    outputs: Range<usize>,
    groups: Range<usize>,
) -> Result<Vec<u8>> {
    let columns = words_of(Bits::Four, groups.clone());
    let words = tensor.read_words(source, outputs, columns.clone()).await?;
    let of_group = |group: usize| {
        words.chunks(columns.len()).map(move |row| Bits::Four.level_in(row[group / 8 - columns.start], group) as u8)
    };
    Ok(groups.flat_map(of_group).collect())
}
