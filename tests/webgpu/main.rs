//! The WebGPU backend on Mesa's lavapipe, a conformant Vulkan driver that needs no GPU.
//!
//! `cargo xtask test` installs it and runs these. Any validation error fails the step that caused it.

#[path = "../end_to_end/chats.rs"]
mod chats;
mod counts;
mod failures;
#[expect(dead_code, reason = "shared with the end-to-end tests")]
#[path = "../end_to_end/folder.rs"]
mod folder;
mod made_up;
mod models;
#[path = "../on_any_gpu.rs"]
mod on_any_gpu;
mod op_suite;
#[expect(dead_code, reason = "shared with the end-to-end tests")]
#[path = "../end_to_end/program.rs"]
mod program;

use halfbyte_wgpu::{Options, WebGpu};

const BACKEND: halfbyte::Backend = halfbyte::Backend::Wgpu;
const BACKEND_FLAG: &str = "--backend=wgpu";

fn open(options: Options) -> WebGpu {
    pollster::block_on(async { halfbyte_wgpu::choose(Some("llvmpipe")).await?.open(options).await }).unwrap()
}
