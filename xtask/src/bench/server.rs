//! `halfbyte serve` beside `llama-server`, and a soak.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::peer::{Peer, SMOLLM2_135M};
use super::report::{Row, median, number, speed_row, spread};
use crate::listening::Listening;
use crate::shell::{Checked, command};

const MIN_RATIO: f64 = 1.3;

/// What the allocator may add to resident memory between two requests of a soak.
struct GrowthLimit {
    from: u32,
    to: u32,
    bytes: f64,
}

/// A leak of 300 bytes a request is over the first, and one of 11 bytes is over the last.
const GROWTH_LIMITS: [GrowthLimit; 3] = [
    GrowthLimit { from: 2_000, to: 10_000, bytes: 2e6 },
    GrowthLimit { from: 5_000, to: 10_000, bytes: 0.5e6 },
    GrowthLimit { from: 50_000, to: 100_000, bytes: 0.5e6 },
];

fn load(mode: &str, server: &Listening, argument: u32) -> Result<Value> {
    let mut script = command("python3", &format!("xtask/python/load_server.py {mode} {} {argument}", server.port));
    Ok(serde_json::from_str(&script.read()?)?)
}

pub fn race(binary: &Path, peer: &Peer, threads: usize, rounds: usize) -> Result<Vec<Row>> {
    let [folder, gguf] = peer.real(binary, SMOLLM2_135M)?;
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
    let resident_after: HashMap<u32, f64> = serde_json::from_value(found["resident_bytes"].clone())?;
    let answers = [
        "Soak".into(),
        format!("{} finished, {} dropped, {preemptions} preemptions", get("finished")?, get("dropped")?),
        "each request alone".into(),
        format!("{different} answers differ; {held} tokens of cache still held"),
    ];
    let mut rows = vec![Row { cells: answers, met: different == 0.0 && held == 0.0 && preemptions > 0.0 }];
    for GrowthLimit { from, to, bytes } in GROWTH_LIMITS {
        let before = resident_after[&from];
        let after = resident_after[&to];
        let cells = [
            format!("Soak, memory from request {from} to {to}"),
            format!("{:.1} to {:.1} MB", before / 1e6, after / 1e6),
            format!("limit +{} MB", bytes / 1e6),
            format!("{:+.2} MB", (after - before) / 1e6),
        ];
        rows.push(Row { cells, met: after - before <= bytes });
    }
    Ok(rows)
}
