//! The root of the package's `doctor` module: the op suite and the backends, with no tokenizer and no engine.

#![cfg(target_arch = "wasm32")]

mod boundary;
mod devices;

use halfbyte_core::conformance::{Suite, check};
use serde_json::json;
use wasm_bindgen::prelude::*;

use boundary::{parse, thrown};
use devices::{DeviceOptions, public_name};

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
