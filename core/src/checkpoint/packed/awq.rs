//! AWQ's GEMM layout: `qweight` i32 `[in, out / 8]`, `qzeros` i32 `[in / group, out / 8]`, `scales`
//! `[in / group, out]`.

use std::ops::Range;

use super::layer::{Packed, words_of};
use super::layout::Layout;
use super::module::Module;
use crate::Result;
use crate::checkpoint::{Source, Tensor};
use crate::weights::Bits;

/// Which of its eight outputs each nibble of a word belongs to, from the low end.
pub const OUTPUT_OF_NIBBLE: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

pub(super) fn fits(module: &Module, levels: &Tensor, scales: &Tensor) -> bool {
    levels.shape == [module.inputs, module.outputs / 8] && scales.shape.get(1) == Some(&module.outputs)
}

pub(super) fn find(module: &Module, levels: Tensor, scales: Tensor) -> Result<Packed> {
    let Module { outputs, inputs, .. } = *module;
    if !outputs.is_multiple_of(8) {
        return Err(levels.error(format!("cannot hold {outputs} outputs in words of eight")));
    }
    levels.expect_words(&[inputs, outputs / 8])?;
    let groups = module.groups(&scales, 0)?;
    scales.expect_shape(&[groups, outputs])?;
    let layer = module.layer(Layout::AwqGemm, Bits::Four, groups, levels, scales)?;
    if let Some(zeros) = &layer.zeros {
        zeros.expect_words(&[groups, outputs / 8])?;
    }
    Ok(layer)
}

pub(super) async fn read_zeros(
    tensor: &Tensor,
    source: &dyn Source,
    outputs: Range<usize>,
    groups: Range<usize>,
) -> Result<Vec<u8>> {
    let words = tensor.read_words(source, groups, words_of(Bits::Four, outputs)).await?;
    let mut zeros = vec![0; 8 * words.len()];
    for (word, zeros) in words.into_iter().zip(zeros.as_chunks_mut::<8>().0) {
        for (nibble, output) in OUTPUT_OF_NIBBLE.into_iter().enumerate() {
            zeros[output] = (word >> (4 * nibble)) as u8 & 15;
        }
    }
    Ok(zeros)
}

pub(super) async fn read_levels(
    layer: &Packed,
    source: &dyn Source,
    outputs: Range<usize>,
    inputs: Range<usize>,
) -> Result<Vec<u32>> {
    let bytes = layer.levels.read(source, inputs, words_of(Bits::Four, outputs.clone())).await?;
    Ok(repack_levels(bytes, outputs.len()))
}

/// Turns words of eight outputs into words of eight inputs. Loading spends most of its time here.
fn repack_levels(mut bytes: Vec<u8>, outputs: usize) -> Vec<u32> {
    let row_bytes = outputs / 2;
    bytes.resize(bytes.len().next_multiple_of(8 * row_bytes), 0);
    let mut words = vec![0; bytes.len() / 4];
    for (eight_rows, words) in bytes.chunks_exact_mut(8 * row_bytes).zip(words.chunks_exact_mut(outputs)) {
        // Three rounds of swaps transpose every 8×8 square of nibbles, a whole row at a time so that they vectorize.
        swap_nibbles::<4>(eight_rows, row_bytes, 0x0000_FFFF);
        swap_nibbles::<2>(eight_rows, row_bytes, 0x00FF_00FF);
        swap_nibbles::<1>(eight_rows, row_bytes, 0x0F0F_0F0F);
        for (row, output) in eight_rows.chunks_exact(row_bytes).zip(OUTPUT_OF_NIBBLE) {
            for (&word, words) in row.as_chunks().0.iter().zip(words.as_chunks_mut::<8>().0) {
                words[output] = u32::from_le_bytes(word);
            }
        }
    }
    words
}

fn swap_nibbles<const DISTANCE: usize>(rows: &mut [u8], row_bytes: usize, mask: u32) {
    for pair in rows.chunks_exact_mut(2 * DISTANCE * row_bytes) {
        let (upper, lower) = pair.split_at_mut(DISTANCE * row_bytes);
        for (upper, lower) in upper.as_chunks_mut().0.iter_mut().zip(lower.as_chunks_mut().0) {
            let a = u32::from_le_bytes(*upper);
            let b = u32::from_le_bytes(*lower);
            let difference = ((a >> (4 * DISTANCE)) ^ b) & mask;
            *upper = (a ^ (difference << (4 * DISTANCE))).to_le_bytes();
            *lower = (b ^ difference).to_le_bytes();
        }
    }
}
