//! Decoding with drafts beside decoding without. The answers must be equal.

use std::path::Path;

use anyhow::{Result, ensure};

use super::compare::alternate;
use super::ours::Ours;
use super::peer::{SMOLLM2_135M, SMOLLM2_360M, pull};
use super::report::{Row, speed_row};
use super::story;

const TOKENS: usize = 160;
/// A draft model may slow decoding by 5% at most.
const MIN_DRAFT_RATIO: f64 = 0.95;

/// On an answer that quotes its prompt, and on one that has nothing to quote.
pub fn prompt_lookup(model: &str, ours: &Ours, rounds: usize) -> Result<Vec<Row>> {
    let code = include_str!("code_to_edit.txt").trim_end();
    let tasks = [
        ("editing code", format!("Repeat this code, but rename `bars` to `results`.\n\n```rust\n{code}\n```"), 0.0),
        ("a story", "Tell me a story about a lighthouse.".into(), 0.7),
    ];
    let plain = ours.with(["--no-speculation"]);
    let row = |(name, prompt, temperature): &(&str, String, f64)| {
        let [with, without] = rates([ours, &plain], prompt, TOKENS, *temperature, rounds)?;
        Ok(speed_row(format!("{model}, speculation, {name}"), &with, ("without", &without), 0.0))
    };
    tasks.iter().map(row).collect()
}

/// The real SmolLM2-135M drafts for the 360M. Both sides keep prompt lookup, as they do by default.
pub fn draft_model(binary: &Path, threads: usize, rounds: usize) -> Result<Vec<Row>> {
    let tasks = [
        ("prose", story::PROMPT, 24),
        // It ends just after the drafter has first caught up, which is the worst that can happen.
        ("prose", story::PROMPT, 72),
        ("prose", story::PROMPT, 400),
        ("code", "Write a Python class for a binary search tree, with methods to insert, find and delete.", 400),
        ("a list", "List twenty countries of Europe, each with its capital and its main language.", 400),
    ];
    let dense = Ours::on_cpu(binary, pull(binary, SMOLLM2_360M)?, threads);
    let draft = pull(binary, SMOLLM2_135M)?;
    let mut rows = Vec::new();
    for (format, plain) in [("dense", dense.clone()), ("int4", dense.with(["--quantize", "int4"]))] {
        let drafted = plain.with(["--draft-model".as_ref(), draft.as_os_str()]);
        for (name, prompt, tokens) in tasks {
            let [with, without] = rates([&drafted, &plain], prompt, tokens, 0.0, rounds)?;
            let measure = format!("SmolLM2-360M, real, {format}, the 135M drafting, {name}, {tokens} tokens");
            rows.push(speed_row(measure, &with, ("without", &without), MIN_DRAFT_RATIO));
        }
    }
    Ok(rows)
}

/// Each setup's decoding rates in `halfbyte run`.
fn rates(setups: [&Ours; 2], prompt: &str, tokens: usize, temperature: f64, rounds: usize) -> Result<[Vec<f64>; 2]> {
    let flags = format!("--max-tokens {tokens} --ignore-eos --seed 1 --temperature {temperature}");
    let mut first_text = None;
    alternate(setups, rounds, |ours| {
        let answer = ours.answer(prompt, &flags)?;
        let expected = first_text.get_or_insert_with(|| answer.text.clone());
        ensure!(answer.text == *expected, "speculation changed the answer to {prompt:?}");
        Ok((tokens - 1) as f64 / (answer.last_token_seconds - answer.first_token_seconds))
    })
}
