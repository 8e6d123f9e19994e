//! GPTQ's layout: `qweight` `[in / per word, out]`, `qzeros` `[groups, out / per word]`, `scales` `[groups, out]`, and
//! each input's group in `g_idx`. The first number of a word is in its lowest bits. Words are i32, unless GPTQModel's
//! `pack_dtype` made them i16 or i8.

use std::ops::Range;

use safetensors::Dtype;

use super::layer::{Packed, ZeroFormat, words_of};
use super::layout::Layout;
use super::module::Module;
use crate::Result;
use crate::checkpoint::{Source, Tensor};

pub(super) fn fits(module: &Module, levels: &Tensor, scales: &Tensor) -> bool {
    [levels, scales].iter().all(|tensor| tensor.shape.len() == 2 && tensor.shape[1] == module.outputs)
}

pub(super) fn find(module: &Module, levels: Tensor, scales: Tensor) -> Result<Packed> {
    let Module { outputs, inputs, .. } = *module;
    let word = if matches!(levels.dtype, Dtype::I8 | Dtype::I16) { levels.dtype } else { Dtype::I32 };
    let bits = module.bits(&levels, 0, word)?;
    let per_word = word.bitsize() / bits.count();
    levels.expect(word, &[inputs.div_ceil(per_word), outputs])?;
    let groups = module.groups(&scales, 0)?;
    scales.expect_shape(&[groups, outputs])?;
    let layer = module.layer(Layout::Gptq, bits, groups, levels, scales)?;
    if let Some(zeros) = &layer.zeros {
        zeros.expect(word, &[groups, outputs.div_ceil(per_word)])?;
    }
    Ok(layer)
}

pub(super) async fn read_zeros(
    layer: &Packed,
    tensor: &Tensor,
    source: &dyn Source,
    outputs: Range<usize>,
    groups: Range<usize>,
) -> Result<Vec<u8>> {
    let bits = layer.grouping.bits;
    let per_word = tensor.dtype.bitsize() / bits.count();
    let columns = outputs.start / per_word..outputs.end.div_ceil(per_word);
    let words = tensor.read_words(source, groups, columns.clone()).await?;
    let one_in_each_level = u32::MAX / bits.max_level();
    let zero = |row: &[u32], output: usize| {
        let word = row[output / per_word];
        let index = output % per_word;
        let level = match layer.zero_format {
            ZeroFormat::LessOne => (bits.level_in(word, index) + 1) & bits.max_level(),
            ZeroFormat::LessOneWithBorrow => bits.level_in(word.wrapping_add(one_in_each_level), index),
            ZeroFormat::Exact | ZeroFormat::Middle => bits.level_in(word, index),
        };
        level as u8
    };
    Ok(words.chunks(columns.len()).flat_map(|row| (0..outputs.len()).map(move |output| zero(row, output))).collect())
}

pub(super) async fn read_levels(
    layer: &Packed,
    source: &dyn Source,
    outputs: Range<usize>,
    inputs: Range<usize>,
) -> Result<Vec<u32>> {
    let word_bits = layer.levels.dtype.bitsize();
    let parts = 32 / word_bits;
    let words = words_of(layer.grouping.bits, inputs);
    let rows = words.start * parts..layer.levels.shape[0].min(words.end * parts);
    let stored = layer.levels.read_words(source, rows, outputs.clone()).await?;
    if parts == 1 {
        return Ok(stored);
    }
    let mut joined = vec![0; words.len() * outputs.len()];
    for (index, row) in stored.chunks(outputs.len()).enumerate() {
        for (word, part) in joined[index / parts * outputs.len()..].iter_mut().zip(row) {
            *word |= part << (index % parts * word_bits);
        }
    }
    Ok(joined)
}
