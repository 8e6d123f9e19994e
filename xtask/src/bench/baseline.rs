//! This build beside another halfbyte binary, such as a release's, on the real AWQ model.

use std::path::Path;

use anyhow::{Result, ensure};

use super::cpu::ours;
use super::report::{Row, number, speed_row};
use crate::test::REAL_MODEL;

/// A change may cost this much, which is about what a shared machine's noise hides.
const MIN_RATIO: f64 = 0.97;

const STORY: &str = "Write a long story about a lighthouse keeper.";
const STORY_TOKENS: usize = 256;

pub fn measure(binary: &Path, baseline: &Path, threads: usize, rounds: usize) -> Result<Vec<Row>> {
    let programs = [binary, baseline].map(|binary| ours(binary, REAL_MODEL, threads));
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
    let story = |side: usize, flags: &str| {
        programs[side].answer(STORY, &format!("--ignore-eos --max-tokens {STORY_TOKENS} {flags}"))
    };
    ensure!(story(0, "--temperature 0")?.text == story(1, "--temperature 0")?.text, "the greedy answers differ");

    Ok(vec![
        race("decode", &|side| bench(side, "--runs 3 --prompt-tokens 1 --new-tokens 128", "decode_tokens_per_s"))?,
        race("512-token prompt", &|side| {
            bench(side, "--runs 3 --prompt-tokens 512 --new-tokens 0", "prompt_tokens_per_s")
        })?,
        race("a story with Qwen2.5's sampling", &|side| {
            let answer = story(side, "--temperature 0.7 --top-k 20 --top-p 0.8 --repetition-penalty 1.1 --seed 1")?;
            Ok((STORY_TOKENS - 1) as f64 / (answer.last_token_seconds - answer.first_token_seconds))
        })?,
    ])
}
