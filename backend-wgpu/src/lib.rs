//! The WebGPU backend: on Vulkan, Metal and DX12 natively, and on the browser's own WebGPU in wasm.

mod adapter;
mod backend;
mod flights;
mod gpu;
mod kernels;
mod lower;
mod program;
mod routes;
mod schedule;
mod states;
mod timer;
mod updates;
mod weight;
mod workspace;

pub use adapter::{Adapter, Options, adapters, adapters_within, choose};
pub use backend::WebGpu;
pub use gpu::{Counts, Gpu};
pub use halfbyte_shaders::wgsl::Variant;
