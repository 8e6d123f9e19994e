//! The `pack-quantized` layout of compressed-tensors: `weight_packed` i32 `[out, in / per word]`, `weight_scale`
//! `[out, groups]`, and unless it is symmetric `weight_zero_point` i32 `[out / per word, groups]`. Signed numbers are
//! stored plus half their range, the first in a word's lowest bits.

use std::ops::Range;

use super::layer::{Groups, Packed, words_of};
use super::method::Method;
use super::module::Module;
use crate::Result;
use crate::checkpoint::Source;
use crate::checkpoint::matrix::transposed;
use crate::weights::{Bits, Grouping};

pub(super) fn find(module: &Module) -> Result<Packed> {
    let Module { outputs, inputs, .. } = *module;
    let levels = module.get("weight_packed")?;
    let scales = module.get("weight_scale")?;
    let bits = if levels.shape == [outputs, inputs.div_ceil(4)] { Bits::Eight } else { Bits::Four };
    levels.expect_words(&[outputs, inputs.div_ceil(bits.per_word())])?;
    let groups = module.groups(&scales, 1)?;
    scales.expect_shape(&[outputs, groups])?;
    let zeros = module.get("weight_zero_point").ok();
    if let Some(zeros) = &zeros {
        zeros.expect_words(&[outputs.div_ceil(bits.per_word()), groups])?;
    }
    let grouping = Grouping { bits, group: inputs / groups };
    Ok(Packed {
        method: Method::CompressedTensors,
        grouping,
        levels,
        scales,
        zeros,
        zero_offset: 0,
        g_idx: module.g_idx("weight_g_idx")?,
    })
}

pub(super) async fn read_groups(
    layer: &Packed,
    source: &dyn Source,
    outputs: Range<usize>,
    groups: Range<usize>,
) -> Result<Groups> {
    let bits = layer.grouping.bits;
    let n_groups = groups.len();
    let scales = layer.read_scales(source, outputs.clone(), groups.clone()).await?;
    let words = layer.read_zeros(source, words_of(bits, outputs.clone()), groups).await?;
    let zero = |group, output| bits.level_in(words[output / bits.per_word() * n_groups + group], output) as u8;
    let zeros = (0..n_groups).flat_map(|group| (0..outputs.len()).map(move |output| zero(group, output)));
    Ok((transposed(&scales, n_groups), zeros.collect()))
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
