//! `halfbyte doctor`: runs the op suite on every device and kernel family that this machine has.

use anyhow::{Result, ensure};
use halfbyte::internal::thread_allowance;
use halfbyte_core::backend::Backend;
use halfbyte_core::conformance::{self, Suite};
use halfbyte_cpu::Kernels;
use halfbyte_wgpu::Options;
use serde_json::{Value, json};

use crate::console;

#[derive(clap::Args)]
pub struct Doctor {
    /// Also check at real models' shapes and in every WebGPU variant, and measure a GPU's memory bandwidth
    #[arg(long)]
    thorough: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn execute(self) -> Result<()> {
        let (mut devices, mut unavailable) = (Vec::new(), json!({}));
        match halfbyte_cuda::open() {
            Ok(cuda) => {
                let mut report = self.examine(cuda, "ptx")?;
                if self.thorough && report["ok"] == true {
                    let bandwidth = halfbyte_cuda::copy_bandwidth()?;
                    self.say(format_args!("  a copy moves {:.0} GB/s", bandwidth / 1e9))?;
                    report["copy_bytes_per_s"] = bandwidth.into();
                }
                devices.push(report);
            }
            Err(reason) => {
                self.say(format_args!("cuda is unavailable: {reason}"))?;
                unavailable["cuda"] = reason.to_string().into();
            }
        }
        if let Err(reason) = pollster::block_on(halfbyte_wgpu::choose(None)) {
            self.say(format_args!("wgpu is unavailable: {reason}"))?;
            unavailable["wgpu"] = reason.to_string().into();
        }
        for (number, adapter) in pollster::block_on(halfbyte_wgpu::adapters()).iter().enumerate() {
            self.say(format_args!("--device {number} is {adapter}"))?;
            // The fastest is left to the backend, so that its description gives the reason for that choice.
            let slower = adapter.variants().rev().skip(1).filter(|_| self.thorough).map(Some);
            for variant in [None].into_iter().chain(slower) {
                match pollster::block_on(adapter.open(Options { variant, ..Options::default() })) {
                    Ok(backend) => {
                        let kernels = backend.variant().name();
                        let report = devices.push_mut(self.examine(Box::new(backend), kernels)?);
                        (report["device"], report["software"]) = (number.into(), adapter.is_software().into());
                    }
                    Err(reason) => {
                        self.say(format_args!("  it is unavailable: {reason}"))?;
                        unavailable[format!("wgpu {number}")] = reason.to_string().into();
                    }
                }
            }
        }
        for (rank, kernels) in Kernels::available().enumerate() {
            // The first is left to the backend, so that its description gives the reason for that choice.
            let backend = halfbyte_cpu::open((rank > 0).then_some(kernels), thread_allowance())?;
            devices.push(self.examine(backend, kernels.name())?);
        }
        let ok = devices.iter().all(|device| device["ok"] == true);
        if self.json {
            console::emit_json(&json!({ "devices": devices, "unavailable": unavailable, "ok": ok }))?;
        }
        ensure!(
            ok,
            "some kernels give wrong results here; pick ones that pass with --backend, --cpu-kernels or --wgpu-kernels"
        );
        Ok(())
    }

    fn say(&self, line: impl std::fmt::Display) -> Result<()> {
        if self.json { Ok(()) } else { console::emit(format_args!("{line}\n")) }
    }

    fn examine(&self, mut backend: Box<dyn Backend>, kernels: &str) -> Result<Value> {
        let (mut checks, mut failures) = (0, Vec::new());
        for suite in [Suite::Awkward].into_iter().chain(self.thorough.then_some(Suite::RealShapes)) {
            // A device that fails outright is a finding too, and the others still get their turn.
            let verdicts = pollster::block_on(conformance::check(&mut *backend, suite, 0)).unwrap_or_else(|error| {
                checks += 1;
                failures.push(error.to_string());
                Vec::new()
            });
            checks += verdicts.len();
            let failed = verdicts.iter().filter(|verdict| !verdict.passed());
            failures.extend(failed.map(ToString::to_string));
        }
        let (name, description, passed) =
            (backend.device().backend, &backend.device().description, checks - failures.len());
        self.say(format_args!("{name}, {description}: {passed} of {checks} checks agree with the reference"))?;
        failures.iter().try_for_each(|failure| self.say(format_args!("  {failure}")))?;
        Ok(json!({
            "backend": name,
            "description": description,
            "kernels": kernels,
            "checks": checks,
            "ok": failures.is_empty(),
            "failures": failures,
        }))
    }
}
