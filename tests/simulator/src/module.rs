//! Loads a PTX text.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::program::Kernel;
use crate::{decode, syntax};

/// The kernels of one PTX text.
pub struct Module {
    /// The PTX ISA version, major and minor.
    pub version: (u32, u32),
    /// The compute capability in `.target`, such as 80.
    pub target: u32,
    /// The entry points, in the order of the text.
    pub kernels: Vec<Arc<Kernel>>,
}

impl Module {
    /// Parses and decodes all of `ptx`, so that an unknown instruction fails here even if it would never run.
    pub fn parse(ptx: &str) -> Result<Self, Error> {
        let source = syntax::parse(ptx)?;
        let kernels = source.entries.iter().map(|entry| decode::kernel(&source, entry).map(Arc::new));
        Ok(Self { version: source.version, target: source.target, kernels: kernels.collect::<Result<_>>()? })
    }

    /// The entry point called `name`.
    pub fn kernel(&self, name: &str) -> Option<&Arc<Kernel>> {
        self.kernels.iter().find(|kernel| kernel.name == name)
    }
}
