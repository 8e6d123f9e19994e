//! A stand-in for `libcuda.so` that runs kernels on `halfbyte-simulator`.
//!
//! Copy the built library to `libcuda.so` in a folder on `LD_LIBRARY_PATH`. It holds each call to its documented
//! rules, prints the reason for every failure after `simulator: `, and runs stream work as late as CUDA allows, so a
//! host that is early gets wrong data. `settings` lists the variables that choose the device and inject faults.
//! Linked as `libnccl.so.2` too, it stands in for NCCL between its devices.

mod api;
mod capture;
mod clique;
mod context;
mod driver;
mod execute;
mod handle;
mod queue;
mod settings;
mod status;
mod stream;
mod trace;
mod work;
