//! What a LoRA adapter costs in decoding on the CPU, beside the same model loaded with none.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, ensure};

use super::compare::alternate;
use super::cpu::{NEW_TOKENS, SMALL};
use super::ours::Ours;
use super::peer::Peer;
use super::report::{Row, median, number, speed_row};
use super::story::PROMPT;

/// The share by which a token's time may grow.
const MAX_COST: f64 = 0.15;

pub fn measure(binary: &Path, peer: &Peer, threads: usize, rounds: usize) -> Result<Vec<Row>> {
    let base = Ours::on_cpu(binary, peer.awq_folder(SMALL.name)?, threads);
    let mut named = OsString::from("random=");
    named.push(peer.adapter(SMALL.name)?);
    let adapted = base.with(["--adapters".into(), named]);
    let answer = |ours: &Ours| anyhow::Ok(ours.answer(PROMPT, "--max-tokens 16 --temperature 0")?.text);
    ensure!(answer(&adapted)? != answer(&base)?, "the adapter changed nothing");

    let flags = format!("--runs 1 --prompt-tokens 1 --new-tokens {NEW_TOKENS}");
    let rate = |ours: &Ours| number(&ours.json("bench", &flags)?, "decode_tokens_per_s");
    let [with, without] = alternate([&adapted, &base], rounds, rate)?;
    let measure = format!("{}, random, decode {NEW_TOKENS} with an adapter of rank 16", SMALL.name);
    let mut row = speed_row(measure, &with, ("without", &without), (1.0 + MAX_COST).recip());
    row.cells[3] += &format!("; {:+.0}% time", 100.0 * (median(&without) / median(&with) - 1.0));
    Ok(vec![row])
}
