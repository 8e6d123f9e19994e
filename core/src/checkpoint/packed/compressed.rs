//! The `pack-quantized` layout of compressed-tensors: `weight_packed` i32 `[out, in / per word]`, `weight_scale`
//! `[out, groups]`, and unless it is symmetric `weight_zero_point` i32 `[out / per word, groups]`. Signed numbers are
//! stored plus half their range, the first in a word's lowest bits.

use std::ops::Range;

use super::{Groups, Method, Module, Packed, words_of};
use crate::Result;
use crate::checkpoint::Source;
use crate::weights::{Bits, Grouping};

pub(super) fn find(module: &Module) -> Result<Packed> {
    let Module { outputs, inputs, .. } = *module;
    let (levels, scales) = (module.get("weight_packed")?, module.get("weight_scale")?);
    let bits = if levels.shape == [outputs, inputs.div_ceil(4)] { Bits::Eight } else { Bits::Four };
    levels.expect_words(&[outputs, inputs.div_ceil(bits.per_word())])?;
    let groups = module.groups(&scales, 1)?;
    scales.expect_shape(&[outputs, groups])?;
    let zeros = module.get("weight_zero_point").ok();
    zeros.iter().try_for_each(|zeros| zeros.expect_words(&[outputs.div_ceil(bits.per_word()), groups]))?;
    let grouping = Grouping { bits, group: inputs / groups };
    Ok(Packed {
        method: Method::CompressedTensors,
        grouping,
        levels,
        scales,
        zeros,
        zero_offset: 0,
        groups_of: module.groups_of("weight_g_idx")?,
    })
}

pub(super) async fn read_groups(
    layer: &Packed,
    source: &dyn Source,
    outputs: Range<usize>,
    groups: Range<usize>,
) -> Result<Groups> {
    let (bits, count) = (layer.grouping.bits, groups.len());
    let scales = layer.read_scales(source, outputs.clone(), groups.clone()).await?;
    let words = layer.read_zeros(source, words_of(bits, outputs.clone()), groups).await?;
    let zero = |group, output| bits.level_in(words[output / bits.per_word() * count + group], output) as u8;
    let zeros = (0..count).flat_map(|group| (0..outputs.len()).map(move |output| zero(group, output)));
    Ok((transposed(&scales, count), zeros.collect()))
}

pub(super) async fn read_levels(
    layer: &Packed,
    source: &dyn Source,
    outputs: Range<usize>,
    inputs: Range<usize>,
) -> Result<Vec<u32>> {
    let columns = words_of(layer.grouping.bits, inputs);
    Ok(transposed(&layer.levels.read_words(source, outputs, columns.clone()).await?, columns.len()))
}

pub fn transposed<T: Copy>(matrix: &[T], width: usize) -> Vec<T> {
    let mut columns = Vec::with_capacity(matrix.len());
    (0..width).for_each(|column| columns.extend(matrix.chunks_exact(width).map(|row| row[column])));
    columns
}
