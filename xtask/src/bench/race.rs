//! One kind of work on the CPU, in turns with llama.cpp and ONNX Runtime.

use anyhow::Result;
use serde_json::Value;

use super::compare::take_turns;
use super::onnx::{self, Onnx};
use super::report::{Row, describe_rates, median};

pub struct Race {
    ours: Vec<f64>,
    llama_cpp: Vec<f64>,
    /// Empty if it has no such model.
    onnx: Vec<f64>,
}

impl Race {
    /// `onnx` has its work for each round.
    pub fn run(
        rounds: usize,
        mut ours: impl FnMut(usize) -> Result<f64>,
        llama_cpp: impl Fn(usize) -> Result<[f64; 2]>,
        onnx: Option<(&Onnx, &dyn Fn(usize) -> Value)>,
    ) -> Result<Self> {
        let mut onnx_rates = Vec::new();
        let onnx_then_ours = |round| {
            onnx_rates.extend(onnx.map(|(onnx, work)| onnx.rate(&work(round))).transpose()?);
            ours(round)
        };
        let [ours, llama_cpp] = take_turns(rounds, onnx_then_ours, llama_cpp)?;
        Ok(Self { ours, llama_cpp, onnx: onnx_rates })
    }

    /// Its row, and our ratio to the faster peer, which must be at least 1. We must also reach `min_ratio` to llama.cpp,
    /// unless we are `at_the_limit` of the machine.
    pub fn row(&self, measure: String, min_ratio: f64, at_the_limit: bool) -> (Row, f64) {
        let mut peers = vec![("llama.cpp", &self.llama_cpp), (onnx::NAME, &self.onnx)];
        peers.retain(|(_, rates)| !rates.is_empty());
        peers.sort_by(|one, other| median(other.1).total_cmp(&median(one.1)));
        let ratio = |theirs: &[f64]| median(&self.ours) / median(theirs);
        let beside = Vec::from_iter(peers.iter().map(|(name, rates)| format!("{name} {}", describe_rates(rates))));
        let ratios = Vec::from_iter(peers.iter().map(|(_, rates)| format!("{:.2}×", ratio(rates))));
        let to_faster = ratio(peers[0].1);
        let met = to_faster >= 1.0 && (at_the_limit || ratio(&self.llama_cpp) >= min_ratio);
        (Row { cells: [measure, describe_rates(&self.ours), beside.join("; "), ratios.join("; ")], met }, to_faster)
    }
}
