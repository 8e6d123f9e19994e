//! Opens the backend on lavapipe, whose adapter is named llvmpipe.

use halfbyte_wgpu::{Options, WebGpu};

pub fn open(options: Options) -> WebGpu {
    pollster::block_on(async { halfbyte_wgpu::choose(Some("llvmpipe")).await?.open(options).await }).unwrap()
}
