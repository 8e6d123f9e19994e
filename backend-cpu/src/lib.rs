//! The CPU backend: one set of generic kernels, built for each instruction set and chosen at run time.

mod backend;
mod experts;
mod head;
#[expect(unsafe_code, reason = "SIMD intrinsics")]
mod isa;
#[expect(unsafe_code, reason = "inner loops index raw pointers after one bounds check")]
mod kernels;
#[expect(unsafe_code, reason = "hands out disjoint parts of one mapping")]
mod memory;
#[expect(unsafe_code, reason = "lends a borrowed kernel to long-lived threads")]
mod pool;
mod program;
mod run;
mod weight;

use std::num::NonZeroUsize;

use halfbyte_core::backend::Backend;
use halfbyte_core::{Error, Result};

use backend::Cpu;
#[cfg(target_arch = "wasm32")]
pub use pool::join_pool;

/// A family of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernels {
    /// 512-bit vectors with a byte dot product: Ice Lake, Zen 4 and later.
    Avx512Vnni,
    /// 512-bit vectors without one: Skylake servers.
    Avx512,
    /// 256-bit vectors with FMA and F16C: Haswell, Zen and later.
    Avx2,
    /// Arm's 128-bit vectors with a byte dot product: Apple silicon, Graviton 2, Cortex-A76 and later.
    Neon,
    /// Plain Rust, for any processor.
    Portable,
}

impl Kernels {
    /// Every family, fastest first.
    pub const ALL: [Self; 5] = [Self::Avx512Vnni, Self::Avx512, Self::Avx2, Self::Neon, Self::Portable];

    /// The family's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Avx512Vnni => "avx512-vnni",
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }

    /// The families that this processor can run, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|kernels| match kernels {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => isa::Avx512::<true>::detect().is_some(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => isa::Avx512::<false>::detect().is_some(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => isa::Avx2::detect().is_some(),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => isa::Neon::detect().is_some(),
            _ => *kernels == Self::Portable,
        })
    }
}

/// Starts a backend on `threads` threads, the caller's included, with the given kernels or else the fastest.
pub fn open(kernels: Option<Kernels>, threads: NonZeroUsize) -> Result<Box<dyn Backend>> {
    let fastest = Kernels::available().next().unwrap_or(Kernels::Portable);
    let reason = match (kernels, fastest) {
        (Some(_), _) => "as asked",
        (None, Kernels::Avx512Vnni | Kernels::Neon) => "the fastest there are",
        (None, Kernels::Avx512) => "this processor has no VNNI",
        (None, Kernels::Avx2) => "this processor has no AVX-512",
        (None, Kernels::Portable) if cfg!(target_arch = "aarch64") => "slow: this processor has no byte dot product",
        (None, Kernels::Portable) => "slow: this processor has no AVX2",
    };
    let kernels = kernels.unwrap_or(fastest);
    let backend = match kernels {
        #[cfg(target_arch = "x86_64")]
        Kernels::Avx512Vnni => isa::Avx512::<true>::detect().map(|isa| Cpu::start(isa, threads, reason)),
        #[cfg(target_arch = "x86_64")]
        Kernels::Avx512 => isa::Avx512::<false>::detect().map(|isa| Cpu::start(isa, threads, reason)),
        #[cfg(target_arch = "x86_64")]
        Kernels::Avx2 => isa::Avx2::detect().map(|isa| Cpu::start(isa, threads, reason)),
        #[cfg(target_arch = "aarch64")]
        Kernels::Neon => isa::Neon::detect().map(|isa| Cpu::start(isa, threads, reason)),
        _ => (kernels == Kernels::Portable).then(|| Cpu::start(isa::Portable::<8>, threads, reason)),
    };
    backend.ok_or_else(|| {
        Error::Backend(format!("this processor cannot run the {} kernels; use {}", kernels.name(), fastest.name()))
    })?
}

/// Starts a backend with WebAssembly's SIMD. Its threads are the caller's and those that call [`join_pool`].
#[cfg(target_arch = "wasm32")]
pub fn open_wasm(relaxed_simd: bool, threads: NonZeroUsize, reason: &str) -> Result<Box<dyn Backend>> {
    match relaxed_simd {
        true => Cpu::start(isa::Simd128::<true>, threads, reason),
        false => Cpu::start(isa::Simd128::<false>, threads, reason),
    }
}

#[cfg(test)]
mod tests {
    use halfbyte_core::conformance::{self, Suite};

    use super::*;

    fn assert_conforms(mut backend: Box<dyn Backend>) {
        let seeds = [
            (Suite::Awkward, 0..3),
            (Suite::Int8Cache, 0..2),
            (Suite::WideHeads, 0..1),
            (Suite::Experts, 0..2),
            (Suite::DeltaNet, 0..2),
            (Suite::Adapters, 0..2),
        ];
        let mut failures = Vec::new();
        for (suite, seed) in seeds.into_iter().flat_map(|(suite, seeds)| seeds.map(move |seed| (suite, seed))) {
            let verdicts = pollster::block_on(conformance::check(&mut *backend, suite, seed)).unwrap();
            let failed = verdicts.iter().filter(|verdict| !verdict.passed());
            failures.extend(failed.map(|verdict| format!("seed {seed}: {verdict}")));
        }
        assert!(failures.is_empty(), "{failures:#?}");
    }

    #[test]
    fn every_kernel_agrees_with_the_reference() {
        for kernels in Kernels::available() {
            assert_conforms(open(Some(kernels), NonZeroUsize::new(3).unwrap()).unwrap());
        }
    }

    /// Covers AVX-512's layouts and tile shapes on processors that lack it.
    #[test]
    fn the_kernels_agree_with_the_reference_at_sixteen_lanes() {
        assert_conforms(Cpu::start(isa::Portable::<16>, NonZeroUsize::new(2).unwrap(), "").unwrap());
    }
}
