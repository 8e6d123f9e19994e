//! Real weights and real sampling beside llama.cpp. `llama-bench` samples nothing, so the peer is `llama-server`, by its
//! own clock.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::compare::take_turns;
use super::peer::Peer;
use super::report::{Row, median, number, speed_row};
use super::story::{AWQ_DEFAULT, GREEDY, PROMPT, QWEN, RealModel, TOKENS, TOP_P};
use crate::listening::Listening;
use crate::shell::command;

const MIN_RATIO: f64 = 1.5;
const CONTEXT: usize = 512;
/// This gives transformers' distribution. Top-k comes before the temperature, which changes nothing and saves a pass.
const SAMPLERS: &str = "penalties;top_k;temperature;top_p;min_p";

/// Each row, with its ratio to llama.cpp.
pub fn race(binary: &Path, peer: &Peer, threads: usize, rounds: usize) -> Result<Vec<(Row, f64)>> {
    let llama_server = peer.native("llama-server")?;
    let [small, large] = RealModel::both(binary, peer, threads)?;
    let mut rows = Vec::new();
    for (model, samplings) in [(small, &[AWQ_DEFAULT, TOP_P, GREEDY][..]), (large, &[QWEN])] {
        let [_, gguf] = peer.real(binary, model.source)?;
        let serve = |flash_attention: &str| {
            let flags = format!("-t {threads} -np 1 -c {CONTEXT} --samplers {SAMPLERS} -fa {flash_attention} -m");
            Listening::start(command(&llama_server, &flags).arg(&gguf))
        };
        let servers = [serve("off")?, serve("on")?];
        for sampling in samplings {
            let settings = model.tell(sampling.flags, 0)?["sampling"].take();
            let our_turn = |round| number(&model.tell(sampling.flags, round)?, "decode_tokens_per_s");
            let their_turn = |round| Ok([tell(&servers[0], &settings, round)?, tell(&servers[1], &settings, round)?]);
            let [ours, theirs] = take_turns(rounds, our_turn, their_turn)?;
            let name = format!("{}, real, story, {}", model.name, sampling.name);
            rows.push((speed_row(name, &ours, ("llama.cpp", &theirs), MIN_RATIO), median(&ours) / median(&theirs)));
        }
    }
    Ok(rows)
}

/// The peer's decoding rate, with the `settings` that `halfbyte bench` reported.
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
