//! Picks and starts a backend.

use std::num::NonZeroUsize;

use halfbyte_core::reference::Reference;
use halfbyte_core::{Error, Result, backend};

use crate::{Backend, LoadOptions};

const MAX_THREADS: usize = 1024;

/// Starts the backend that `options` ask for. If that was left open and is not CUDA, it also says why.
pub fn open_backend(options: &LoadOptions) -> Result<(Box<dyn backend::Backend>, Option<String>)> {
    let threads = options.threads.unwrap_or_else(thread_allowance);
    if threads.get() > MAX_THREADS {
        return Err(Error::Request(format!("{threads} threads is over the limit of {MAX_THREADS}; lower --threads")));
    }
    let cpu = || halfbyte_cpu::open(options.cpu_kernels, threads);
    match options.backend {
        Backend::Auto if options.cpu_kernels.is_none() => match halfbyte_cuda::open() {
            Ok(cuda) => Ok((cuda, None)),
            Err(mistake @ Error::Request(_)) => Err(mistake),
            Err(reason) => Ok((cpu()?, Some(format!("not CUDA, because {reason}")))),
        },
        Backend::Auto | Backend::Cpu => Ok((cpu()?, None)),
        Backend::Cuda => match halfbyte_cuda::open() {
            Err(Error::Backend(reason)) => {
                Err(Error::Backend(format!("cannot use CUDA: {reason}; or use --backend cpu")))
            }
            opened => Ok((opened?, None)),
        },
        Backend::Reference => Ok((Box::new(Reference::default()), None)),
    }
}

/// One thread for each physical core, within the process's affinity mask and cgroup quota. A core's second hardware
/// thread would only compete for the same vector units.
pub fn thread_allowance() -> NonZeroUsize {
    let allowed = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    sysinfo::System::physical_core_count().ok().and_then(NonZeroUsize::new).map_or(allowed, |cores| cores.min(allowed))
}
