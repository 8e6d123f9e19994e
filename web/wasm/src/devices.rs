//! Starts the backend that `src/worker/device.ts` has picked.

use std::num::NonZeroUsize;

use halfbyte_core::backend::Backend;
use halfbyte_core::{Error, Result};
use halfbyte_wgpu::{Options, Variant};
use serde::Deserialize;
use wasm_bindgen::prelude::*;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceOptions {
    /// Without it, the backend is WebGPU.
    cpu: Option<CpuOptions>,
    webgpu_kernels: Option<String>,
    /// The adapter's, by the browser's name for it.
    #[serde(default)]
    vendor: String,
    /// Whether a software adapter will do.
    #[serde(default)]
    even_in_software: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CpuOptions {
    /// The caller's, and one for each call of [`join_pool`].
    threads: NonZeroUsize,
    relaxed_simd: bool,
    /// Why it is these threads and these kernels.
    reason: String,
    why_not_webgpu: Option<String>,
}

impl DeviceOptions {
    /// Starts the backend. It also says why WebGPU was passed over, if it was.
    pub async fn open(&self) -> Result<(Box<dyn Backend>, Vec<String>)> {
        let Some(cpu) = &self.cpu else { return Ok((self.webgpu().await?, Vec::new())) };
        let reasons = cpu.why_not_webgpu.iter().map(|reason| format!("not WebGPU, because {reason}"));
        Ok((halfbyte_cpu::open_wasm(cpu.relaxed_simd, cpu.threads, &cpu.reason)?, reasons.collect()))
    }

    async fn webgpu(&self) -> Result<Box<dyn Backend>> {
        let adapter = halfbyte_wgpu::choose(None).await?.made_by(&self.vendor);
        if adapter.is_software() && !self.even_in_software {
            return Err(Error::Backend(format!("{adapter} is no real GPU")));
        }
        let named = Variant::ALL.into_iter().find(|variant| Some(variant.name()) == self.webgpu_kernels.as_deref());
        Ok(Box::new(adapter.open(named.map(Options::strict).unwrap_or_default()).await?))
    }
}

/// A backend's name as the package's options spell it.
pub fn public_name(backend: &str) -> &str {
    if backend == "wgpu" { "webgpu" } else { backend }
}

/// Gives the calling thread to the CPU backend. It may call nothing else: wasm-bindgen's own state has no locks.
#[wasm_bindgen(js_name = joinPool)]
pub fn join_pool() {
    halfbyte_cpu::join_pool();
}
