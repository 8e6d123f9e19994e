//! Experts and gated DeltaNet on the CPU, beside llama.cpp's Q4_0.

use std::path::Path;

use anyhow::Result;

use super::compare::compare;
use super::cpu::{NEW_TOKENS, PROMPT_TOKENS};
use super::ours::Ours;
use super::peer::{self, Peer};
use super::report::Row;
use crate::shell::command;

const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";
/// For prompts, and for decoding.
const MIN_RATIOS: [f64; 2] = [2.0, 1.4];

pub fn measure(binary: &Path, peer: &Peer, threads: usize, rounds: usize) -> Result<Vec<Row>> {
    let llama_bench = peer.native("llama-bench")?;
    let subjects = [
        ("Qwen3.5-0.8B, random", peer.qwen3_5()?, &[][..]),
        ("Granite 3.1 1B-A400M, real", peer.real(binary, GRANITE)?, &["--quantize", "int4"]),
    ];
    let mut rows = Vec::new();
    for (subject, [folder, gguf], flags) in subjects {
        let ours = Ours::on_cpu(binary, folder, threads).with(flags);
        let theirs = |prompt_tokens, new_tokens| {
            peer::rates(&mut command(&llama_bench, &format!("-t {threads}")), &gguf, prompt_tokens, new_tokens)
        };
        rows.extend(compare(subject, (&ours, None), theirs, [PROMPT_TOKENS, NEW_TOKENS], rounds, MIN_RATIOS)?);
    }
    Ok(rows)
}
