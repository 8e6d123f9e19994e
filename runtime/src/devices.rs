//! Picks and starts a backend.

use std::num::NonZeroUsize;

use halfbyte_core::reference::Reference;
use halfbyte_core::{Error, Result, backend};
use halfbyte_wgpu::{Adapter, Options};
use pollster::block_on;

use crate::{Backend, LoadOptions};

const MAX_THREADS: usize = 1024;
const VISIBLE_CARDS: &str = "CUDA_VISIBLE_DEVICES";

type Opened = Box<dyn backend::Backend>;

/// Starts the backend that `options` ask for. If that was left open, it also says why it passed over any other.
pub fn open_backend(options: &LoadOptions) -> Result<(Opened, Vec<String>)> {
    open_rank(options, 0)
}

/// The same for one of several ranks. Every rank comes to the same kind of backend.
pub fn open_rank(options: &LoadOptions, rank: usize) -> Result<(Opened, Vec<String>)> {
    let threads = options.threads.unwrap_or_else(thread_allowance);
    if threads.get() > MAX_THREADS {
        return Err(Error::Request(format!("{threads} threads is over the limit of {MAX_THREADS}; lower --threads")));
    }
    let threads = NonZeroUsize::new((threads.get() + rank) / options.ranks()).unwrap_or(NonZeroUsize::MIN);
    let cpu = || halfbyte_cpu::open(options.cpu_kernels, threads);
    let asked_for = |name: &str, opened: Result<Opened>| match opened {
        Err(Error::Backend(reason)) => {
            Err(Error::Backend(format!("cannot use {name}: {reason}; or use --backend cpu")))
        }
        opened => opened,
    };
    let opened = match implied_backend(options)? {
        Backend::Auto => return fastest(options, rank, cpu),
        Backend::Cuda => asked_for("CUDA", halfbyte_cuda::open_rank(rank, options.ranks())),
        Backend::Wgpu => asked_for("WebGPU", adapter(options, rank).and_then(|adapter| webgpu(&adapter, options))),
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
        // Whoever splits a model on a machine with CUDA means its cards, and nothing slower.
        (Backend::Auto, false) if options.ranks() > 1 && has_cuda_cards() => Ok(Backend::Cuda),
        (backend, false) => Ok(backend),
    }
}

fn has_cuda_cards() -> bool {
    halfbyte_cuda::cards().is_ok() || std::env::var_os(VISIBLE_CARDS).is_some_and(|cards| !cards.is_empty())
}

fn fastest(options: &LoadOptions, rank: usize, cpu: impl Fn() -> Result<Opened>) -> Result<(Opened, Vec<String>)> {
    let hardware_webgpu = || match adapter(options, rank)? {
        adapter if adapter.is_software() => Err(Error::Backend(format!("{adapter} is no real GPU"))),
        adapter if adapter.is_nvidia() && std::env::var_os(VISIBLE_CARDS).is_some() => {
            Err(Error::Backend(format!("{adapter} would ignore {VISIBLE_CARDS}")))
        }
        // One rank must not go on to the CPU without the others.
        adapter if options.ranks() > 1 => webgpu(&adapter, options).map_err(|error| Error::Request(error.to_string())),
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

/// Ranks take a GPU each, all of the chosen one's kind. An adapter in software serves them all.
fn adapter(options: &LoadOptions, rank: usize) -> Result<Adapter> {
    let (chosen, ranks) = (block_on(halfbyte_wgpu::choose(options.device.as_deref()))?, options.ranks());
    if ranks == 1 || chosen.is_software() {
        return Ok(chosen);
    }
    let mut alike = block_on(halfbyte_wgpu::adapters());
    alike.retain(|adapter| adapter.to_string() == chosen.to_string());
    match alike.len() {
        found if found >= ranks => Ok(alike.swap_remove(rank)),
        found => {
            Err(Error::Request(format!("--tp {ranks} needs {ranks} of {chosen}, but there are {found}; lower --tp")))
        }
    }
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
