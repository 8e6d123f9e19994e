//! `halfbyte batch` beside `halfbyte serve`, and its memory on a short file and a long one.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use super::report::{Row, median, number, speed_row};
use crate::listening::Listening;
use crate::shell::{Checked, command};
use crate::test::REAL_MODEL;

const LINES: [usize; 2] = [2_000, 20_000];
/// A leak of 112 bytes a line is over it.
const MAX_GROWTH_BYTES: f64 = 2e6;

pub fn measure(binary: &Path, threads: usize, rounds: usize) -> Result<Vec<Row>> {
    Ok(vec![race(binary, threads, rounds)?, memory(binary, rounds)?])
}

fn script(arguments: &str, batch: &Command) -> Result<Value> {
    let mut script = command("python3", &format!("xtask/python/batch_bench.py {arguments}"));
    Ok(serde_json::from_str(&script.arg(batch.get_program()).args(batch.get_args()).read()?)?)
}

fn race(binary: &Path, threads: usize, rounds: usize) -> Result<Row> {
    let flags = format!("{REAL_MODEL} --backend cpu --threads {threads}");
    let server = Listening::start(&mut command(binary, &format!("serve {flags}")))?;
    let batch = command(binary, &format!("batch {flags}"));
    let mut batched = Vec::new();
    let mut served = Vec::new();
    for round in 0..rounds {
        let found = script(&format!("race {} {round}", server.port), &batch)?;
        batched.push(number(&found, "batch_tokens_per_s")?);
        served.push(number(&found, "server_tokens_per_s")?);
    }
    Ok(speed_row("SmolLM2-135M AWQ, batch, output".into(), &batched, ("serve, 16 clients", &served), 1.0))
}

fn memory(binary: &Path, rounds: usize) -> Result<Row> {
    // With this context, the KV cache has room for every line of the longer file.
    let batch = command(binary, "batch tests/checkpoints/qwen2-awq --backend cpu --threads 1 --session-len 200000");
    let mut peaks = [const { Vec::new() }; 2];
    for _ in 0..rounds {
        for (lines, peaks) in LINES.iter().zip(&mut peaks) {
            peaks.push(number(&script(&format!("memory {lines}"), &batch)?, "peak_bytes")?);
        }
    }
    let [short, long] = peaks.map(|peaks| median(&peaks));
    let cells = [
        format!("Batch, peak memory at {} and {} lines", LINES[0], LINES[1]),
        format!("{:.1} and {:.1} MB", short / 1e6, long / 1e6),
        format!("limit +{} MB", MAX_GROWTH_BYTES / 1e6),
        format!("{:+.2} MB", (long - short) / 1e6),
    ];
    Ok(Row { cells, met: long - short <= MAX_GROWTH_BYTES })
}
