//! The work that real-weight rows share: a story, which has flatter distributions than code or answers.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::ours::Ours;
use super::peer::{Peer, SMOLLM2_135M, SMOLLM2_360M};
use crate::test::REAL_MODEL;

pub const PROMPT: &str = "Write a long story about a lighthouse keeper.";
pub const TOKENS: usize = 300;

/// A kind of sampling, as flags for `run` and `bench`.
#[derive(Clone, Copy, PartialEq)]
pub struct Sampling {
    pub name: &'static str,
    pub flags: &'static str,
}

pub const GREEDY: Sampling = Sampling { name: "greedy", flags: "--temperature 0" };
/// No flags: what the AWQ folder's `generation_config.json` asks for.
pub const AWQ_DEFAULT: Sampling = Sampling { name: "default sampling (top-k 50)", flags: "" };
pub const TOP_K: Sampling = Sampling { name: "top-k 50", flags: "--temperature 1 --top-k 50" };
pub const QWEN: Sampling =
    Sampling { name: "Qwen2.5's sampling", flags: "--temperature 0.7 --top-k 20 --top-p 0.8 --repetition-penalty 1.1" };
pub const TOP_P: Sampling = Sampling { name: "top-p 0.9", flags: "--temperature 1 --top-k 0 --top-p 0.9" };
pub const UNTRUNCATED: Sampling = Sampling { name: "no truncation", flags: "--temperature 1 --top-k 0" };
/// So flat that the screen cannot pay.
pub const HOT: Sampling =
    Sampling { name: "top-p 0.9 at temperature 2", flags: "--temperature 2 --top-k 0 --top-p 0.9" };

/// A model with its real weights in int4.
pub struct RealModel {
    pub name: &'static str,
    /// The dense model on the hub.
    pub source: &'static str,
    pub ours: Ours,
}

impl RealModel {
    /// SmolLM2-135M in AWQ, and SmolLM2-360M rounded as it loads.
    pub fn both(binary: &Path, peer: &Peer, threads: usize) -> Result<[Self; 2]> {
        let [dense, _] = peer.real(binary, SMOLLM2_360M)?;
        let rounded = Ours::on_cpu(binary, dense, threads).with(["--quantize", "int4"]);
        Ok([
            Self { name: "SmolLM2-135M", source: SMOLLM2_135M, ours: Ours::on_cpu(binary, REAL_MODEL, threads) },
            Self { name: "SmolLM2-360M", source: SMOLLM2_360M, ours: rounded },
        ])
    }

    /// What `halfbyte bench` reports of one story.
    pub fn tell(&self, flags: &str, seed: usize) -> Result<Value> {
        self.ours.bench_prompt(PROMPT, &format!("--runs 1 --new-tokens {TOKENS} --seed {seed} {flags}"))
    }
}
