//! Rounding that compensates its errors (as GPTQ does, Frantar et al., 2022), with AWQ's clip search inside it.
//!
//! Groups go from the last position of the [`Cholesky`] factor to the first. One matmul brings in the errors of all
//! finished groups. Then the group is rounded whole on each candidate grid, and every output keeps the grid with the
//! least loss. Lanes are outputs, which share nothing, so all of that vectorizes.

use std::array::from_fn;
use std::ops::Range;

use half::f16;
use halfbyte_core::weights::{Grouping, Quantized};
use multiversion::multiversion;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, Axis, s};

use super::cholesky::Cholesky;

const LANES: usize = 32;
/// The positions whose compensation stays in registers.
const BLOCK: usize = 4;
const MAX_LEVEL: f32 = 15.0;
/// A grid spans the group's range less 0, 1, 2… times this share of it.
const CLIP_STEP: f32 = 0.015;
const CLIP_CANDIDATES: usize = 22;

type Lanes = [f32; LANES];

pub struct Gptq<'a> {
    pub cholesky: &'a Cholesky,
    /// The sum of each input times each output's error, as `[output][input]`. It has no rows if none was measured.
    pub error_products: &'a Array2<f32>,
    /// What each input's weights are multiplied by.
    pub awq_scales: &'a [f32],
    pub grouping: Grouping,
    pub symmetric: bool,
}

impl Gptq<'_> {
    /// Quantizes some outputs, whose `weights` are `[output][input]`.
    pub fn quantize(&self, outputs: Range<usize>, weights: &[f32]) -> Quantized {
        let Cholesky { order, lower, .. } = self.cholesky;
        let group_size = self.grouping.group;
        let n_inputs = order.len();
        let n_outputs = outputs.len();
        // `[position][output]`: the error to compensate for until a weight is rounded, and its own error afterwards.
        let mut errors = self.initial_compensation(outputs);
        let mut quantized = Quantized::zeroed(self.grouping, n_outputs, n_inputs);
        for start in (0..n_inputs).step_by(group_size).rev() {
            let end = start + group_size;
            let (mut current, finished) = errors.slice_mut(s![start.., ..]).split_at(Axis(0), group_size);
            general_mat_mul(1.0, &lower.slice(s![end.., start..end]).t(), &finished, 1.0, &mut current);
            let inputs = &order[start..end];
            let mut group = self.group(start..end);
            for first in (0..n_outputs).step_by(LANES) {
                // Lanes past the last output repeat it.
                let output = |lane: usize| (first + lane).min(n_outputs - 1);
                for (position, &input) in inputs.iter().enumerate() {
                    group.weights[position] =
                        from_fn(|lane| weights[output(lane) * n_inputs + input] * self.awq_scales[input]);
                    group.compensation[position] = from_fn(|lane| current[[position, output(lane)]]);
                }
                let grid = group.search_clipping(self.symmetric);
                for (lane, output) in (first..n_outputs.min(first + LANES)).enumerate() {
                    let at = inputs[0] / group_size * n_outputs + output;
                    quantized.scales[at] = f16::from_f32(grid.steps[lane]);
                    quantized.zeros[at] = grid.zeros[lane] as u8;
                    for (position, &input) in inputs.iter().enumerate() {
                        current[[position, output]] = group.errors[position][lane];
                        let level = group.levels[position][lane] as u32;
                        quantized.words[input / 8 * n_outputs + output] |= level << (input % 8 * 4);
                    }
                }
            }
        }
        quantized
    }

    /// The least-squares change of the weights that undoes the measured output error, times `L`.
    fn initial_compensation(&self, outputs: Range<usize>) -> Array2<f32> {
        let Cholesky { order, norms, .. } = self.cholesky;
        let mut compensation = Array2::zeros((order.len(), outputs.len()));
        if self.error_products.nrows() > 0 {
            for (mut row, &input) in compensation.outer_iter_mut().zip(order) {
                row.scaled_add(norms[input].recip(), &self.error_products.slice(s![outputs.clone(), input]));
            }
            self.cholesky.solve(&mut compensation);
        }
        compensation
    }

    fn group(&self, positions: Range<usize>) -> Group {
        let Cholesky { order, norms, lower, .. } = self.cholesky;
        let zeroed = vec![[0.0; LANES]; positions.len()];
        Group {
            lower: lower.slice(s![positions.clone(), positions.clone()]).iter().copied().collect(),
            norms: order[positions].iter().map(|&input| norms[input] / self.awq_scales[input]).collect(),
            weights: zeroed.clone(),
            compensation: zeroed.clone(),
            errors: zeroed.clone(),
            levels: zeroed,
        }
    }
}

/// Each output's quantization grid: a weight is `(level - zero) * step`.
#[derive(Clone)]
struct Grid {
    steps: Lanes,
    zeros: Lanes,
}

/// One group of [`LANES`] outputs, by position within the group.
struct Group {
    /// The group's block of `L`.
    lower: Vec<f32>,
    /// The activations' norms, after AWQ's scales.
    norms: Vec<f32>,
    weights: Vec<Lanes>,
    /// What the errors of finished groups leave for each weight to cancel.
    compensation: Vec<Lanes>,
    errors: Vec<Lanes>,
    levels: Vec<Lanes>,
}

impl Group {
    /// Returns each output's best grid, and leaves the levels and errors that it gives.
    fn search_clipping(&mut self, symmetric: bool) -> Grid {
        round_on_grid(self, None);
        let min: Lanes = from_fn(|lane| self.levels.iter().map(|ideal| ideal[lane]).fold(0.0, f32::min));
        let max: Lanes = from_fn(|lane| self.levels.iter().map(|ideal| ideal[lane]).fold(0.0, f32::max));
        let unclipped: Lanes = from_fn(|lane| unclipped_step(min[lane], max[lane], symmetric));
        let zeros_by = |round: fn(f32) -> f32| {
            from_fn(|lane| round(-min[lane] / unclipped[lane].max(f32::MIN_POSITIVE)).min(MAX_LEVEL))
        };
        let zero_candidates =
            if symmetric { vec![[8.0; LANES]] } else { vec![zeros_by(f32::floor), zeros_by(f32::ceil)] };

        let mut best = Grid { steps: [1.0; LANES], zeros: zero_candidates[0] };
        let mut min_losses = [f32::INFINITY; LANES];
        for clip in 0..CLIP_CANDIDATES {
            let clip_ratio = 1.0 - CLIP_STEP * clip as f32;
            let steps = unclipped.map(|step| nearest_storable(step * clip_ratio));
            for &zeros in &zero_candidates {
                let losses = round_on_grid(self, Some(&Grid { steps, zeros }));
                for lane in 0..LANES {
                    if losses[lane] < min_losses[lane] {
                        min_losses[lane] = losses[lane];
                        best.steps[lane] = steps[lane];
                        best.zeros[lane] = zeros[lane];
                    }
                }
            }
        }
        round_on_grid(self, Some(&best));
        best
    }
}

/// The step at which the levels reach both `min` and `max`. A symmetric grid runs from -8 to 7 steps.
fn unclipped_step(min: f32, max: f32, symmetric: bool) -> f32 {
    if symmetric { (max / 7.0).max(min / -8.0) } else { (max - min) / MAX_LEVEL }
}

/// The nearest step that the file's f16 holds, and that is neither zero nor infinite.
fn nearest_storable(step: f32) -> f32 {
    f16::from_f32(step).clamp(f16::MIN_POSITIVE_SUBNORMAL, f16::MAX).to_f32()
}

/// Rounds a group, and returns each output's loss. With no grid, `levels` get the real weights that would lose nothing.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn round_on_grid(group: &mut Group, grid: Option<&Grid>) -> Lanes {
    let size = group.norms.len();
    let inverse_steps = grid.map_or([1.0; LANES], |grid| grid.steps.map(f32::recip));
    let mut losses = [0.0; LANES];
    for first in (0..size).step_by(BLOCK).rev() {
        let coefficients = |later: usize| &group.lower[later * size + first..][..BLOCK];
        // The errors after a block are loaded once for all of its positions.
        let mut compensation: [Lanes; BLOCK] = from_fn(|position| group.compensation[first + position]);
        for later in first + BLOCK..size {
            add_error(&mut compensation, coefficients(later), &group.errors[later]);
        }
        for index in (0..BLOCK).rev() {
            let position = first + index;
            let norm = group.norms[position];
            let pivot = norm * coefficients(position)[index];
            let inverse_pivot = pivot.recip();
            let weights = group.weights[position];
            let ideal: Lanes = from_fn(|lane| weights[lane] + compensation[index][lane] * inverse_pivot);
            let mut levels = ideal;
            let mut dequantized = ideal;
            if let Some(Grid { steps, zeros }) = grid {
                for lane in 0..LANES {
                    let level = ideal[lane] * inverse_steps[lane] + zeros[lane];
                    levels[lane] = level.clamp(0.0, MAX_LEVEL).round_ties_even();
                    dequantized[lane] = (levels[lane] - zeros[lane]) * steps[lane];
                }
            }
            let errors = from_fn(|lane| (weights[lane] - dequantized[lane]) * norm);
            losses = from_fn(|lane| losses[lane] + ((ideal[lane] - dequantized[lane]) * pivot).powi(2));
            add_error(&mut compensation[..index], coefficients(position), &errors);
            group.levels[position] = levels;
            group.errors[position] = errors;
        }
    }
    losses
}

#[inline(always)]
fn add_error(compensation: &mut [Lanes], coefficients: &[f32], errors: &Lanes) {
    for (compensation, coefficient) in compensation.iter_mut().zip(coefficients) {
        *compensation = from_fn(|lane| compensation[lane] + coefficient * errors[lane]);
    }
}
