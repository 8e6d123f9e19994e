//! This build beside another halfbyte binary, such as a release's, on the real AWQ model.

use std::path::Path;

use anyhow::{Result, ensure};

use super::ours::Ours;
use super::report::{Row, number, speed_row};
use super::story::{GREEDY, HOT, PROMPT, QWEN, Sampling, TOKENS, TOP_K, TOP_P, UNTRUNCATED};
use crate::test::REAL_MODEL;

/// A change may cost this much, which is about what a shared machine's noise hides.
const MIN_RATIO: f64 = 0.97;

pub fn measure(binary: &Path, baseline: &Path, threads: usize, rounds: usize) -> Result<Vec<Row>> {
    let programs = [binary, baseline].map(|binary| Ours::on_cpu(binary, REAL_MODEL, threads));
    // The two go first in turn, so that neither always follows the other's use of the caches.
    let race = |name: &str, rate: &dyn Fn(usize) -> Result<f64>| -> Result<Row> {
        let mut rates = [Vec::new(), Vec::new()];
        for round in 0..rounds {
            for side in [round % 2, 1 - round % 2] {
                rates[side].push(rate(side)?);
            }
        }
        Ok(speed_row(format!("SmolLM2-135M, {name}"), &rates[0], ("baseline", &rates[1]), MIN_RATIO))
    };
    let bench = |side: usize, flags: &str, field: &str| number(&programs[side].json("bench", flags)?, field);
    let story = |program: &Ours, sampling: Sampling| {
        program.answer(PROMPT, &format!("--ignore-eos --max-tokens {TOKENS} --seed 1 {}", sampling.flags))
    };
    // The x86 kernels' rounding may change between versions, and a story with it.
    let [ours, theirs] = programs.each_ref().map(|program| program.with(["--cpu-kernels", "portable"]));
    for sampling in [GREEDY, TOP_K, QWEN, TOP_P, UNTRUNCATED, HOT] {
        ensure!(
            story(&ours, sampling)?.text == story(&theirs, sampling)?.text,
            "the answers differ with {}",
            sampling.name
        );
    }

    let mut rows = vec![
        race("decode", &|side| bench(side, "--runs 3 --prompt-tokens 1 --new-tokens 128", "decode_tokens_per_s"))?,
        race("512-token prompt", &|side| {
            bench(side, "--runs 3 --prompt-tokens 512 --new-tokens 0", "prompt_tokens_per_s")
        })?,
    ];
    // Stories that differ repeat themselves by different amounts, and prompt lookup would reward that.
    let without_drafts = programs.each_ref().map(|program| program.with(["--no-speculation"]));
    for sampling in [GREEDY, TOP_K, UNTRUNCATED, HOT] {
        rows.push(race(&format!("story, {}", sampling.name), &|side| {
            let answer = story(&without_drafts[side], sampling)?;
            Ok((TOKENS - 1) as f64 / (answer.last_token_seconds - answer.first_token_seconds))
        })?);
    }
    Ok(rows)
}
