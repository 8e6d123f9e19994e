//! AWQ's GEMM layout: `qweight` i32 `[in, out / 8]`, `qzeros` i32 `[in / group, out / 8]`, `scales` `[in / group, out]`.

use std::ops::Range;

use half::f16;
use half::vec::HalfFloatVecExt;
use safetensors::Dtype;

use super::tensors::Tensor;
use super::{Source, Tensors};
use crate::Result;
use crate::weights::{Bits, Grouping, Quantized};

/// Which of its eight outputs each nibble of a word belongs to, from the low end.
const OUTPUT_OF_NIBBLE: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

/// The three tensors of one quantized layer.
#[derive(Clone, Debug)]
pub struct AwqLayer {
    pub grouping: Grouping,
    outputs: usize,
    levels: Tensor,
    zeros: Tensor,
    scales: Tensor,
}

impl AwqLayer {
    /// Checks the tensors' types and shapes, and reads the group size off them.
    pub fn find(tensors: &Tensors, module: &str, outputs: usize, inputs: usize) -> Result<Self> {
        let get = |suffix| tensors.get(&format!("{module}.{suffix}")).cloned();
        let (levels, zeros, scales) = (get("qweight")?, get("qzeros")?, get("scales")?);
        if levels.shape == [inputs / 8, outputs] {
            return Err(levels.error("is packed as GPTQ, which is not supported; use the model's AWQ or dense folder"));
        }
        if let Some(tensor) = [&levels, &zeros].into_iter().find(|tensor| tensor.dtype != Dtype::I32) {
            return Err(tensor.error(format!("has type {}, but AWQ's GEMM layout needs I32", tensor.dtype)));
        }
        if !outputs.is_multiple_of(8) {
            return Err(levels.error(format!("cannot hold {outputs} outputs: AWQ packs them in eights")));
        }
        let groups = scales.shape.first().copied().unwrap_or(0);
        if !inputs.is_multiple_of(groups) {
            return Err(
                scales.error(format!("has shape {:?}, which cannot group {inputs} inputs evenly", scales.shape))
            );
        }
        levels.expect_shape(&[inputs, outputs / 8])?;
        scales.expect_shape(&[groups, outputs])?;
        zeros.expect_shape(&[groups, outputs / 8])?;
        scales.float()?;
        Ok(Self { grouping: Grouping { bits: Bits::Four, group: inputs / groups }, outputs, levels, zeros, scales })
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> crate::Error {
        self.levels.error(problem)
    }

    /// In the order that they are read.
    pub fn tensors(&self) -> [&Tensor; 3] {
        [&self.scales, &self.zeros, &self.levels]
    }

    /// Decodes a whole number of groups, for all outputs.
    pub async fn read(&self, source: &dyn Source, inputs: Range<usize>) -> Result<Quantized> {
        let groups = inputs.start / self.grouping.group..inputs.end / self.grouping.group;
        let scales = Vec::<f16>::from_f32_slice(&self.scales.read_floats(source, groups.clone()).await?.to_f32());
        if !scales.iter().all(|scale| scale.is_finite()) {
            return Err(self.scales.not_finite());
        }
        let zeros = unpack_zeros(&self.zeros.read_rows(source, groups).await?);
        let words = repack_levels(self.levels.read_rows(source, inputs).await?, self.outputs);
        Ok(Quantized { grouping: self.grouping, outputs: self.outputs, words, scales, zeros })
    }
}

fn unpack_zeros(bytes: &[u8]) -> Vec<u8> {
    let mut zeros = vec![0; bytes.len() * 2];
    for (&word, zeros) in bytes.as_chunks().0.iter().zip(zeros.as_chunks_mut::<8>().0) {
        for (nibble, output) in OUTPUT_OF_NIBBLE.into_iter().enumerate() {
            zeros[output] = (u32::from_le_bytes(word) >> (4 * nibble)) as u8 & 15;
        }
    }
    zeros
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
            let (a, b) = (u32::from_le_bytes(*upper), u32::from_le_bytes(*lower));
            let difference = ((a >> (4 * DISTANCE)) ^ b) & mask;
            (*upper, *lower) = ((a ^ (difference << (4 * DISTANCE))).to_le_bytes(), (b ^ difference).to_le_bytes());
        }
    }
}
