//! The npm package's CPU backend beside the release's and wllama, in one browser.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::peer::{Peer, SMOLLM2_135M};
use super::report::{Row, number, speed_row};
use crate::shell::{Checked, command};
use crate::{browsers, web};

const PROMPT_TOKENS: usize = 32;
const NEW_TOKENS: usize = 32;
/// Decoding on two threads, over the release's on its one.
const MIN_RELEASE_RATIO: f64 = 1.5;
const MIN_DECODE_RATIO: f64 = 1.2;
const MIN_PROMPT_RATIO: f64 = 1.0;

pub fn measure(binary: &Path, peer: &Peer, rounds: usize) -> Result<Vec<Row>> {
    web::package()?;
    browsers::install_chromium()?;
    let mut race = command("node", &format!("web/bench/race.js {rounds} {PROMPT_TOKENS} {NEW_TOKENS}"));
    let report: Value =
        serde_json::from_str(&race.args(peer.real(binary, SMOLLM2_135M)?).arg(super::release::package()?).read()?)?;
    println!("Browser: {}, where halfbyte and its release ran on {}", report["browser"], report["devices"]);
    let rates = |program: &str, work: &str| -> Result<Vec<f64>> {
        report["rates"][program].as_array().context("no rounds")?.iter().map(|round| number(round, work)).collect()
    };
    let works = [
        ("decode", format!("decode {NEW_TOKENS}"), MIN_DECODE_RATIO, MIN_RELEASE_RATIO),
        ("prompt", format!("{PROMPT_TOKENS}-token prompt"), MIN_PROMPT_RATIO, MIN_PROMPT_RATIO),
    ];
    let mut rows = Vec::new();
    for (work, words, min_ratio, min_release_ratio) in works {
        let measure = |threads: usize| format!("SmolLM2-135M in wasm, {threads}-thread {words}");
        let release = ("the release", &rates("release", work)?[..]);
        rows.push(speed_row(measure(2), &rates("halfbyte 2", work)?, release, min_release_ratio));
        for threads in [2, 1] {
            let ours = rates(&format!("halfbyte {threads}"), work)?;
            let theirs = rates(&format!("wllama {threads}"), work)?;
            rows.push(speed_row(measure(threads), &ours, ("wllama", &theirs), min_ratio));
        }
    }
    Ok(rows)
}
