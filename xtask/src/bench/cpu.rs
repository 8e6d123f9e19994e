//! The CPU backend beside llama.cpp and ONNX Runtime, and beside what the machine can do at best.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::compare::alternate;
use super::onnx::Onnx;
use super::ours::Ours;
use super::peer::{self, Peer, SMOLLM2_135M};
use super::race::Race;
use super::report::{Row, median, number, speed_row, spread};
use super::{chart, real, release, speculation};
use crate::shell::command;
use crate::test::REAL_MODEL;

const CHART: &str = "docs/performance.svg";
pub const PROMPT_TOKENS: usize = 512;
const LONG_PROMPT_TOKENS: usize = 4096;
pub const NEW_TOKENS: usize = 128;

/// A case that misses its ratio to llama.cpp still passes at this share of the machine's peak bandwidth or compute.
const MIN_BANDWIDTH_SHARE: f64 = 0.9;
const MIN_COMPUTE_SHARE: f64 = 0.8;
const MAX_SECONDS_TO_FIRST_TOKEN: f64 = 0.3;
/// For the long prompt.
const MIN_RATIO_TO_RELEASE: f64 = 1.3;
const WEIGHT_ALLOWANCE: f64 = 1.05;
const WORKING_ALLOWANCE_BYTES: f64 = 200e6;

pub struct Shapes {
    /// The model's name in `write_model.py`.
    pub name: &'static str,
    /// Whether its weights are real or random.
    weights: &'static str,
    /// The weights that every token is multiplied by.
    pub layer_weights: f64,
    pub head_weights: f64,
}

pub const SMALL: Shapes =
    Shapes { name: "Qwen2.5-0.5B", weights: "random", layer_weights: 357_826_560.0, head_weights: 151_936.0 * 896.0 };
const LARGE: Shapes =
    Shapes { name: "Qwen2.5-7B", weights: "random", layer_weights: 6_525_288_448.0, head_weights: 152_064.0 * 3584.0 };
const REAL: Shapes =
    Shapes { name: "SmolLM2-135M", weights: "real", layer_weights: 106_168_320.0, head_weights: 49_152.0 * 576.0 };

#[derive(Clone, Copy)]
enum Work {
    Decode { depth: usize, tokens: usize },
    Prompt { tokens: usize },
    Batch { sequences: usize, tokens: usize },
}

pub fn measure(binary: &Path, peer: &Peer, threads: usize, rounds: usize) -> Result<Vec<Row>> {
    let small = Ours::on_cpu(binary, peer.awq_folder(SMALL.name)?, threads);
    let real = Ours::on_cpu(binary, REAL_MODEL, threads);
    let large = Ours::on_cpu(binary, peer.awq_folder(LARGE.name)?, threads);
    let kernels = small.json("bench", "--runs 1 --prompt-tokens 1 --new-tokens 0")?["kernels"].take();
    println!("CPU kernels: {kernels}");

    let prompt = Work::Prompt { tokens: PROMPT_TOKENS };
    // Each with its least ratio to llama.cpp.
    let on_small = [
        (Work::Decode { depth: 0, tokens: NEW_TOKENS }, 2.0),
        (Work::Decode { depth: LONG_PROMPT_TOKENS, tokens: 64 }, 3.2),
        (prompt, 3.0),
        (Work::Prompt { tokens: LONG_PROMPT_TOKENS }, 1.0),
        (Work::Batch { sequences: 16, tokens: 32 }, 3.3),
    ];
    let on_large = [(Work::Decode { depth: 0, tokens: 24 }, 1.1), (prompt, 2.0)];
    let [real_dense, real_gguf] = peer.real(binary, SMOLLM2_135M)?;
    let small_onnx = Onnx::build(SMALL.name, &peer.dense_folder(SMALL.name)?, 128, threads)?;
    let real_onnx = Onnx::build(REAL.name, &real_dense, real::GROUP, threads)?;
    // ONNX Runtime's builder holds a model in f32, which for the 7B is more memory than the benchmark may ask for.
    let subjects = [
        (SMALL, &small, peer.q4_0(SMALL.name)?, Some(&small_onnx), &on_small[..]),
        (LARGE, &large, peer.q4_0(LARGE.name)?, None, &on_large),
        (REAL, &real, real_gguf, Some(&real_onnx), &[(prompt, 3.0)]),
    ];
    let programs = [peer.native("llama-bench")?, peer.native("llama-batched-bench")?];
    let released = Ours { binary: release::binary()?, ..small.clone() };
    let mut races = real::race(binary, peer, threads, rounds)?;
    for &(ref shapes, ours, ref gguf, onnx, works) in &subjects {
        let programs = programs.each_ref().map(|path| &**path);
        let comparison = Comparison { shapes, ours, gguf, onnx, programs, threads, rounds };
        for &(work, min_ratio) in works {
            let (row, ratio) = comparison.run(work, min_ratio)?;
            eprintln!("{}", row.cells.join(" | "));
            races.push((row, ratio));
        }
    }
    let bars = Vec::from_iter(races.iter().map(|(row, ratio)| (row.cells[0].clone(), *ratio)));
    let mut rows = Vec::from_iter(races.into_iter().map(|(row, _)| row));
    std::fs::write(CHART, chart::draw(&bars, &format!("{}, {threads} threads", peer::processor("model name")?)))?;
    rows.push(beside_release(&small, &released, rounds)?);
    rows.extend([memory(&SMALL, &small)?, memory(&REAL, &real)?, time_to_first_token(&small, rounds)?]);
    rows.extend(speculation::prompt_lookup(REAL.name, &real, rounds)?);
    Ok(rows)
}

struct Comparison<'a> {
    shapes: &'a Shapes,
    ours: &'a Ours,
    gguf: &'a Path,
    onnx: Option<&'a Onnx>,
    /// `llama-bench` and `llama-batched-bench`.
    programs: [&'a Path; 2],
    threads: usize,
    rounds: usize,
}

impl Comparison<'_> {
    /// The programs take turns, and the machine's peaks are measured in each of ours.
    fn run(&self, work: Work, min_ratio: f64) -> Result<(Row, f64)> {
        let (name, [prompt_tokens, new_tokens, sequences]) = match work {
            Work::Decode { depth: 0, tokens } => ("decode".into(), [1, tokens, 1]),
            Work::Decode { depth, tokens } => (format!("decode at depth {depth}"), [depth, tokens, 1]),
            Work::Prompt { tokens } => (format!("{tokens}-token prompt"), [tokens, 0, 1]),
            Work::Batch { sequences, tokens } => (format!("{sequences} sequences"), [tokens, tokens, sequences]),
        };
        let flags =
            format!("--peaks --runs 1 --prompt-tokens {prompt_tokens} --new-tokens {new_tokens} --batch {sequences}");
        let kv_bytes =
            number(&self.ours.json("inspect", "")?, "kv_bytes_per_token")? * (prompt_tokens + new_tokens / 2) as f64;
        let mut shares = Vec::new();
        let mut peaks = Vec::new();
        let is_memory_bound = matches!(work, Work::Decode { .. });
        let our_turn = |_| {
            let found = self.ours.json("bench", &flags)?;
            let rate = number(&found, if new_tokens == 0 { "prompt_tokens_per_s" } else { "decode_tokens_per_s" })?;
            let need = match work {
                Work::Decode { .. } => number(&found, "bytes_per_token")? + kv_bytes,
                Work::Prompt { .. } => self.shapes.layer_weights,
                Work::Batch { .. } => self.shapes.layer_weights + self.shapes.head_weights,
            };
            let peak =
                number(&found["peaks"], if is_memory_bound { "bytes_per_second" } else { "multiplies_per_second" })?;
            shares.push(rate * need / peak);
            peaks.push(peak);
            Ok(rate)
        };
        let onnx_work = |_| json!({ "sequences": sequences, "prompt_tokens": prompt_tokens, "new_tokens": new_tokens });
        let onnx = self.onnx.map(|onnx| (onnx, &onnx_work as _));
        let race = Race::run(self.rounds, our_turn, |_| self.theirs(work), onnx)?;
        let share = median(&shares);
        let unit = if is_memory_bound { "GB/s" } else { "G multiplies/s" };
        let min_share = if is_memory_bound { MIN_BANDWIDTH_SHARE } else { MIN_COMPUTE_SHARE };
        let measure = format!("{}, {}, {name}", self.shapes.name, self.shapes.weights);
        let (mut row, ratio) = race.row(measure, min_ratio, share >= min_share);
        row.cells[3] += &format!("; {:.0}% of {:.0} {unit}", 100.0 * share, median(&peaks) / 1e9);
        Ok((row, ratio))
    }

    fn theirs(&self, work: Work) -> Result<[f64; 2]> {
        let program =
            |index: usize, flags: &str| command(self.programs[index], &format!("-t {} {flags}", self.threads));
        match work {
            Work::Decode { depth, tokens } => {
                peer::rates(&mut program(0, &format!("-d {depth}")), self.gguf, 0, tokens)
            }
            // A long run's warm-up would take as long again, and it needs none.
            Work::Prompt { tokens } if self.shapes.layer_weights * tokens as f64 > 1e12 => {
                peer::rates(&mut program(0, "--no-warmup"), self.gguf, tokens, 0)
            }
            Work::Prompt { tokens } => peer::rates(&mut program(0, ""), self.gguf, tokens, 0),
            Work::Batch { sequences, tokens } => peer::batch_rates(|| program(1, ""), self.gguf, sequences, tokens),
        }
    }
}

fn beside_release(ours: &Ours, released: &Ours, rounds: usize) -> Result<Row> {
    let flags = format!("--runs 1 --prompt-tokens {LONG_PROMPT_TOKENS} --new-tokens 0");
    let rate = |program: &Ours| number(&program.json("bench", &flags)?, "prompt_tokens_per_s");
    let [ours, theirs] = alternate([ours, released], rounds, rate)?;
    let measure = format!("{}, random, {LONG_PROMPT_TOKENS}-token prompt", SMALL.name);
    Ok(speed_row(measure, &ours, ("the release", &theirs), MIN_RATIO_TO_RELEASE))
}

fn time_to_first_token(ours: &Ours, rounds: usize) -> Result<Row> {
    let once = |_| Ok(ours.answer("What is the capital of France?", "--max-tokens 8 --seed 1")?.first_token_seconds);
    let seconds: Vec<f64> = (0..rounds).map(once).collect::<Result<_>>()?;
    let share = median(&seconds) / MAX_SECONDS_TO_FIRST_TOKEN;
    let cells = [
        format!("{}, start to first token", SMALL.name),
        format!("{:.2} s ({})", median(&seconds), spread(&seconds, 2)),
        format!("limit {MAX_SECONDS_TO_FIRST_TOKEN} s"),
        format!("{:.0}% of it", 100.0 * share),
    ];
    Ok(Row { cells, met: share <= 1.0 })
}

fn memory(shapes: &Shapes, ours: &Ours) -> Result<Row> {
    let facts = ours.json("inspect", "")?;
    // Each term is the least that it could be: the screening copy without its scales, the cache without its template.
    let weights = number(&facts, "weight_bytes")? + shapes.head_weights / 2.0;
    let cache = number(&facts, "kv_bytes_per_token")? * (PROMPT_TOKENS + NEW_TOKENS) as f64;
    let limit = WEIGHT_ALLOWANCE * weights + cache + WORKING_ALLOWANCE_BYTES;
    let flags = format!("--max-tokens {NEW_TOKENS} --ignore-eos --seed 1");
    let peak = ours.answer(&" word".repeat(PROMPT_TOKENS), &flags)?.peak_bytes as f64;
    let cells = [
        format!("{}, peak memory", shapes.name),
        format!("{:.0} MB", peak / 1e6),
        format!("limit {:.0} MB", limit / 1e6),
        format!("{:.0}% of it", 100.0 * peak / limit),
    ];
    Ok(Row { cells, met: peak <= limit })
}
