//! Looks up a linear module's tensors by their suffixes.

use safetensors::Dtype;

use super::layer::{Packed, ZeroFormat};
use super::layout::Layout;
use crate::Result;
use crate::checkpoint::{Tensor, Tensors};
use crate::weights::{Bits, Grouping};

/// The suffixes of every tensor that a layout of ours may give a module.
pub const SUFFIXES: [&str; 10] = [
    "weight",
    "qweight",
    "qzeros",
    "scales",
    "g_idx",
    "weight_packed",
    "weight_scale",
    "weight_zero_point",
    "weight_g_idx",
    "weight_shape",
];

/// A linear module that config.json implies, and where to look for its tensors.
#[derive(Clone, Copy)]
pub struct Module<'a> {
    pub tensors: &'a Tensors,
    pub name: &'a str,
    pub outputs: usize,
    pub inputs: usize,
}

impl Module<'_> {
    pub fn has(&self, suffix: &str) -> bool {
        self.tensors.has(&format!("{}.{suffix}", self.name))
    }

    pub fn get(&self, suffix: &str) -> Result<Tensor> {
        self.tensors.get(&format!("{}.{suffix}", self.name)).cloned()
    }

    /// The module with its sides swapped, if it is stored so. GPTQModel packs a table as a layer whose inputs are tokens.
    pub fn transposed(self) -> Option<Self> {
        let is_transposed = self.outputs != self.inputs && self.get("scales").ok()?.shape.get(1) == Some(&self.inputs);
        is_transposed.then_some(Self { outputs: self.inputs, inputs: self.outputs, ..self })
    }

    /// The width of a level, from how many words of type `word` the inputs take along one dimension.
    pub(super) fn bits(&self, levels: &Tensor, dimension: usize, word: Dtype) -> Result<Bits> {
        let words = levels.shape.get(dimension).copied();
        let fits = |bits: &usize| words == Some((self.inputs * bits).div_ceil(word.bitsize()));
        match [4, 8, 2, 3, 5, 6, 7].into_iter().find(fits) {
            Some(8) => Ok(Bits::Eight),
            // The check of the whole shape refuses one that fits no width.
            Some(4) | None => Ok(Bits::Four),
            Some(bits) => Err(levels.error(format!(
                "has shape {:?}, which gives each of {} inputs {bits} bits; halfbyte runs 4 and 8",
                levels.shape, self.inputs
            ))),
        }
    }

    /// The number of groups, which is one dimension of the scales.
    pub(super) fn groups(&self, scales: &Tensor, dimension: usize) -> Result<usize> {
        scales.float()?;
        let groups = scales.shape.get(dimension).copied().filter(|groups| (1..=self.inputs).contains(groups));
        groups.ok_or_else(|| {
            scales.error(format!("has shape {:?}, which cannot group {} inputs", scales.shape, self.inputs))
        })
    }

    /// The layer, with the optional tensors that it has. The caller checks the zero points.
    pub(super) fn layer(
        &self,
        layout: Layout,
        bits: Bits,
        groups: usize,
        levels: Tensor,
        scales: Tensor,
    ) -> Result<Packed> {
        let [zeros, g_idx] = layout.optional_tensors().map(|suffix| self.get(suffix).ok());
        if let Some(g_idx) = &g_idx {
            g_idx.expect_words(&[self.inputs])?;
        }
        Ok(Packed {
            layout,
            grouping: Grouping { bits, group: self.inputs.div_ceil(groups) },
            groups,
            outputs: self.outputs,
            inputs: self.inputs,
            levels,
            scales,
            zeros,
            zero_format: ZeroFormat::Exact,
            g_idx,
            only_group: None,
        })
    }
}
