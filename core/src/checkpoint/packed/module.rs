//! Looks up a linear module's tensors by their suffixes.

use crate::Result;
use crate::checkpoint::{Tensor, Tensors};

/// A linear module that config.json implies, and where to look for its tensors.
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

    /// The tensor of each input's group, if the module has one.
    pub fn g_idx(&self, suffix: &str) -> Result<Option<Tensor>> {
        let Ok(tensor) = self.get(suffix) else { return Ok(None) };
        tensor.expect_words(&[self.inputs])?;
        Ok(Some(tensor))
    }

    /// The number of groups, which is one dimension of the scales.
    pub fn groups(&self, scales: &Tensor, dimension: usize) -> Result<usize> {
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
