//! AWQ's scale search (Lin et al., 2023). Multiplying an input's weights by `s`, and dividing the input by it, shrinks
//! their rounding error as long as their group's step does not grow as much.
//!
//! The paper tries powers of the inputs' magnitudes and measures plain rounding. Here errors are compensated afterwards,
//! which leaves each weight a cost of `(pivot × step / s)² / 12`, so a candidate is judged by that sum.

use rayon::prelude::*;

use super::factor::Factor;

/// Keeps what a scale is folded into well inside f16.
const MAX_SCALE: f32 = 16.0;
/// Powers of the weights' own magnitude to divide by.
const WEIGHT_POWERS: [f32; 4] = [0.0, 0.25, 0.5, 0.75];

/// One scale for each source, where input `i` comes from `sources[i]`. `sample` is some of the matrix's rows.
pub fn search(sample: &[f32], factor: &Factor, sources: &[usize], group: usize) -> Vec<f32> {
    let (pivots, mut energies) = (factor.pivots(), vec![0.0; sources.len()]);
    for row in sample.chunks(sources.len()) {
        energies.iter_mut().zip(row).for_each(|(energy, weight)| *energy += weight * weight);
    }
    let floor = (1e-4 * energies.iter().sum::<f32>() / energies.len() as f32).max(1e-30);
    let weights = log_sizes(energies.iter().map(|energy| energy + floor), sources);
    let activations =
        [&factor.magnitudes, &pivots].map(|sizes| log_sizes(sizes.iter().map(|size| size * size), sources));

    let powers = (0..10).flat_map(|tenths| WEIGHT_POWERS.map(|of_weights| (tenths as f32 / 10.0, of_weights)));
    let candidates =
        Vec::from_iter(powers.flat_map(|powers| activations.each_ref().map(|activations| (activations, powers))));
    let scales = |&(activations, (power, of_weights)): &(&Vec<f32>, (f32, f32))| -> Vec<f32> {
        let logarithms =
            activations.iter().zip(&weights).map(|(activation, weight)| power * activation - of_weights * weight);
        logarithms.map(|logarithm| logarithm.exp().clamp(MAX_SCALE.recip(), MAX_SCALE)).collect()
    };
    let costs: Vec<f64> =
        candidates.par_iter().map(|each| cost(sample, &pivots, &scales(each), sources, group)).collect();
    let best = (0..costs.len()).min_by(|&one, &other| costs[one].total_cmp(&costs[other]));
    scales(&candidates[best.unwrap_or(0)])
}

/// The logarithm of each source's size, less their mean.
fn log_sizes(squares: impl Iterator<Item = f32>, sources: &[usize]) -> Vec<f32> {
    let mut sums = vec![0.0; sources.iter().max().map_or(0, |last| last + 1)];
    squares.zip(sources).for_each(|(square, &source)| sums[source] += square);
    let mean = sums.iter().map(|sum| sum.ln()).sum::<f32>() / sums.len() as f32;
    sums.iter().map(|sum| (sum.ln() - mean) / 2.0).collect()
}

fn cost(sample: &[f32], pivots: &[f32], scales: &[f32], sources: &[usize], group: usize) -> f64 {
    let scales = Vec::from_iter(sources.iter().map(|&source| scales[source]));
    let groups = pivots.chunks(group).zip(scales.chunks(group)).enumerate().map(|(index, (pivots, scales))| {
        let exposure: f32 = pivots.iter().zip(scales).map(|(pivot, scale)| (pivot / scale).powi(2)).sum();
        let spans = sample.chunks(sources.len()).map(|row| span(&row[index * group..][..group], scales).powi(2));
        f64::from(exposure) * f64::from(spans.sum::<f32>())
    });
    groups.sum()
}

/// The range that a group's levels must cover. It goes by eights so that it vectorizes.
fn span(weights: &[f32], scales: &[f32]) -> f32 {
    let (mut low, mut high) = ([0f32; 8], [0f32; 8]);
    for (weights, scales) in weights.as_chunks::<8>().0.iter().zip(scales.as_chunks::<8>().0) {
        for lane in 0..8 {
            let scaled = weights[lane] * scales[lane];
            (low[lane], high[lane]) = (low[lane].min(scaled), high[lane].max(scaled));
        }
    }
    high.into_iter().fold(0.0, f32::max) - low.into_iter().fold(0.0, f32::min)
}
