//! `halfbyte doctor`: runs the op suite on every device and kernel family that this machine has.

use anyhow::{Result, ensure};
use halfbyte::Error;
use halfbyte::internal::{Feature, thread_allowance};
use halfbyte_core::backend::Backend;
use halfbyte_core::conformance::{self, Suite};
use halfbyte_cpu::Kernels;
use pollster::block_on;
use serde_json::{Value, json};

use crate::console;

#[derive(clap::Args)]
pub struct Doctor {
    /// Also check at real models' shapes and in every WebGPU variant, and measure a GPU's memory bandwidth
    #[arg(long)]
    thorough: bool,
    /// Check only this backend
    #[arg(long, ignore_case = true)]
    backend: Option<Checked>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Checked {
    Cuda,
    Wgpu,
    Cpu,
}

impl Doctor {
    pub fn execute(self) -> Result<()> {
        let backends = self.backend.map_or(vec![Checked::Cuda, Checked::Wgpu, Checked::Cpu], |only| vec![only]);
        let mut checkup = Checkup { flags: self, devices: Vec::new(), unavailable: json!({}) };
        for backend in backends {
            match backend {
                Checked::Cuda => checkup.cuda()?,
                Checked::Wgpu => checkup.wgpu()?,
                Checked::Cpu => checkup.cpu()?,
            }
        }
        if !Feature::Hub.is_built_in() {
            checkup.note_unavailable("hub", &Feature::Hub.missing())?;
        }
        let Checkup { flags, devices, unavailable } = checkup;
        let ok = !devices.is_empty() && devices.iter().all(|device| device["ok"] == true);
        if flags.json {
            console::emit_json(&json!({ "devices": devices, "unavailable": unavailable, "ok": ok }))?;
        }
        ensure!(!devices.is_empty(), "that backend has no device here, so nothing was checked");
        ensure!(
            ok,
            "some kernels give wrong results here; pick ones that pass with --backend, --cpu-kernels or --wgpu-kernels"
        );
        Ok(())
    }
}

/// The findings so far.
struct Checkup {
    flags: Doctor,
    /// A report for each device and kernel family that was checked.
    devices: Vec<Value>,
    /// Why each of the others was not, by name.
    unavailable: Value,
}

impl Checkup {
    #[cfg(feature = "cuda")]
    fn cuda(&mut self) -> Result<()> {
        let mut report = match halfbyte_cuda::open() {
            Ok(backend) => self.examine(backend, "ptx", self.suites())?,
            Err(reason) => return self.note_unavailable("cuda", &reason),
        };
        let rated = halfbyte_cuda::rated_bandwidth()?;
        if let Some(rated) = rated {
            self.say(format_args!("  its memory is rated at {:.0} GB/s", rated / 1e9))?;
        }
        report["rated_bytes_per_s"] = rated.into();
        if self.flags.thorough && report["ok"] == true {
            let bandwidth = halfbyte_cuda::copy_bandwidth()?;
            self.say(format_args!("  a copy moves {:.0} GB/s", bandwidth / 1e9))?;
            report["copy_bytes_per_s"] = bandwidth.into();
        }
        self.devices.push(report);
        Ok(())
    }

    #[cfg(not(feature = "cuda"))]
    fn cuda(&mut self) -> Result<()> {
        self.note_unavailable("cuda", &Feature::Cuda.missing())
    }

    #[cfg(feature = "wgpu")]
    fn wgpu(&mut self) -> Result<()> {
        if let Err(reason) = block_on(halfbyte_wgpu::choose(None)) {
            self.note_unavailable("wgpu", &reason)?;
        }
        for (number, adapter) in block_on(halfbyte_wgpu::adapters()).iter().enumerate() {
            self.say(format_args!("--device {number} is {adapter}"))?;
            // The fastest variant is left to the backend, so that its description gives the reason for that choice.
            let mut variants = vec![None];
            if self.flags.thorough {
                variants.extend(adapter.variants().rev().filter(|&variant| variant != adapter.fastest().0).map(Some));
            }
            for variant in variants {
                match block_on(adapter.open(halfbyte_wgpu::Options { variant, ..Default::default() })) {
                    Ok(backend) => {
                        let kernels = backend.variant().name();
                        // Variants differ only in their matmuls, which this one suite covers.
                        let suites = if variant.is_some() { &[Suite::Awkward] } else { self.suites() };
                        let mut report = self.examine(Box::new(backend), kernels, suites)?;
                        report["device"] = number.into();
                        report["software"] = adapter.is_software().into();
                        self.devices.push(report);
                    }
                    Err(reason) => {
                        self.say(format_args!("  it is unavailable: {reason}"))?;
                        self.unavailable[format!("wgpu {number}")] = reason.to_string().into();
                    }
                }
            }
        }
        Ok(())
    }

    #[cfg(not(feature = "wgpu"))]
    fn wgpu(&mut self) -> Result<()> {
        self.note_unavailable("wgpu", &Feature::Wgpu.missing())
    }

    fn cpu(&mut self) -> Result<()> {
        for (index, kernels) in Kernels::available().enumerate() {
            // The first family is left to the backend, so that its description gives the reason for that choice.
            let backend = halfbyte_cpu::open((index > 0).then_some(kernels), thread_allowance())?;
            let report = self.examine(backend, kernels.name(), self.suites())?;
            self.devices.push(report);
        }
        Ok(())
    }

    fn note_unavailable(&mut self, name: &str, reason: &Error) -> Result<()> {
        self.unavailable[name] = reason.to_string().into();
        self.say(format_args!("{name} is unavailable: {reason}"))
    }

    fn say(&self, line: impl std::fmt::Display) -> Result<()> {
        if self.flags.json { Ok(()) } else { console::emit(format_args!("{line}\n")) }
    }

    fn suites(&self) -> &'static [Suite] {
        if self.flags.thorough {
            &[
                Suite::Awkward,
                Suite::Int8Cache,
                Suite::RealShapes,
                Suite::WideHeads,
                Suite::Experts,
                Suite::DeltaNet,
                Suite::Adapters,
            ]
        } else {
            &[Suite::Awkward, Suite::Int8Cache]
        }
    }

    /// Runs the op suite on one backend, and returns its report.
    fn examine(&self, mut backend: Box<dyn Backend>, kernels: &str, suites: &[Suite]) -> Result<Value> {
        let mut checks = 0;
        let mut failures = Vec::new();
        for &suite in suites {
            match block_on(conformance::check(&mut *backend, suite, 0)) {
                Ok(verdicts) => {
                    checks += verdicts.len();
                    failures.extend(verdicts.iter().filter(|verdict| !verdict.passed()).map(ToString::to_string));
                }
                // A device that fails outright is a finding too, and the other devices are still checked.
                Err(error) => {
                    checks += 1;
                    failures.push(error.to_string());
                }
            }
        }
        let name = backend.device().backend;
        let description = &backend.device().description;
        let passed = checks - failures.len();
        self.say(format_args!("{name}, {description}: {passed} of {checks} checks agree with the reference"))?;
        for failure in &failures {
            self.say(format_args!("  {failure}"))?;
        }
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
