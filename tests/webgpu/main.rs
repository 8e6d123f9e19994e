//! The WebGPU backend on Mesa's lavapipe, a conformant Vulkan driver that needs no GPU.
//!
//! `cargo xtask test` installs it and runs these. Any validation error fails the step that caused it.

mod counts;
mod failures;
mod headless;
mod lavapipe;
mod models;
mod op_suite;
mod overlap;
mod single_ops;
mod synthetic;

mod any_gpu {
    halfbyte_test_kit::any_gpu_tests!(halfbyte::Backend::Wgpu);
}
