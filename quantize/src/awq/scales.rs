//! AWQ's scale search (Lin et al., 2023). Multiplying an input channel's weights by `s`, and dividing its activations
//! by it, shrinks their rounding error as long as their group's step does not grow as much.
//!
//! The paper tries powers of the activations' magnitudes and measures round-to-nearest. Here errors are compensated
//! afterwards, which leaves each weight a loss of `(pivot × step / s)² / 12`, so a candidate is judged by that sum.

use rayon::prelude::*;

use super::cholesky::Cholesky;

/// Keeps what a scale is folded into well inside f16.
const MAX_SCALE: f32 = 16.0;
/// Alpha is searched from 0 up to 1 in this many steps.
const ALPHA_STEPS: usize = 10;
const BETAS: [f32; 4] = [0.0, 0.25, 0.5, 0.75];

/// The scales `activation^alpha / weight^beta`, from each channel's magnitudes.
struct Candidate<'a> {
    log_activations: &'a [f32],
    alpha: f32,
    beta: f32,
}

impl Candidate<'_> {
    fn scales(&self, log_weights: &[f32]) -> Vec<f32> {
        let channels = self.log_activations.iter().zip(log_weights);
        let log_scales = channels.map(|(activation, weight)| self.alpha * activation - self.beta * weight);
        log_scales.map(|log_scale| log_scale.exp().clamp(MAX_SCALE.recip(), MAX_SCALE)).collect()
    }
}

/// One scale for each channel, where input `i` comes from `channels[i]`. `rows` are a sample of the matrix's rows.
pub fn search(rows: &[f32], cholesky: &Cholesky, channels: &[usize], group: usize) -> Vec<f32> {
    let pivots = cholesky.pivots();
    let log_weights = log_weight_magnitudes(rows, channels);
    let activation_measures =
        [&cholesky.norms, &pivots].map(|norms| log_magnitudes(norms.iter().map(|norm| norm * norm), channels));

    let mut candidates = Vec::new();
    for step in 0..ALPHA_STEPS {
        let alpha = step as f32 / ALPHA_STEPS as f32;
        for beta in BETAS {
            for log_activations in &activation_measures {
                candidates.push(Candidate { log_activations, alpha, beta });
            }
        }
    }
    let loss_of = |candidate: &Candidate| loss(rows, &pivots, &candidate.scales(&log_weights), channels, group);
    let losses: Vec<f64> = candidates.par_iter().map(loss_of).collect();
    let best = (0..losses.len()).min_by(|&one, &other| losses[one].total_cmp(&losses[other]));
    candidates[best.unwrap_or(0)].scales(&log_weights)
}

fn log_weight_magnitudes(rows: &[f32], channels: &[usize]) -> Vec<f32> {
    let mut squares = vec![0.0; channels.len()];
    for row in rows.chunks(channels.len()) {
        for (square, weight) in squares.iter_mut().zip(row) {
            *square += weight * weight;
        }
    }
    // A column of zeros must still have a logarithm.
    let floor = (1e-4 * squares.iter().sum::<f32>() / squares.len() as f32).max(1e-30);
    log_magnitudes(squares.iter().map(|square| square + floor), channels)
}

/// The logarithm of each channel's magnitude, less their mean, from each input's squared magnitude.
fn log_magnitudes(squares: impl Iterator<Item = f32>, channels: &[usize]) -> Vec<f32> {
    let mut sums = vec![0.0f32; channels.iter().max().map_or(0, |last| last + 1)];
    for (square, &channel) in squares.zip(channels) {
        sums[channel] += square;
    }
    let mean = sums.iter().map(|sum| sum.ln()).sum::<f32>() / sums.len() as f32;
    sums.iter().map(|sum| (sum.ln() - mean) / 2.0).collect()
}

/// The expected squared error of the outputs under `scales`, up to a constant factor.
fn loss(rows: &[f32], pivots: &[f32], scales: &[f32], channels: &[usize], group: usize) -> f64 {
    let scales = Vec::from_iter(channels.iter().map(|&channel| scales[channel]));
    let groups = pivots.chunks(group).zip(scales.chunks(group)).enumerate().map(|(index, (pivots, scales))| {
        let sensitivity: f32 = pivots.iter().zip(scales).map(|(pivot, scale)| (pivot / scale).powi(2)).sum();
        let squared_ranges =
            rows.chunks(channels.len()).map(|row| scaled_range(&row[index * group..][..group], scales).powi(2));
        f64::from(sensitivity) * f64::from(squared_ranges.sum::<f32>())
    });
    groups.sum()
}

/// The range that a group's levels must cover. It goes by eights so that it vectorizes.
fn scaled_range(weights: &[f32], scales: &[f32]) -> f32 {
    let mut min = [0f32; 8];
    let mut max = [0f32; 8];
    for (weights, scales) in weights.as_chunks::<8>().0.iter().zip(scales.as_chunks::<8>().0) {
        for lane in 0..8 {
            let scaled = weights[lane] * scales[lane];
            min[lane] = min[lane].min(scaled);
            max[lane] = max[lane].max(scaled);
        }
    }
    max.into_iter().fold(0.0, f32::max) - min.into_iter().fold(0.0, f32::min)
}
