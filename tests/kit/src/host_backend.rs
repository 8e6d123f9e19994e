//! The backends that need no GPU.

use halfbyte::internal::{Compiled, Workload, compile};
use halfbyte::{Backend, LoadOptions};
use halfbyte_cpu::Kernels;

use crate::checkpoints::{F32_TOLERANCE, INT8_TOLERANCE, open};

/// A way to run a model on this machine's processor.
#[derive(Clone, Copy, Debug)]
pub enum HostBackend {
    /// The scalar reference.
    Reference,
    /// One family of CPU kernels.
    Cpu(Kernels),
}

impl HostBackend {
    /// The reference, then [`Self::cpu`].
    pub fn all() -> impl Iterator<Item = Self> {
        std::iter::once(Self::Reference).chain(Self::cpu())
    }

    /// Each kernel family that this processor can run.
    pub fn cpu() -> impl Iterator<Item = Self> {
        Kernels::available().map(Self::Cpu)
    }

    /// The flags that make the binary use this backend.
    pub fn flags(self) -> [&'static str; 2] {
        match self {
            Self::Reference => ["--backend", "reference"],
            Self::Cpu(kernels) => ["--cpu-kernels", kernels.name()],
        }
    }

    /// The limit on a row's error for a checkpoint. The CPU's quantized matmuls round activations to int8.
    pub fn tolerance(self, name: &str) -> f64 {
        let is_quantized = ["awq", "gptq", "a16"].iter().any(|method| name.contains(method));
        if matches!(self, Self::Cpu(_)) && is_quantized { INT8_TOLERANCE } else { F32_TOLERANCE }
    }

    /// Loads a checkpoint on this backend.
    pub fn compile(self, name: &str, threads: usize, workload: Workload) -> Compiled {
        compile(&open(name), &self.options(threads), workload).unwrap()
    }

    /// The options that make the Rust API use this backend.
    pub fn options(self, threads: usize) -> LoadOptions {
        let mut options = LoadOptions::default();
        options.threads = threads.try_into().ok();
        match self {
            Self::Reference => options.backend = Backend::Reference,
            Self::Cpu(kernels) => {
                options.backend = Backend::Cpu;
                options.cpu_kernels = Some(kernels);
            }
        }
        options
    }
}
