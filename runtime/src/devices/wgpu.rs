//! Picks a WebGPU adapter and starts the backend on it.

use halfbyte_core::backend::Backend;
use halfbyte_core::{Error, Result};
use halfbyte_wgpu::{Adapter, Options};
use pollster::block_on;

use crate::options::LoadOptions;

/// Opens the rank's adapter, even one that runs in software.
pub fn open(options: &LoadOptions, rank: usize) -> Result<Box<dyn Backend>> {
    open_on(&adapter_of_rank(options, rank)?, options)
}

/// Opens the rank's adapter only if it is a fair automatic choice.
pub fn open_hardware(options: &LoadOptions, rank: usize) -> Result<Box<dyn Backend>> {
    let adapter = adapter_of_rank(options, rank)?;
    if adapter.is_software() {
        return Err(Error::Backend(format!("{adapter} is no real GPU")));
    }
    if adapter.is_nvidia() && std::env::var_os("CUDA_VISIBLE_DEVICES").is_some() {
        return Err(Error::Backend(format!("{adapter} would ignore CUDA_VISIBLE_DEVICES")));
    }
    match open_on(&adapter, options) {
        // `Error::Request` ends the search, so that one rank cannot go on to the CPU without the others.
        Err(error) if options.ranks() > 1 => Err(Error::Request(error.to_string())),
        opened => opened,
    }
}

/// Ranks take a GPU each, all of the chosen one's kind. An adapter in software serves them all.
fn adapter_of_rank(options: &LoadOptions, rank: usize) -> Result<Adapter> {
    let chosen = block_on(halfbyte_wgpu::choose(options.device.as_deref()))?;
    let ranks = options.ranks();
    if ranks == 1 || chosen.is_software() {
        return Ok(chosen);
    }
    let mut alike = block_on(halfbyte_wgpu::adapters());
    alike.retain(|adapter| adapter.to_string() == chosen.to_string());
    let found = alike.len();
    if found < ranks {
        let problem = format!("--tp {ranks} needs {ranks} of {chosen}, but there are {found}; lower --tp");
        return Err(Error::Request(problem));
    }
    Ok(alike.swap_remove(rank))
}

fn open_on(adapter: &Adapter, options: &LoadOptions) -> Result<Box<dyn Backend>> {
    let options = options.wgpu_kernels.map(Options::strict).unwrap_or_default();
    Ok(Box::new(block_on(adapter.open(options))?))
}
