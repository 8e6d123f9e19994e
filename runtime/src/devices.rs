//! Picks and starts a backend.

use std::num::NonZeroUsize;

use halfbyte_core::reference::Reference;
use halfbyte_core::{Error, Result, backend};
use halfbyte_wgpu::{Adapter, Options};
use pollster::block_on;

use crate::{Backend, LoadOptions};

const MAX_THREADS: usize = 1024;

type Opened = Box<dyn backend::Backend>;

/// Starts the backend that `options` ask for. If that was left open, it also says why it passed over any other.
pub fn open_backend(options: &LoadOptions) -> Result<(Opened, Vec<String>)> {
    let threads = options.threads.unwrap_or_else(thread_allowance);
    if threads.get() > MAX_THREADS {
        return Err(Error::Request(format!("{threads} threads is over the limit of {MAX_THREADS}; lower --threads")));
    }
    let cpu = || halfbyte_cpu::open(options.cpu_kernels, threads);
    let asked_for = |name: &str, opened: Result<Opened>| match opened {
        Err(Error::Backend(reason)) => {
            Err(Error::Backend(format!("cannot use {name}: {reason}; or use --backend cpu")))
        }
        opened => opened,
    };
    let opened = match implied_backend(options)? {
        Backend::Auto => return fastest(options, cpu),
        Backend::Cuda => asked_for("CUDA", halfbyte_cuda::open()),
        Backend::Wgpu => asked_for("WebGPU", adapter(options).and_then(|adapter| webgpu(&adapter, options))),
        Backend::Cpu => cpu(),
        Backend::Reference => Ok(Box::new(Reference::default()) as Opened),
    };
    Ok((opened?, Vec::new()))
}

/// An option of one backend picks that backend.
fn implied_backend(options: &LoadOptions) -> Result<Backend> {
    match (options.backend, options.device.is_some() || options.wgpu_kernels.is_some()) {
        (Backend::Auto | Backend::Wgpu, true) => Ok(Backend::Wgpu),
        (_, true) => Err(Error::Request(
            "--device and --wgpu-kernels are for --backend wgpu; CUDA_VISIBLE_DEVICES picks a CUDA card".into(),
        )),
        (Backend::Auto, false) if options.cpu_kernels.is_some() => Ok(Backend::Cpu),
        (backend, false) => Ok(backend),
    }
}

fn fastest(options: &LoadOptions, cpu: impl Fn() -> Result<Opened>) -> Result<(Opened, Vec<String>)> {
    let hardware_webgpu = || match adapter(options)? {
        adapter if adapter.is_software() => Err(Error::Backend(format!("{adapter} is no real GPU"))),
        adapter => webgpu(&adapter, options),
    };
    let gpus: [(&str, &dyn Fn() -> Result<Opened>); 2] = [("CUDA", &halfbyte_cuda::open), ("WebGPU", &hardware_webgpu)];
    let mut reasons = Vec::new();
    for (name, open) in gpus {
        match open() {
            Ok(opened) => return Ok((opened, reasons)),
            Err(mistake @ Error::Request(_)) => return Err(mistake),
            Err(reason) => reasons.push(format!("not {name}, because {reason}")),
        }
    }
    Ok((cpu()?, reasons))
}

fn adapter(options: &LoadOptions) -> Result<Adapter> {
    block_on(halfbyte_wgpu::choose(options.device.as_deref()))
}

fn webgpu(adapter: &Adapter, options: &LoadOptions) -> Result<Opened> {
    Ok(Box::new(block_on(adapter.open(options.wgpu_kernels.map(Options::strict).unwrap_or_default()))?))
}

/// One thread for each physical core, within the process's affinity mask and cgroup quota. A core's second hardware
/// thread would only compete for the same vector units.
pub fn thread_allowance() -> NonZeroUsize {
    let allowed = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    sysinfo::System::physical_core_count().ok().and_then(NonZeroUsize::new).map_or(allowed, |cores| cores.min(allowed))
}
