//! Quantized layers as files hold them. Each format is a way to find three arrays: levels, scales and zero points.

pub mod awq;
pub(super) mod compressed;
mod gptq;

use std::ops::Range;

use half::f16;
use half::vec::HalfFloatVecExt;

use super::{Source, Tensor, Tensors};
use crate::weights::{Bits, Grouping, Quantized};
use crate::{Error, Result};

/// A format of quantized layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// AutoAWQ's GEMM layout.
    Awq,
    /// AutoGPTQ's layout.
    Gptq,
    /// The `pack-quantized` layout of compressed-tensors.
    CompressedTensors,
}

impl Method {
    /// As `quant_method` and `--model-format` spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Awq => "awq",
            Self::Gptq => "gptq",
            Self::CompressedTensors => "compressed-tensors",
        }
    }
}

impl std::fmt::Display for Method {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(match self {
            Self::Awq => "AWQ",
            Self::Gptq => "GPTQ",
            Self::CompressedTensors => "compressed-tensors",
        })
    }
}

/// Every format can be read from any multiple of this many outputs.
pub(super) const OUTPUT_UNIT: usize = 8;

/// The tensors of one quantized layer, with their types and shapes checked.
#[derive(Clone, Debug)]
pub(super) struct Packed {
    pub method: Method,
    pub grouping: Grouping,
    levels: Tensor,
    scales: Tensor,
    /// Without them, every zero point is the middle level.
    zeros: Option<Tensor>,
    /// What each stored zero point lacks.
    pub zero_offset: u32,
    /// Each input's group, if that is stored.
    pub groups_of: Option<Tensor>,
}

/// The scales and the zero points of a rectangle, as `[group][output]`.
type Groups = (Vec<f16>, Vec<u8>);

impl Packed {
    /// `None` if the module has no tensor of any quantized format.
    pub fn find(tensors: &Tensors, module: &str, outputs: usize, inputs: usize) -> Result<Option<Self>> {
        let module = Module { tensors, name: module, outputs, inputs };
        if module.has("qweight") || module.has("qzeros") {
            if gptq::has_its_shape(&module) { gptq::find(&module) } else { awq::find(&module) }.map(Some)
        } else if module.has("weight_packed") {
            compressed::find(&module).map(Some)
        } else {
            Ok(None)
        }
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        self.levels.error(problem)
    }

    /// In the order that they are read.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.scales].into_iter().chain(&self.zeros).chain([&self.levels])
    }

    /// Whether one output's levels lie together in the file, rather than one input's.
    pub fn is_by_output(&self) -> bool {
        self.method == Method::CompressedTensors
    }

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
            (scales, zeros) = (take_rows(&scales, outputs.len(), &rows), take_rows(&zeros, outputs.len(), &rows));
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
        groups: usize,
    ) -> Result<Quantized> {
        let (scales, zeros) = self.read_groups(source, outputs.clone(), 0..groups).await?;
        let words = self.read_levels(source, outputs.clone(), inputs).await?;
        Ok(Quantized { grouping: self.grouping, outputs: outputs.len(), words, scales, zeros })
    }

    async fn read_levels(&self, source: &dyn Source, outputs: Range<usize>, inputs: Range<usize>) -> Result<Vec<u32>> {
        match self.method {
            Method::Awq => awq::read_levels(self, source, outputs, inputs).await,
            Method::Gptq => self.levels.read_words(source, words_of(self.grouping.bits, inputs), outputs).await,
            Method::CompressedTensors => compressed::read_levels(self, source, outputs, inputs).await,
        }
    }

    async fn read_groups(&self, source: &dyn Source, outputs: Range<usize>, groups: Range<usize>) -> Result<Groups> {
        match self.method {
            Method::Awq => awq::read_groups(self, source, outputs, groups).await,
            Method::Gptq => gptq::read_groups(self, source, outputs, groups).await,
            Method::CompressedTensors => compressed::read_groups(self, source, outputs, groups).await,
        }
    }

    async fn read_scales(&self, source: &dyn Source, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<f16>> {
        let scales = Vec::<f16>::from_f32_slice(&self.scales.read_floats(source, rows, columns).await?.to_f32());
        if scales.iter().all(|scale| scale.is_finite()) { Ok(scales) } else { Err(self.scales.not_finite()) }
    }

    /// The words of zero points in a rectangle of their tensor.
    async fn read_zeros(&self, source: &dyn Source, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<u32>> {
        let middles = if self.grouping.bits == Bits::Four { 0x8888_8888 } else { 0x8080_8080 };
        match &self.zeros {
            Some(zeros) => zeros.read_words(source, rows, columns).await,
            None => Ok(vec![middles; rows.len() * columns.len()]),
        }
    }
}

/// A linear module that config.json implies, and where to look for its tensors.
struct Module<'a> {
    tensors: &'a Tensors,
    name: &'a str,
    outputs: usize,
    inputs: usize,
}

impl Module<'_> {
    fn has(&self, suffix: &str) -> bool {
        self.tensors.has(&format!("{}.{suffix}", self.name))
    }

    fn get(&self, suffix: &str) -> Result<Tensor> {
        self.tensors.get(&format!("{}.{suffix}", self.name)).cloned()
    }

    fn groups_of(&self, suffix: &str) -> Result<Option<Tensor>> {
        self.get(suffix).ok().map(|tensor| tensor.expect_words(&[self.inputs]).map(|()| tensor)).transpose()
    }

    /// The number of groups, which is one dimension of the scales.
    fn groups(&self, scales: &Tensor, dimension: usize) -> Result<usize> {
        scales.float()?;
        match scales.shape.get(dimension) {
            Some(&groups) if self.inputs.is_multiple_of(groups) => Ok(groups),
            _ => {
                Err(scales
                    .error(format!("has shape {:?}, which cannot group {} inputs evenly", scales.shape, self.inputs)))
            }
        }
    }
}

pub(super) fn take_rows<T: Copy>(matrix: &[T], width: usize, rows: &[usize]) -> Vec<T> {
    Vec::from_iter(rows.iter().map(|row| &matrix[row * width..][..width])).concat()
}

/// The words that hold a range of levels.
fn words_of(bits: Bits, levels: Range<usize>) -> Range<usize> {
    levels.start / bits.per_word()..levels.end.div_ceil(bits.per_word())
}
