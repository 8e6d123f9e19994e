//! `cargo xtask bench`: halfbyte and llama.cpp take turns, so that a noisy machine slows both alike.

mod browser;
mod chart;
mod compare;
mod cpu;
mod growth;
mod ours;
mod peer;
mod quantizer;
mod report;
mod server;
mod webgpu;

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};

use crate::shell::build_release;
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
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Cpu,
    Growth,
    Wgpu,
    Wasm,
    Server,
    Soak,
    QuantizeQuality,
    QuantizeMemory,
}

impl Bench {
    pub fn run(&self) -> Result<()> {
        let threads = self.threads.map_or_else(std::thread::available_parallelism, Ok)?.get();
        let binary = build_release("halfbyte-cli")?.join("halfbyte");
        let peer = Peer::download()?;
        println!("{}, {threads} threads, median of {}", peer::processor("model name")?, self.rounds);
        let mut rows = Vec::new();
        let wanted = |part| self.only.is_none_or(|only| only == part);
        if wanted(Part::Cpu) {
            rows.extend(cpu::measure(&binary, &peer, threads, self.rounds.get())?);
        }
        if wanted(Part::Growth) {
            rows.extend(growth::measure(
                &cpu::ours(&binary, peer.awq_folder(cpu::SMALL.name)?, threads),
                self.rounds.get(),
            )?);
        }
        if wanted(Part::Wgpu) {
            rows.extend(webgpu::measure(&binary, &peer, self.rounds.get())?);
        }
        if wanted(Part::Wasm) {
            rows.extend(browser::measure(&binary, &peer, self.rounds.get())?);
        }
        if wanted(Part::Server) {
            rows.extend(server::race(&binary, &peer, threads, self.rounds.get())?);
        }
        if wanted(Part::Soak) {
            rows.extend(server::soak(&binary)?);
        }
        if wanted(Part::QuantizeQuality) {
            rows.extend(quantizer::quality(&binary)?);
        }
        if wanted(Part::QuantizeMemory) {
            rows.extend(quantizer::memory(&binary)?);
        }
        println!("\n| Measure | halfbyte | Beside | Result |\n| --- | --- | --- | --- |");
        for Row { cells, met } in &rows {
            println!("| {}{} |", cells.join(" | "), if *met { "" } else { ", MISSED" });
        }
        ensure!(rows.iter().all(|row| row.met), "a target was missed");
        Ok(())
    }
}
