//! The WebGPU backend: on Vulkan, Metal and DX12 natively, and on the browser's own WebGPU in wasm.

mod adapter;
mod backend;
mod commands;
mod gpu;
mod kernels;
mod program;
mod timer;
mod weight;
mod workspace;

pub use adapter::{Adapter, Options, adapters, adapters_within, choose};
pub use backend::WebGpu;
pub use gpu::{Counts, Gpu};
pub use halfbyte_shaders::wgsl::Variant;
