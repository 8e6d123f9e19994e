//! The WebGPU backend beside llama.cpp's Vulkan backend, on one adapter: a real GPU if there is one, or else lavapipe.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::compare::compare;
use super::cpu::{NEW_TOKENS, PROMPT_TOKENS};
use super::ours::Ours;
use super::peer::{self, Peer};
use super::report::Row;
use crate::lavapipe;
use crate::shell::{Checked, command};

const SHAPES: &str = "Qwen2.5-0.5B";
const MIN_RATIO_ON_HARDWARE: f64 = 1.0;
/// On lavapipe each program takes about a second over a token.
const SOFTWARE_TOKENS: [usize; 2] = [16, 16];

/// With a `baseline` binary, that takes its turn in each round too.
pub fn measure(binary: &Path, baseline: Option<&Path>, peer: &Peer, rounds: usize) -> Result<Vec<Row>> {
    let llama_bench = peer::packaged("llama-bench")?;
    let report: Value = serde_json::from_str(&command(binary, "doctor --json").read()?)?;
    let mut devices = report["devices"].as_array().context("doctor listed no devices")?.iter();
    let on_hardware = devices.any(|device| device["backend"] == "wgpu" && device["software"] == false);
    let mut environment = if on_hardware { Vec::new() } else { lavapipe::environment()? };
    // llama.cpp passes over a software adapter unless it is named.
    if !on_hardware {
        environment.push(("GGML_VK_VISIBLE_DEVICES", "0".into()));
    }

    let gguf = peer.q4_0(SHAPES)?;
    let model = peer.awq_folder(SHAPES)?;
    let theirs = || {
        let mut command = command(&llama_bench, "-ngl 99 -dev Vulkan0");
        command.envs(environment.clone());
        command
    };
    let adapter = adapter_in_log(theirs(), &gguf)?;
    println!("WebGPU adapter: {adapter}");
    // llama.cpp spells the adapter its own way, so it is named by its longest word.
    let word = adapter.split(' ').max_by_key(|word| word.len()).unwrap_or_default();
    let on_adapter = |binary: &Path| Ours {
        binary: binary.into(),
        model: model.clone().into(),
        flags: vec!["--device".into(), word.into()],
        environment: environment.clone(),
    };
    let ours = on_adapter(binary);
    let baseline = baseline.map(on_adapter);

    let their_rates = |prompt, new| peer::rates(&mut theirs(), &gguf, prompt, new);
    if on_hardware {
        let tokens = [PROMPT_TOKENS, NEW_TOKENS];
        compare(
            &format!("{SHAPES} on WebGPU"),
            (&ours, baseline.as_ref()),
            their_rates,
            tokens,
            rounds,
            [MIN_RATIO_ON_HARDWARE; 2],
        )
    } else {
        compare(
            &format!("{SHAPES} on a software adapter"),
            (&ours, baseline.as_ref()),
            their_rates,
            SOFTWARE_TOKENS,
            rounds,
            [0.0; 2],
        )
    }
}

/// The adapter's name, once llama.cpp's own log shows that every layer went to it.
fn adapter_in_log(mut llama_bench: Command, gguf: &Path) -> Result<String> {
    let output = llama_bench.args("-v -r 1 -p 0 -n 1 -m".split(' ')).arg(gguf).output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    let after = |words: &str| log.lines().find_map(|line| Some(line.split_once(words)?.1));
    let layers = after("offloaded ").and_then(|rest| rest.split(' ').next()?.split_once('/'));
    let is_fully_offloaded = layers.is_some_and(|(offloaded, all)| offloaded == all);
    ensure!(output.status.success() && is_fully_offloaded, "llama.cpp did not use Vulkan:\n{log}");
    let adapter = after("using device Vulkan0 (").and_then(|rest| rest.split(['(', ')']).next());
    Ok(adapter.with_context(|| format!("llama.cpp named no adapter:\n{log}"))?.trim().to_owned())
}
