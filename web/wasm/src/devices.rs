//! Picks and starts a backend, and checks one.

use halfbyte_core::backend::Backend;
use halfbyte_core::conformance::{Suite, check};
use halfbyte_core::{Error, Result};
use halfbyte_wgpu::{Options, Variant};
use serde::Deserialize;
use serde_json::json;
use wasm_bindgen::prelude::*;

use crate::boundary::{parse, thrown};

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Wanted {
    #[default]
    Auto,
    WebGpu,
    Cpu,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceOptions {
    backend: Wanted,
    webgpu_kernels: Option<String>,
    /// Why there is no WebGPU, if there is none.
    no_webgpu: Option<String>,
}

impl DeviceOptions {
    /// Starts the backend. Under `auto`, it also says why it passed over WebGPU.
    pub async fn open(&self) -> Result<(Box<dyn Backend>, Vec<String>)> {
        let asked_for = self.backend == Wanted::WebGpu || self.webgpu_kernels.is_some();
        if self.backend == Wanted::Cpu {
            return Ok((halfbyte_cpu::open_wasm()?, Vec::new()));
        }
        match self.webgpu(asked_for).await {
            Ok(backend) => Ok((backend, Vec::new())),
            Err(Error::Backend(reason)) if asked_for => {
                Err(Error::Backend(format!("cannot use WebGPU: {reason}; or use --backend cpu")))
            }
            Err(Error::Backend(reason)) => {
                Ok((halfbyte_cpu::open_wasm()?, vec![format!("not WebGPU, because {reason}")]))
            }
            Err(mistake) => Err(mistake),
        }
    }

    async fn webgpu(&self, even_in_software: bool) -> Result<Box<dyn Backend>> {
        if let Some(reason) = &self.no_webgpu {
            return Err(Error::Backend(reason.clone()));
        }
        let adapter = halfbyte_wgpu::choose(None).await?;
        if adapter.is_software() && !even_in_software {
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

/// Runs the op suite.
#[wasm_bindgen]
pub async fn doctor(options: String) -> Result<String, JsValue> {
    let examine = async {
        let (mut backend, reasons) = parse::<DeviceOptions>(&options)?.open().await?;
        let verdicts = check(&mut *backend, Suite::Awkward, 0).await?;
        let failures = Vec::from_iter(verdicts.iter().filter(|verdict| !verdict.passed()).map(ToString::to_string));
        let device = backend.device();
        Ok(json!({
            "ok": failures.is_empty(),
            "backend": public_name(device.backend),
            "device": Vec::from_iter([device.description.clone()].into_iter().chain(reasons)).join("; "),
            "checks": verdicts.len(),
            "failures": failures,
        }))
    };
    examine.await.map(|report| report.to_string()).map_err(thrown)
}
