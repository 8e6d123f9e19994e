//! Picks and starts a backend.

use std::num::NonZeroUsize;

use halfbyte_core::reference::Reference;
use halfbyte_core::{Error, Result, backend};

use crate::{Backend, LoadOptions};

const MAX_THREADS: usize = 1024;

/// Starts the backend that `options` ask for.
pub fn open_backend(options: &LoadOptions) -> Result<Box<dyn backend::Backend>> {
    let threads = options.threads.unwrap_or_else(thread_allowance);
    if threads.get() > MAX_THREADS {
        return Err(Error::Request(format!("{threads} threads is over the limit of {MAX_THREADS}; lower --threads")));
    }
    match options.backend {
        Backend::Auto | Backend::Cpu => halfbyte_cpu::open(options.cpu_kernels, threads),
        Backend::Reference => Ok(Box::new(Reference::default())),
    }
}

/// One thread for each physical core, within the process's affinity mask and cgroup quota. A core's second hardware
/// thread would only compete for the same vector units.
pub fn thread_allowance() -> NonZeroUsize {
    let allowed = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    sysinfo::System::physical_core_count().ok().and_then(NonZeroUsize::new).map_or(allowed, |cores| cores.min(allowed))
}
