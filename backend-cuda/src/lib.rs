//! The CUDA backend. It loads the driver at run time and brings its own PTX, so it needs no toolkit.

mod adapters;
mod backend;
mod chunks;
#[expect(unsafe_code, reason = "the driver's C interface")]
mod driver;
mod encoder;
mod kv_cache;
mod lower;
mod mixture;
mod needs;
mod parameters;
mod plan;
mod profiler;
mod program;
mod replay;
mod screen;
mod transfer;
mod tuning;
mod values;
mod weight;
mod workspace;

use halfbyte_core::backend::Backend;
use halfbyte_core::{Error, Result};

use driver::{Buffer, Gpu, Timer};
pub use driver::{cards, rated_bandwidth};

/// Starts a backend on the first visible card, or says why there is none that it can use.
pub fn open() -> Result<Box<dyn Backend>> {
    open_rank(0, 1, false)
}

/// Starts one of `ranks` backends, each on a card of its own. `eager` turns CUDA graphs off.
pub fn open_rank(rank: usize, ranks: usize, eager: bool) -> Result<Box<dyn Backend>> {
    if ranks > 1 {
        let cards = cards()?;
        if cards < ranks {
            let fix = "check CUDA_VISIBLE_DEVICES, lower --tp";
            return Err(Error::Backend(format!(
                "--tp {ranks} needs {ranks} cards, but the driver sees {cards}; {fix}"
            )));
        }
        driver::require_nccl()?;
    }
    Ok(Box::new(backend::Cuda::new(Gpu::open(rank, eager)?)?))
}

/// The bytes a second that the first card reads and writes in a plain copy: the roofline for decode.
pub fn copy_bandwidth() -> Result<f64> {
    const BYTES: usize = 256 << 20;
    const COPIES: usize = 4;
    let gpu = Gpu::open(0, false)?;
    let from = Buffer::zeroed(&gpu, BYTES)?;
    let into = Buffer::zeroed(&gpu, BYTES)?;
    into.copy_from(&from)?;
    let seconds = Timer::new(&gpu)?.time(|| (0..COPIES).try_for_each(|_| into.copy_from(&from)))?;
    Ok((2 * COPIES * BYTES) as f64 / seconds)
}
