//! The CUDA backend, executed: the shipped PTX, launched by the shipped host code, on the simulator.
//!
//! `cargo xtask test` runs these with the stand-in driver on `LD_LIBRARY_PATH`.

mod attention;
mod delta_net;
mod experts;
mod failures;
mod launching;
mod limits;
mod lora;
mod made_up;
mod models;
mod op_suite;
mod overlap;
mod process;
mod ranks;
mod timing;

mod any_gpu {
    halfbyte_test_kit::any_gpu_tests!(halfbyte::Backend::Cuda);
}
