//! The rows of the results table, and the statistics in them.

use anyhow::{Context, Result};
use serde_json::Value;

pub struct Row {
    /// What was measured, halfbyte's figure, the figure beside it, and how they compare.
    pub cells: [String; 4],
    /// Whether the target was met.
    pub met: bool,
}

/// Compares two sets of rates by their medians.
pub fn speed_row(measure: String, ours: &[f64], (peer, theirs): (&str, &[f64]), min_ratio: f64) -> Row {
    let ratio = median(ours) / median(theirs);
    let [ours, theirs] = [ours, theirs].map(describe_rates);
    Row { cells: [measure, ours, format!("{peer} {theirs}"), format!("{ratio:.2}×")], met: ratio >= min_ratio }
}

/// The median and the range.
pub fn describe_rates(rates: &[f64]) -> String {
    let decimals = if median(rates) < 30.0 { 2 } else { 0 };
    format!("{:.decimals$} tokens/s ({})", median(rates), spread(rates, decimals))
}

pub fn number(object: &Value, field: &str) -> Result<f64> {
    object[field].as_f64().with_context(|| format!("no `{field}` in {object}"))
}

fn sorted(samples: &[f64]) -> Vec<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

pub fn median(samples: &[f64]) -> f64 {
    let sorted = sorted(samples);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// The range of the samples, as text.
pub fn spread(samples: &[f64], decimals: usize) -> String {
    let sorted = sorted(samples);
    format!("{:.decimals$}–{:.decimals$}", sorted[0], sorted[sorted.len() - 1])
}
