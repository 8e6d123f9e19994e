//! `cargo xtask bench`: halfbyte and llama.cpp take turns, so that a noisy machine slows both alike.

mod browser;
mod ours;
mod peer;
mod quantizer;
mod server;
mod webgpu;

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{build_release, command};
use ours::Ours;
use peer::Peer;

const PROMPT_TOKENS: usize = 512;
const NEW_TOKENS: usize = 128;

const LEAST_RATIO: f64 = 1.0;
const MOST_SECONDS_TO_FIRST_TOKEN: f64 = 1.0;
const WEIGHT_ALLOWANCE: f64 = 1.05;
const WORKING_ALLOWANCE_BYTES: f64 = 200e6;

#[derive(clap::Args)]
pub struct Bench {
    /// Threads for both programs [default: all]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Turns for each program; figures are their median
    #[arg(long, default_value = "7")]
    rounds: NonZeroUsize,
    /// Measure one part [default: all]
    #[arg(long)]
    only: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Cpu,
    Wgpu,
    Wasm,
    Server,
    Soak,
    QuantizeQuality,
    QuantizeMemory,
}

struct Subject {
    /// As `write_model.py` names them.
    shapes: &'static str,
    ours: Ours,
    head_weights: f64,
    times_start: bool,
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
            rows.extend(self.cpu(&binary, &peer, threads)?);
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

    fn cpu(&self, binary: &Path, peer: &Peer, threads: usize) -> Result<Vec<Row>> {
        let ours = |model, flags| Ours {
            binary: binary.into(),
            model,
            flags: format!("--backend cpu --threads {threads} {flags}"),
            environment: Vec::new(),
        };
        let subjects = [
            // Real weights, because how many tokens the screened head rescores depends on them.
            Subject {
                shapes: "SmolLM2-135M",
                ours: ours(peer::SMOLLM2.into(), "--quantize int4"),
                head_weights: 49_152.0 * 576.0,
                times_start: false,
            },
            Subject {
                shapes: "Qwen2.5-0.5B",
                ours: ours(peer.awq_folder("Qwen2.5-0.5B")?.into(), ""),
                head_weights: 151_936.0 * 896.0,
                times_start: true,
            },
        ];
        let mut rows = Vec::new();
        for subject in &subjects {
            eprintln!("measuring {}", subject.shapes);
            rows.extend(self.speeds(subject, peer, threads)?);
            rows.push(memory(subject)?);
            if subject.times_start {
                rows.push(self.start(subject)?);
            }
        }

        let kernels = subjects[1].ours.json("bench", "--runs 1 --prompt-tokens 1 --new-tokens 0")?["kernels"].take();
        println!("CPU kernels: {kernels}");
        Ok(rows)
    }

    fn speeds(&self, subject: &Subject, peer: &Peer, threads: usize) -> Result<Vec<Row>> {
        let (gguf, llama_bench) = (peer.q4_0(subject.shapes)?, peer.native("llama-bench")?);
        let theirs = |prompt_tokens, new_tokens| {
            peer::rates(&mut command(&llama_bench, &format!("-t {threads}")), &gguf, prompt_tokens, new_tokens)
        };
        race(subject.shapes, &subject.ours, theirs, [PROMPT_TOKENS, NEW_TOKENS], self.rounds.get(), LEAST_RATIO)
    }

    fn start(&self, subject: &Subject) -> Result<Row> {
        let once = |_| {
            Ok(subject.ours.answer("What is the capital of France?", "--max-tokens 8 --seed 1")?.first_token_seconds)
        };
        let seconds: Vec<f64> = (0..self.rounds.get()).map(once).collect::<Result<_>>()?;
        let share = median(&seconds) / MOST_SECONDS_TO_FIRST_TOKEN;
        let cells = [
            format!("{}, start to first token", subject.shapes),
            format!("{:.2} s ({})", median(&seconds), spread(&seconds, 2)),
            format!("limit {MOST_SECONDS_TO_FIRST_TOKEN} s"),
            format!("{:.0}% of it", 100.0 * share),
        ];
        Ok(Row { cells, met: share <= 1.0 })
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
        let (mut ours, mut plain, mut flash) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..rounds {
            ours.push(number(&halfbyte.json("bench", &flags)?, field)?);
            let [without, with] = peer(prompt_tokens, new_tokens)?;
            plain.push(without);
            flash.push(with);
        }
        let theirs = if median(&flash) > median(&plain) { flash } else { plain };
        Ok(speed_row(format!("{subject}, {work}"), &ours, ("llama.cpp", &theirs), least_ratio))
    });
    rows.collect()
}

fn speed_row(measure: String, ours: &[f64], (peer, theirs): (&str, &[f64]), least_ratio: f64) -> Row {
    let (ratio, decimals) = (median(ours) / median(theirs), if median(ours) < 30.0 { 2 } else { 0 });
    let [ours, theirs] =
        [ours, theirs].map(|rates| format!("{:.decimals$} tokens/s ({})", median(rates), spread(rates, decimals)));
    Row { cells: [measure, ours, format!("{peer} {theirs}"), format!("{ratio:.2}×")], met: ratio >= least_ratio }
}

fn memory(subject: &Subject) -> Result<Row> {
    let facts = subject.ours.json("inspect", "")?;
    // Each term is the least that it could be: the screening copy without its scales, the cache without its template.
    let weights = number(&facts, "weight_bytes")? + subject.head_weights / 2.0;
    let cache = number(&facts, "kv_bytes_per_token")? * (PROMPT_TOKENS + NEW_TOKENS) as f64;
    let limit = WEIGHT_ALLOWANCE * weights + cache + WORKING_ALLOWANCE_BYTES;
    let flags = format!("--max-tokens {NEW_TOKENS} --ignore-eos --seed 1");
    let peak = subject.ours.answer(&" word".repeat(PROMPT_TOKENS), &flags)?.peak_bytes as f64;
    let cells = [
        format!("{}, peak memory", subject.shapes),
        format!("{:.0} MB", peak / 1e6),
        format!("limit {:.0} MB", limit / 1e6),
        format!("{:.0}% of it", 100.0 * peak / limit),
    ];
    Ok(Row { cells, met: peak <= limit })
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
