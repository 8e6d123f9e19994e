//! Real weights and real sampling beside the peers. `llama-bench` samples nothing, so llama.cpp is `llama-server`, by its
//! own clock.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::onnx::Onnx;
use super::peer::Peer;
use super::race::Race;
use super::report::{Row, number};
use super::story::{AWQ_DEFAULT, GREEDY, PROMPT, QWEN, RealModel, TOKENS, TOP_P};
use crate::listening::Listening;
use crate::shell::command;

/// To llama.cpp: for the AWQ model, and for the one that is rounded as it loads.
const MIN_RATIOS: [f64; 2] = [2.0, 1.5];
/// The most that divides SmolLM2's widths.
pub const GROUP: usize = 64;
const CONTEXT: usize = 512;
/// This gives transformers' distribution. Top-k comes before the temperature, which changes nothing and saves a pass.
const SAMPLERS: &str = "penalties;top_k;temperature;top_p;min_p";

/// Each row, with its ratio to the faster peer.
pub fn race(binary: &Path, peer: &Peer, threads: usize, rounds: usize) -> Result<Vec<(Row, f64)>> {
    let llama_server = peer.native("llama-server")?;
    let [small, large] = RealModel::both(binary, peer, threads)?;
    let mut rows = Vec::new();
    let subjects = [(small, &[AWQ_DEFAULT, TOP_P, GREEDY][..]), (large, &[QWEN])];
    for ((model, samplings), min_ratio) in subjects.into_iter().zip(MIN_RATIOS) {
        let [dense, gguf] = peer.real(binary, model.source)?;
        let onnx = Onnx::build(model.name, &dense, GROUP, threads)?;
        let serve = |flash_attention: &str| {
            let flags = format!("-t {threads} -np 1 -c {CONTEXT} --samplers {SAMPLERS} -fa {flash_attention} -m");
            Listening::start(command(&llama_server, &flags).arg(&gguf))
        };
        let servers = [serve("off")?, serve("on")?];
        for sampling in samplings {
            let told = model.tell(sampling.flags, 0)?;
            let settings = &told["sampling"];
            let our_turn = |round| number(&model.tell(sampling.flags, round)?, "decode_tokens_per_s");
            let their_turn = |round| Ok([tell(&servers[0], settings, round)?, tell(&servers[1], settings, round)?]);
            let race = Race::run(rounds, our_turn, their_turn, Some((&onnx, &|round| onnx_work(&told, round))))?;
            rows.push(race.row(format!("{}, real, story, {}", model.name, sampling.name), min_ratio, false));
        }
    }
    Ok(rows)
}

/// As many tokens in and out as `halfbyte bench` reported, and the same sampling.
fn onnx_work(told: &Value, seed: usize) -> Value {
    let settings = &told["sampling"];
    let mut search = json!({ "do_sample": settings["temperature"] != 0.0, "random_seed": seed });
    for name in ["temperature", "top_k", "top_p", "repetition_penalty"] {
        search[name] = settings[name].clone();
    }
    json!({ "sequences": 1, "prompt_tokens": told["prompt_tokens"], "new_tokens": TOKENS, "search": search })
}

/// llama.cpp's decoding rate, with the `settings` that `halfbyte bench` reported.
fn tell(server: &Listening, settings: &Value, seed: usize) -> Result<f64> {
    let request = json!({
        "messages": [{ "role": "user", "content": PROMPT }],
        "max_tokens": TOKENS + 1,
        "ignore_eos": true,
        "seed": seed,
        "temperature": settings["temperature"],
        "top_k": settings["top_k"],
        "top_p": settings["top_p"],
        "min_p": settings["min_p"],
        "repeat_penalty": settings["repetition_penalty"],
        "repeat_last_n": CONTEXT,
    });
    let timings = &server.post("/v1/chat/completions", &request)?["timings"];
    ensure!(timings["predicted_n"] == TOKENS + 1, "llama-server did not write {} tokens: {timings}", TOKENS + 1);
    number(timings, "predicted_per_second")
}
