//! `cargo xtask bench`: halfbyte and its peers take turns, so that a noisy machine slows all alike.

mod adapters;
mod baseline;
mod batch;
mod browser;
mod chart;
mod compare;
mod cpu;
mod engine;
mod families;
mod growth;
mod onnx;
mod ours;
mod peer;
mod python;
mod quantizer;
mod race;
mod real;
mod release;
mod report;
mod sampling;
mod server;
mod speculation;
mod story;
mod tower_memory;
mod upstream;
mod vision;
mod webgpu;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;

use crate::shell::build_release;
use ours::Ours;
use peer::Peer;
use report::Row;

#[derive(clap::Args)]
pub struct Bench {
    /// Threads for both programs [default: all]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Turns for each program; figures are their median
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
    /// Measure one part [default: all]
    #[arg(long)]
    only: Option<Part>,
    /// Race this other halfbyte binary instead, on the CPU; with `--only wgpu`, race it too
    #[arg(long, value_name = "BINARY")]
    baseline: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Cpu,
    Families,
    Vision,
    Adapters,
    Draft,
    Sampling,
    Engine,
    Growth,
    Wgpu,
    Wasm,
    Server,
    Soak,
    Batch,
    Python,
    QuantizeQuality,
    QuantizeSpeed,
    QuantizeMemory,
}

impl Part {
    fn measure(self, binary: &Path, threads: usize, rounds: usize) -> Result<Vec<Row>> {
        match self {
            Self::Cpu => cpu::measure(binary, &Peer::download()?, threads, rounds),
            Self::Families => families::measure(binary, &Peer::download()?, threads, rounds),
            Self::Vision => {
                let race = vision::measure(binary, &Peer::download()?, threads, rounds)?;
                Ok(race.into_iter().chain([tower_memory::measure(binary, threads)?]).collect())
            }
            Self::Adapters => adapters::measure(binary, &Peer::download()?, threads, rounds),
            Self::Draft => speculation::draft_model(binary, threads, rounds),
            Self::Sampling => sampling::measure(binary, &Peer::download()?, threads, rounds),
            Self::Engine => engine::measure(rounds),
            Self::Growth => {
                let model = Peer::download()?.awq_folder(cpu::SMALL.name)?;
                growth::measure(&Ours::on_cpu(binary, model, threads), rounds)
            }
            Self::Wgpu => webgpu::measure(binary, None, &Peer::download()?, rounds),
            Self::Wasm => browser::measure(binary, &Peer::download()?, rounds),
            Self::Server => server::race(binary, &Peer::download()?, threads, rounds),
            Self::Soak => server::soak(binary),
            Self::Batch => batch::measure(binary, threads, rounds),
            Self::Python => python::measure(threads, rounds),
            Self::QuantizeQuality => quantizer::quality(binary),
            Self::QuantizeSpeed => quantizer::speed(binary),
            Self::QuantizeMemory => quantizer::memory(binary),
        }
    }
}

impl Bench {
    pub fn run(&self) -> Result<()> {
        let threads = self.threads.map_or_else(std::thread::available_parallelism, Ok)?.get();
        let binary = build_release("halfbyte-cli")?.join("halfbyte");
        let rounds = self.rounds.get();
        println!("{}, {threads} threads, median of {rounds}", peer::processor("model name")?);
        let mut rows = Vec::new();
        if let Some(baseline) = &self.baseline {
            rows.extend(match self.only {
                None => baseline::measure(&binary, baseline, threads, rounds)?,
                Some(Part::Wgpu) => webgpu::measure(&binary, Some(baseline), &Peer::download()?, rounds)?,
                Some(_) => bail!("--baseline goes with no --only, or with --only wgpu"),
            });
        } else {
            for &part in Part::value_variants().iter().filter(|&&part| self.only.is_none_or(|only| only == part)) {
                rows.extend(part.measure(&binary, threads, rounds)?);
            }
        }
        println!("\n| Measure | halfbyte | Beside | Result |\n| --- | --- | --- | --- |");
        for Row { cells, met } in &rows {
            println!("| {}{} |", cells.join(" | "), if *met { "" } else { ", MISSED" });
        }
        ensure!(rows.iter().all(|row| row.met), "a target was missed");
        Ok(())
    }
}
