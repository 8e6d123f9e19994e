//! The npm package's wasm SIMD kernels beside wllama, in one browser and on one thread each.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::peer::{Peer, SMOLLM2_135M};
use super::report::{Row, number, speed_row};
use crate::shell::{Checked, command};
use crate::{browsers, web};

/// Few tokens, because wllama takes a tenth of a second over each.
const PROMPT_TOKENS: usize = 32;
const NEW_TOKENS: usize = 32;
const MIN_DECODE_RATIO: f64 = 1.2;
const MIN_PROMPT_RATIO: f64 = 1.0;

pub fn measure(binary: &Path, peer: &Peer, rounds: usize) -> Result<Vec<Row>> {
    web::package()?;
    browsers::install_chromium()?;
    let mut race = command("node", &format!("web/bench/wllama.js {rounds} {PROMPT_TOKENS} {NEW_TOKENS}"));
    let report: Value = serde_json::from_str(&race.args(peer.smollm2(binary, SMOLLM2_135M)?).read()?)?;
    println!("Browser: {}", report["browser"]);
    let rates = |program: &str, work: &str| -> Result<Vec<f64>> {
        report[program].as_array().context("no rounds")?.iter().map(|round| number(round, work)).collect()
    };
    let works = [
        ("decode", format!("decode {NEW_TOKENS}"), MIN_DECODE_RATIO),
        ("prompt", format!("{PROMPT_TOKENS}-token prompt"), MIN_PROMPT_RATIO),
    ];
    let mut rows = Vec::new();
    for (work, words, min_ratio) in works {
        let ours = rates("halfbyte", work)?;
        let theirs = rates("wllama", work)?;
        rows.push(speed_row(format!("SmolLM2-135M in wasm, {words}"), &ours, ("wllama", &theirs), min_ratio));
    }
    Ok(rows)
}
