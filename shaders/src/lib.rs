//! The GPU kernels.

mod ptx;
pub mod wgsl;

pub use ptx::ptx;
