//! What real weights and each kind of sampling cost on the CPU, beside greedy decoding.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::peer::Peer;
use super::report::{Row, median, number, speed_row};
use super::story::{GREEDY, QWEN, RealModel, Sampling, TOP_K, TOP_P, UNTRUNCATED};

const RANDOM_WEIGHTS: Sampling = Sampling { name: "random weights", flags: "--temperature 0 --random-weights" };

/// Each case, with the one that it is held to and the least ratio of their speeds.
const TARGETS: [(Sampling, Sampling, f64); 5] = [
    (GREEDY, RANDOM_WEIGHTS, 0.92),
    (TOP_K, GREEDY, 0.9),
    (QWEN, GREEDY, 0.9),
    (TOP_P, GREEDY, 0.8),
    (UNTRUNCATED, GREEDY, 0.8),
];
/// The most that the 95th percentile of a token's time may be, in medians.
const MAX_TAIL: f64 = 1.3;

pub fn measure(binary: &Path, peer: &Peer, threads: usize, rounds: usize) -> Result<Vec<Row>> {
    let cases = Vec::from_iter(TARGETS.iter().map(|&(case, ..)| case).chain([RANDOM_WEIGHTS]));
    let mut rows = Vec::new();
    for model in RealModel::both(binary, peer, threads)? {
        let mut reports: Vec<(Sampling, Value)> = Vec::new();
        // Each round has its own seed, and starts with another case.
        for round in 0..rounds {
            for &case in cases.iter().cycle().skip(round).take(cases.len()) {
                reports.push((case, model.tell(case.flags, round)?));
            }
        }
        let figures = |case: Sampling, figure: fn(&Value) -> Result<f64>| -> Result<Vec<f64>> {
            reports.iter().filter(|(of, _)| *of == case).map(|(_, report)| figure(report)).collect()
        };
        for (case, beside, min_ratio) in TARGETS {
            let name = format!("{}, {}", model.name, case.name);
            let mut row = speed_row(name, &figures(case, rate)?, (beside.name, &figures(beside, rate)?), min_ratio);
            let tail = median(&figures(case, tail)?);
            let rescored = median(&figures(case, rescored_per_token)?);
            row.cells[3] += &format!("; P95 {tail:.2}× the median; {rescored:.0} rows rescored");
            row.met &= tail <= MAX_TAIL;
            rows.push(row);
        }
    }
    Ok(rows)
}

fn rate(report: &Value) -> Result<f64> {
    number(report, "decode_tokens_per_s")
}

fn tail(report: &Value) -> Result<f64> {
    Ok(number(&report["latency_ms"], "p95")? / number(&report["latency_ms"], "p50")?)
}

fn rescored_per_token(report: &Value) -> Result<f64> {
    let head = &report["head"];
    Ok(number(head, "rescored")? / (number(head, "screened")? + number(head, "full")?))
}
