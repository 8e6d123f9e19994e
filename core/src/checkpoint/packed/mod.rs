//! Quantized layers as files hold them. Each format is a way to find three arrays: levels, scales and zero points.

pub mod awq;
mod compressed;
mod gptq;
mod layer;
mod method;
mod module;

use std::ops::Range;

pub(super) use self::layer::Packed;
use self::layer::{Groups, words_of};
pub use self::method::Method;
use self::module::Module;
use super::matrix::take_rows;
use super::{Source, Tensors};
use crate::Result;
use crate::weights::{Grouping, Quantized};

/// Every format can be read from any multiple of this many outputs.
pub(super) const OUTPUT_ALIGNMENT: usize = 8;

impl Packed {
    /// Checks a module's tensors, or gives `None` if it has none of any quantized format.
    pub fn find(tensors: &Tensors, module: &str, outputs: usize, inputs: usize) -> Result<Option<Self>> {
        let module = Module { tensors, name: module, outputs, inputs };
        if module.has("qweight") || module.has("qzeros") {
            if gptq::matches(&module) { gptq::find(&module) } else { awq::find(&module) }.map(Some)
        } else if module.has("weight_packed") {
            compressed::find(&module).map(Some)
        } else {
            Ok(None)
        }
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
}
