//! `halfbyte doctor`: runs the op suite on every device and kernel family that this machine has.

use anyhow::{Result, ensure};
use halfbyte::LoadOptions;
use halfbyte::internal::open_backend;
use halfbyte_core::conformance;
use halfbyte_cpu::Kernels;
use serde_json::json;

use crate::console;

#[derive(clap::Args)]
pub struct Doctor {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn execute(self) -> Result<()> {
        let (mut devices, mut all_ok) = (Vec::new(), true);
        for (rank, kernels) in Kernels::available().enumerate() {
            let mut options = LoadOptions::default();
            // The first is left to the backend, so that its description gives the reason for that choice.
            options.cpu_kernels = (rank > 0).then_some(kernels);
            let mut backend = open_backend(&options)?;
            let verdicts = pollster::block_on(conformance::check(&mut *backend, 0))?;
            let failed = verdicts.iter().filter(|verdict| !verdict.passed());
            let failures: Vec<String> = failed
                .map(|v| format!("{}: error {:.1e} is over {:.0e} in {}", v.case, v.error, v.tolerance, v.kernel))
                .collect();
            let (device, cases) = (backend.device(), verdicts.len());
            if !self.json {
                let (name, description, passed) = (device.backend, &device.description, cases - failures.len());
                console::emit(format_args!(
                    "{name}, {description}: {passed} of {cases} checks agree with the reference\n"
                ))?;
                failures.iter().try_for_each(|failure| console::emit(format_args!("  {failure}\n")))?;
            }
            all_ok &= failures.is_empty();
            devices.push(json!({
                "backend": device.backend,
                "description": device.description,
                "kernels": kernels.name(),
                "checks": cases,
                "ok": failures.is_empty(),
                "failures": failures,
            }));
        }
        if self.json {
            console::emit_json(&json!({ "devices": devices, "ok": all_ok }))?;
        }
        ensure!(all_ok, "some kernels give wrong results here; pick a family that passes with --cpu-kernels");
        Ok(())
    }
}
