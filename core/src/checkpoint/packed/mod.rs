//! Quantized layers as files hold them. Each layout is a way to find three arrays: levels, scales and zero points.

pub mod awq;
mod awq_gemv;
mod compressed;
mod find;
mod gptq;
mod layer;
mod layout;
mod module;

use std::ops::Range;

use half::f16;
use half::vec::HalfFloatVecExt;

pub(super) use self::find::find_packed;
use self::layer::words_of;
pub(super) use self::layer::{Packed, ZeroFormat};
pub(super) use self::layout::Layout;
pub use self::layout::Method;
pub(super) use self::module::Module;
pub(crate) use self::module::SUFFIXES;
use super::Source;
use super::matrix::{take_rows, transposed};
use crate::Result;
use crate::weights::{Grouping, Quantized};

/// Every layout can be read from any multiple of this many outputs.
pub(super) const OUTPUT_ALIGNMENT: usize = 8;

impl Packed {
    /// Decodes a rectangle that starts on a word, in groups of `group`. A stored group that this cuts repeats its scale
    /// and its zero point.
    pub async fn read(
        &self,
        source: &dyn Source,
        outputs: Range<usize>,
        inputs: Range<usize>,
        group: usize,
    ) -> Result<Quantized> {
        let stored = inputs.start / self.grouping.group..inputs.end.div_ceil(self.grouping.group);
        let (mut scales, mut zeros) = self.read_groups(source, outputs.clone(), stored.clone()).await?;
        if group != self.grouping.group {
            let rows =
                Vec::from_iter(inputs.clone().step_by(group).map(|input| input / self.grouping.group - stored.start));
            scales = take_rows(&scales, outputs.len(), &rows);
            zeros = take_rows(&zeros, outputs.len(), &rows);
        }
        let words = self.read_levels(source, outputs.clone(), inputs).await?;
        Ok(Quantized { grouping: Grouping { group, ..self.grouping }, outputs: outputs.len(), words, scales, zeros })
    }

    /// The stored levels of a range of inputs, with the scales of every group: all that reordering those can need.
    pub async fn read_unordered(
        &self,
        source: &dyn Source,
        outputs: Range<usize>,
        inputs: Range<usize>,
    ) -> Result<Quantized> {
        let (scales, zeros) = self.read_groups(source, outputs.clone(), 0..self.groups).await?;
        let words = self.read_levels(source, outputs.clone(), inputs).await?;
        Ok(Quantized { grouping: self.grouping, outputs: outputs.len(), words, scales, zeros })
    }

    /// A rectangle's levels, as [`Quantized::words`].
    pub async fn read_levels(
        &self,
        source: &dyn Source,
        outputs: Range<usize>,
        inputs: Range<usize>,
    ) -> Result<Vec<u32>> {
        match self.layout {
            Layout::AwqGemm => awq::read_levels(self, source, outputs, inputs).await,
            Layout::Gptq => gptq::read_levels(self, source, outputs, inputs).await,
            Layout::IntQuantized => compressed::read_unpacked_levels(self, source, outputs, inputs).await,
            Layout::AwqGemv | Layout::PackQuantized => {
                let columns = words_of(self.grouping.bits, inputs);
                Ok(transposed(&self.levels.read_words(source, outputs, columns.clone()).await?, columns.len()))
            }
        }
    }

    /// A rectangle's scales and zero points, as `[group][output]`.
    async fn read_groups(
        &self,
        source: &dyn Source,
        outputs: Range<usize>,
        groups: Range<usize>,
    ) -> Result<(Vec<f16>, Vec<u8>)> {
        if let Some((scale, zero)) = self.only_group {
            return Ok((vec![scale; outputs.len()], vec![zero; outputs.len()]));
        }
        let scales = if self.is_output_major() {
            transposed(&self.scales.read_floats(source, outputs.clone(), groups.clone()).await?.to_f32(), groups.len())
        } else {
            self.scales.read_floats(source, groups.clone(), outputs.clone()).await?.to_f32()
        };
        let scales = Vec::<f16>::from_f32_slice(&scales);
        if !scales.iter().all(|scale| scale.is_finite()) {
            return Err(self.scales.error("holds a scale of over 65504, which f16 cannot; quantize the model again"));
        }
        Ok((scales, self.read_zeros(source, outputs, groups).await?))
    }

    /// A rectangle's zero points, as `[group][output]`.
    pub async fn read_zeros(
        &self,
        source: &dyn Source,
        outputs: Range<usize>,
        groups: Range<usize>,
    ) -> Result<Vec<u8>> {
        let bits = self.grouping.bits;
        let middles = vec![bits.middle_level(); groups.len() * outputs.len()];
        let Some(tensor) = &self.zeros else { return Ok(middles) };
        let zeros = match self.layout {
            Layout::AwqGemm => awq::read_zeros(tensor, source, outputs, groups).await?,
            Layout::AwqGemv => awq_gemv::read_zeros(tensor, source, outputs, groups).await?,
            Layout::Gptq => gptq::read_zeros(self, tensor, source, outputs, groups).await?,
            Layout::PackQuantized | Layout::IntQuantized => {
                compressed::read_zeros(bits, tensor, source, outputs, groups).await?
            }
        };
        if self.zero_format != ZeroFormat::Middle {
            return Ok(zeros);
        }
        if zeros == middles || zeros.iter().all(|&zero| zero == bits.middle_level() - 1) {
            return Ok(middles);
        }
        Err(tensor.error(format!(
            "holds other zero points than {}, but the settings say that it is symmetric; quantize the model again",
            bits.middle_level()
        )))
    }
}
