//! The CUDA backend. It loads the driver at run time and brings its own PTX, so it needs no toolkit.

mod backend;
mod commands;
#[expect(unsafe_code, reason = "the driver's C interface")]
mod driver;
mod parameters;
mod program;
mod weight;
mod workspace;

use halfbyte_core::Result;
use halfbyte_core::backend::Backend;

use driver::{Buffer, Gpu, Timer};

/// Starts a backend on the first visible card, or says why there is none that it can use.
pub fn open() -> Result<Box<dyn Backend>> {
    Ok(Box::new(backend::Cuda::new(Gpu::open()?)?))
}

/// The bytes a second that the first card reads and writes in a plain copy: the yardstick for decoding.
pub fn copy_bandwidth() -> Result<f64> {
    const BYTES: usize = 256 << 20;
    const COPIES: usize = 4;
    let gpu = Gpu::open()?;
    let (from, into) = (Buffer::zeroed(&gpu, BYTES)?, Buffer::zeroed(&gpu, BYTES)?);
    into.copy_from(&from)?;
    let seconds = Timer::new(&gpu)?.time(|| (0..COPIES).try_for_each(|_| into.copy_from(&from)))?;
    Ok((2 * COPIES * BYTES) as f64 / seconds)
}
