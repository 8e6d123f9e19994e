//! `halfbyte serve` beside `llama-server`, and a soak.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::peer::Peer;
use super::report::{Row, median, number, speed_row, spread};
use crate::listening::Listening;
use crate::shell::{Checked, command};

const MIN_RATIO: f64 = 1.3;
/// What the allocator may still add after the first fifth of a soak. A leak of 300 bytes a request is more.
const MAX_GROWTH_BYTES: f64 = 2e6;
/// What it may add in the second half. Steady growth at the limit above would be more than twice this.
const MAX_LATE_GROWTH_BYTES: f64 = 0.5e6;

fn load(mode: &str, server: &Listening, argument: u32) -> Result<Value> {
    let mut script = command("python3", &format!("xtask/python/load_server.py {mode} {} {argument}", server.port));
    Ok(serde_json::from_str(&script.read()?)?)
}

pub fn race(binary: &Path, peer: &Peer, threads: usize, rounds: usize) -> Result<Vec<Row>> {
    let [folder, gguf] = peer.smollm2(binary)?;
    let llama_server = peer.native("llama-server")?;
    let ours = format!("serve --backend cpu --quantize int4 --threads {threads}");
    let mut servers = vec![Listening::start(command(binary, &ours).arg(folder))?];
    for flash_attention in ["off", "on"] {
        let theirs = format!("-t {threads} -np 16 -c 4096 -fa {flash_attention} -m");
        servers.push(Listening::start(command(&llama_server, &theirs).arg(&gguf))?);
    }
    let mut rates = [const { Vec::new() }; 3];
    let mut ttfts = [const { Vec::new() }; 3];
    for round in 0..rounds {
        for (index, server) in servers.iter().enumerate() {
            let found = load("race", server, round as u32)?;
            rates[index].push(number(&found, "tokens_per_s")?);
            ttfts[index].push(number(&found, "p95_s")?);
        }
    }
    let their_rates = if median(&rates[1]) > median(&rates[2]) { &rates[1] } else { &rates[2] };
    let their_ttfts = if median(&ttfts[1]) < median(&ttfts[2]) { &ttfts[1] } else { &ttfts[2] };
    let seconds = |all: &[f64]| format!("{:.2} s ({})", median(all), spread(all, 2));
    let share = median(&ttfts[0]) / median(their_ttfts);
    let cells = [
        "SmolLM2-135M, 16 clients, P95 to first token".into(),
        seconds(&ttfts[0]),
        format!("llama-server {}", seconds(their_ttfts)),
        format!("{:.0}% of it", 100.0 * share),
    ];
    let output =
        speed_row("SmolLM2-135M, 16 clients, output".into(), &rates[0], ("llama-server", their_rates), MIN_RATIO);
    Ok(vec![output, Row { cells, met: share <= 1.0 }])
}

pub fn soak(binary: &Path) -> Result<Vec<Row>> {
    // One thread, so that the clients have a core.
    let flags = "serve tests/checkpoints/qwen2-awq --backend cpu --threads 1 --cache-max-entry-count 16";
    let server = Listening::start(&mut command(binary, flags))?;
    let found = load("soak", &server, server.child.id())?;
    let get = |field| number(&found, field);
    let different = get("different")?;
    let held = get("held")?;
    let preemptions = get("preemptions")?;
    let readings: Vec<f64> = serde_json::from_value(found["resident_bytes"].clone())?;
    let growth_after = |part: usize| readings[readings.len() - 1] - readings[readings.len() / part - 1];
    let answers = [
        "Soak".into(),
        format!("{} finished, {} dropped, {preemptions} preemptions", get("finished")?, get("dropped")?),
        "each request alone".into(),
        format!("{different} answers differ; {held} tokens of cache still held"),
    ];
    let memory = [
        "Soak, memory".into(),
        format!("{} MB", Vec::from_iter(readings.iter().map(|bytes| format!("{:.1}", bytes / 1e6))).join(", ")),
        "after each tenth".into(),
        format!("{:+.2} MB after a fifth, {:+.2} MB after half", growth_after(5) / 1e6, growth_after(2) / 1e6),
    ];
    let levels_off = growth_after(5) <= MAX_GROWTH_BYTES && growth_after(2) <= MAX_LATE_GROWTH_BYTES;
    Ok(vec![
        Row { cells: answers, met: different == 0.0 && held == 0.0 && preemptions > 0.0 },
        Row { cells: memory, met: levels_off },
    ])
}
