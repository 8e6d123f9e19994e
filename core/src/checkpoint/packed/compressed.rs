//! The integer layouts of compressed-tensors. Both have `weight_scale` `[out, groups]`, or one scale for the layer.
//!
//! `pack-quantized` has `weight_packed` i32 `[out, in / per word]`, where signed numbers are stored plus half their
//! range, the first in a word's lowest bits. `int-quantized` has `weight` i8 `[out, in]`. Unless a layer is symmetric it
//! has `weight_zero_point`: i8 in the shape of the scales, or packed as i32 `[out / per word, groups]`.

use std::ops::Range;

use safetensors::Dtype;

use super::layer::{Packed, words_of};
use super::layout::Layout;
use super::module::Module;
use crate::Result;
use crate::checkpoint::matrix::transposed;
use crate::checkpoint::{Source, Tensor};
use crate::weights::Bits;

pub(super) async fn find(module: &Module<'_>, layout: Layout, source: &dyn Source) -> Result<Packed> {
    let Module { outputs, inputs, .. } = *module;
    let is_packed = layout == Layout::PackQuantized;
    let levels = module.get(if is_packed { "weight_packed" } else { "weight" })?;
    let word = if is_packed { Dtype::I32 } else { Dtype::I8 };
    let bits = module.bits(&levels, 1, word)?;
    levels.expect(word, &[outputs, inputs.div_ceil(word.bitsize() / bits.count())])?;

    let scales = module.get("weight_scale")?.with_two_dimensions();
    let groups = module.groups(&scales, 1)?;
    let rows = if scales.shape == [1, 1] { 1 } else { outputs };
    scales.expect_shape(&[rows, groups])?;
    let mut layer = module.layer(layout, bits, groups, levels, scales)?;
    layer.zeros = layer.zeros.map(Tensor::with_two_dimensions);
    match &layer.zeros {
        Some(zeros) if zeros.dtype == Dtype::I8 => zeros.expect_shape(&[rows, groups])?,
        Some(zeros) => zeros.expect_words(&[rows.div_ceil(bits.per_word()), groups])?,
        None => {}
    }
    if rows < outputs {
        let (scales, zeros) = layer.read_groups(source, 0..1, 0..1).await?;
        layer.only_group = Some((scales[0], zeros[0]));
    }
    Ok(layer)
}

pub(super) async fn read_zeros(
    bits: Bits,
    tensor: &Tensor,
    source: &dyn Source,
    outputs: Range<usize>,
    groups: Range<usize>,
) -> Result<Vec<u8>> {
    let n_groups = groups.len();
    if tensor.dtype == Dtype::I8 {
        let signed = transposed(&tensor.read(source, outputs, groups).await?, n_groups);
        let zeros = Vec::from_iter(signed.into_iter().map(|zero| zero.wrapping_add(bits.middle_level())));
        if zeros.iter().any(|&zero| u32::from(zero) > bits.max_level()) {
            return Err(tensor.error(format!("holds zero points that {} bits cannot", bits.count())));
        }
        return Ok(zeros);
    }
    let words = tensor.read_words(source, words_of(bits, outputs.clone()), groups).await?;
    let zero = |group, output| bits.level_in(words[output / bits.per_word() * n_groups + group], output) as u8;
    Ok((0..n_groups).flat_map(|group| (0..outputs.len()).map(move |output| zero(group, output))).collect())
}

pub(super) async fn read_unpacked_levels(
    layer: &Packed,
    source: &dyn Source,
    outputs: Range<usize>,
    inputs: Range<usize>,
) -> Result<Vec<u32>> {
    let signed = layer.levels.read(source, outputs, inputs.clone()).await?;
    let word = |four: &[u8]| four.iter().rev().fold(0, |word, &level| word << 8 | u32::from(level ^ 0x80));
    let words = Vec::from_iter(signed.chunks(inputs.len()).flat_map(|row| row.chunks(4).map(word)));
    Ok(transposed(&words, inputs.len().div_ceil(4)))
}
