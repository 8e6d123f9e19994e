//! AWQ's scale search (Lin et al., 2023). Multiplying an input channel's weights by `s`, and dividing its activations
//! by it, shrinks their rounding error as long as their group's step does not grow as much.
//!
//! The paper tries powers of the activations' magnitudes and measures round-to-nearest. Here errors are compensated
//! afterwards, which leaves each weight a loss of `(pivot × step / s)² / 12`. Every scale is moved by itself to where that
//! sum is least: where what it saves on its own weights equals what it adds to their groups' steps.

use rayon::prelude::*;

/// Keeps what a scale is folded into well inside f16.
const MAX_SCALE: f32 = 16.0;
const ROUNDS: usize = 10;
/// A weight's share in its group's range goes with this power of its size. Clipping makes a true maximum too sharp.
const RANGE_POWER: i32 = 6;
const LANES: usize = 16;

/// One scale for each channel, where input `i` comes from `channels[i]`. `rows` are a sample of the matrix's rows.
pub fn search(rows: &[Vec<f32>], pivots: &[f32], channels: &[usize], group: usize) -> Vec<f32> {
    let mut scales = vec![1.0; channels.iter().max().map_or(0, |last| last + 1)];
    for _ in 0..ROUNDS {
        let of_inputs = Vec::from_iter(channels.iter().map(|&channel| scales[channel]));
        let groups = pivots.par_chunks(group).zip(of_inputs.par_chunks(group)).enumerate();
        let slopes: Vec<_> =
            groups.map(|(index, (pivots, scales))| slopes(rows, index * group, pivots, scales)).collect();
        let mut sums = vec![[f64::MIN_POSITIVE.sqrt(); 2]; scales.len()];
        for (&channel, [saving, cost]) in channels.iter().zip(slopes.into_iter().flatten()) {
            sums[channel][0] += saving;
            sums[channel][1] += cost;
        }
        for (scale, [saving, cost]) in scales.iter_mut().zip(sums) {
            // The saving goes with the scale's inverse square, so this balances the two if nothing else moves.
            let factor = (saving / cost).powf(f64::from(RANGE_POWER + 2).recip());
            *scale = (*scale * factor as f32).clamp(MAX_SCALE.recip(), MAX_SCALE);
        }
    }
    scales
}

/// For each input of the group that starts at `first`: the loss that a larger scale saves, and the loss that it adds.
fn slopes(rows: &[Vec<f32>], first: usize, pivots: &[f32], scales: &[f32]) -> Vec<[f64; 2]> {
    let sensitivities = Vec::from_iter(pivots.iter().zip(scales).map(|(pivot, scale)| (pivot / scale).powi(2)));
    let shares = shares_of_squared_ranges(rows, first, scales);
    let [sensitivity, squared_ranges] = [&sensitivities, &shares].map(|terms| f64::from(terms.iter().sum::<f32>()));
    let slope = |(own, share): (f32, f32)| [f64::from(own) * squared_ranges, f64::from(share) * sensitivity];
    sensitivities.into_iter().zip(shares).map(slope).collect()
}

/// Shares out each row's squared range among the group's inputs, and sums that over the rows.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn shares_of_squared_ranges(rows: &[Vec<f32>], first: usize, scales: &[f32]) -> Vec<f32> {
    let mut shares = vec![0.0; scales.len()];
    let mut powers = shares.clone();
    for row in rows {
        for ((scaled, weight), scale) in powers.iter_mut().zip(&row[first..]).zip(scales) {
            *scaled = weight * scale;
        }
        let range = (fold_lanes(&powers, f32::max) - fold_lanes(&powers, f32::min)).max(1e-10);
        powers.iter_mut().for_each(|power| *power = (*power * range.recip()).powi(RANGE_POWER));
        let factor = range * range / fold_lanes(&powers, |sum, power| sum + power).max(1e-10);
        shares.iter_mut().zip(&powers).for_each(|(share, power)| *share += power * factor);
    }
    shares
}

/// Folds from zero, a vector at a time.
#[inline(always)]
fn fold_lanes(numbers: &[f32], join: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [0.0; LANES];
    for numbers in numbers.as_chunks::<LANES>().0 {
        lanes = std::array::from_fn(|lane| join(lanes[lane], numbers[lane]));
    }
    lanes.into_iter().fold(0.0, join)
}
