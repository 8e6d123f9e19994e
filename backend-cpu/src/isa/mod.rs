//! The [`Isa`] trait, and an implementation of it for each instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod ops;
mod portable;
#[cfg(target_arch = "wasm32")]
mod simd128;
#[cfg(test)]
mod watched;

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use ops::{Isa, MAX_LANES};
pub use portable::Portable;
#[cfg(target_arch = "wasm32")]
pub use simd128::Simd128;
#[cfg(test)]
pub use watched::Watched;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};
