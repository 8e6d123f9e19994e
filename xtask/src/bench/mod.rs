//! `cargo xtask bench`: halfbyte and llama.cpp take turns, so that a noisy machine slows both alike.

mod browser;
mod chart;
mod cpu;
mod growth;
mod ours;
mod peer;
mod quantizer;
mod server;
mod webgpu;

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::build_release;
use ours::Ours;
use peer::Peer;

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

struct Row {
    cells: [String; 4],
    met: bool,
}

impl Bench {
    pub fn run(&self) -> Result<()> {
        let threads = self.threads.map_or_else(std::thread::available_parallelism, Ok)?.get();
        let (binary, peer) = (build_release("halfbyte-cli")?.join("halfbyte"), Peer::download()?);
        println!("{}, {threads} threads, median of {}", peer::processor("model name")?, self.rounds);
        let (mut rows, wanted) = (Vec::new(), |part| self.only.is_none_or(|only| only == part));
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

/// Decoding and a prompt, with the two programs taking turns.
fn race(
    subject: &str,
    halfbyte: &Ours,
    peer: impl Fn(usize, usize) -> Result<[f64; 2]>,
    [prompt_tokens, new_tokens]: [usize; 2],
    rounds: usize,
    least_ratio: f64,
) -> Result<Vec<Row>> {
    let works = [
        (format!("decode {new_tokens}"), 0, new_tokens, "decode_tokens_per_s"),
        (format!("{prompt_tokens}-token prompt"), prompt_tokens, 0, "prompt_tokens_per_s"),
    ];
    let rows = works.into_iter().map(|(work, prompt_tokens, new_tokens, field)| {
        let flags = format!("--runs 1 --prompt-tokens {} --new-tokens {new_tokens}", prompt_tokens.max(1));
        let ours = || number(&halfbyte.json("bench", &flags)?, field);
        let [ours, theirs] = take_turns(rounds, ours, || peer(prompt_tokens, new_tokens))?;
        Ok(speed_row(format!("{subject}, {work}"), &ours, ("llama.cpp", &theirs), least_ratio))
    });
    rows.collect()
}

/// Our rates, and the peer's with flash attention off or on, whichever has the better median.
fn take_turns(
    rounds: usize,
    mut ours: impl FnMut() -> Result<f64>,
    theirs: impl Fn() -> Result<[f64; 2]>,
) -> Result<[Vec<f64>; 2]> {
    let (mut rates, mut plain, mut flash) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..rounds {
        rates.push(ours()?);
        let [without, with] = theirs()?;
        plain.push(without);
        flash.push(with);
    }
    Ok([rates, if median(&flash) > median(&plain) { flash } else { plain }])
}

fn speed_row(measure: String, ours: &[f64], (peer, theirs): (&str, &[f64]), least_ratio: f64) -> Row {
    let (ratio, decimals) = (median(ours) / median(theirs), if median(ours) < 30.0 { 2 } else { 0 });
    let [ours, theirs] =
        [ours, theirs].map(|rates| format!("{:.decimals$} tokens/s ({})", median(rates), spread(rates, decimals)));
    Row { cells: [measure, ours, format!("{peer} {theirs}"), format!("{ratio:.2}×")], met: ratio >= least_ratio }
}

fn number(object: &Value, field: &str) -> Result<f64> {
    object[field].as_f64().with_context(|| format!("no `{field}` in {object}"))
}

fn sorted(samples: &[f64]) -> Vec<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

fn median(samples: &[f64]) -> f64 {
    let sorted = sorted(samples);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

fn spread(samples: &[f64], decimals: usize) -> String {
    let sorted = sorted(samples);
    format!("{:.decimals$}–{:.decimals$}", sorted[0], sorted[sorted.len() - 1])
}
