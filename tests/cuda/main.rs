//! The CUDA backend, executed: the shipped PTX, launched by the shipped host code, on the simulator.
//!
//! `cargo xtask test` runs these with the stand-in driver on `LD_LIBRARY_PATH`.

#[path = "../end_to_end/chats.rs"]
mod chats;
mod counts;
mod failures;
#[expect(dead_code, reason = "shared with the end-to-end tests")]
#[path = "../end_to_end/folder.rs"]
mod folder;
mod models;
#[path = "../on_any_gpu.rs"]
mod on_any_gpu;
mod op_suite;
#[expect(dead_code, reason = "shared with the end-to-end tests")]
#[path = "../end_to_end/program.rs"]
mod program;
mod ranks;
mod simulated;

const BACKEND: halfbyte::Backend = halfbyte::Backend::Cuda;
const BACKEND_FLAG: &str = "--backend=cuda";
