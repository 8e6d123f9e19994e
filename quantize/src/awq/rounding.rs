//! Rounding that compensates its errors (as GPTQ does, Frantar et al., 2022), with AWQ's clip search inside it.
//!
//! Groups go from the last place of the [`Factor`] to the first. One product brings in the errors of all finished
//! groups. Then the group is rounded whole on each candidate grid, and every output keeps the grid that cost it least.
//! Lanes are outputs, which share nothing, so all of that vectorizes.

use std::array::from_fn;
use std::ops::Range;

use half::f16;
use halfbyte_core::weights::{Grouping, Quantized};
use multiversion::multiversion;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, Axis, s};

use super::factor::Factor;

const LANES: usize = 64;
const TOP: f32 = 15.0;
/// A grid spans the group's range less 0, 1, 2… times this share of it.
const CLIP_STEP: f32 = 0.03;
const CLIPS: usize = 12;

type Lanes = [f32; LANES];

pub struct Rounding<'a> {
    pub factor: &'a Factor,
    /// `[input][output]`, as [`super::gram::Gram`] sums it.
    pub drift: &'a Array2<f32>,
    /// What each input's weights are multiplied by.
    pub scales: &'a [f32],
    pub grouping: Grouping,
    pub symmetric: bool,
}

impl Rounding<'_> {
    /// Rounds some outputs, whose `weights` are `[output][input]`.
    pub fn round(&self, outputs: Range<usize>, weights: &[f32]) -> Quantized {
        let (Factor { order, lower, .. }, size, count) = (self.factor, self.grouping.group, outputs.len());
        // By place: at first what each column should make up for, and once it is rounded, its error.
        let mut columns = self.to_make_up(outputs);
        let mut rounded = Quantized::zeroed(self.grouping, count, order.len());
        for start in (0..order.len()).step_by(size).rev() {
            let (mut own, finished) = columns.slice_mut(s![start.., ..]).split_at(Axis(0), size);
            general_mat_mul(1.0, &lower.slice(s![start + size.., start..start + size]).t(), &finished, 1.0, &mut own);
            let (inputs, mut group) = (&order[start..start + size], self.group(start..start + size));
            for first in (0..count).step_by(LANES) {
                let output = |lane: usize| (first + lane).min(count - 1);
                for (place, &input) in inputs.iter().enumerate() {
                    group.weights[place] =
                        from_fn(|lane| weights[output(lane) * order.len() + input] * self.scales[input]);
                    group.owed[place] = from_fn(|lane| own[[place, output(lane)]]);
                }
                let grid = group.round(self.symmetric);
                for (lane, output) in (first..count.min(first + LANES)).enumerate() {
                    let at = inputs[0] / size * count + output;
                    (rounded.scales[at], rounded.zeros[at]) = (f16::from_f32(grid.steps[lane]), grid.zeros[lane] as u8);
                    for (place, &input) in inputs.iter().enumerate() {
                        own[[place, output]] = group.errors[place][lane];
                        rounded.words[input / 8 * count + output] |=
                            (group.levels[place][lane] as u32) << (input % 8 * 4);
                    }
                }
            }
        }
        rounded
    }

    /// The least-squares change of the weights that undoes the drift, times `L`.
    fn to_make_up(&self, outputs: Range<usize>) -> Array2<f32> {
        let Factor { order, magnitudes, .. } = self.factor;
        let mut columns = Array2::zeros((order.len(), outputs.len()));
        if self.drift.ncols() > 0 {
            for (mut column, &input) in columns.outer_iter_mut().zip(order) {
                column.scaled_add(magnitudes[input].recip(), &self.drift.slice(s![input, outputs.clone()]));
            }
            self.factor.solve(&mut columns);
        }
        columns
    }

    fn group(&self, places: Range<usize>) -> Group {
        let Factor { order, magnitudes, lower, .. } = self.factor;
        let blank = vec![[0.0; LANES]; places.len()];
        Group {
            coupling: lower.slice(s![places.clone(), places.clone()]).t().iter().copied().collect(),
            magnitudes: order[places].iter().map(|&input| magnitudes[input] / self.scales[input]).collect(),
            weights: blank.clone(),
            owed: blank.clone(),
            errors: blank.clone(),
            levels: blank,
        }
    }
}

#[derive(Clone)]
struct Grid {
    steps: Lanes,
    zeros: Lanes,
}

/// One group of [`LANES`] outputs, by place.
struct Group {
    /// Its block of `L`, transposed.
    coupling: Vec<f32>,
    magnitudes: Vec<f32>,
    weights: Vec<Lanes>,
    /// What earlier groups' errors add to each column.
    owed: Vec<Lanes>,
    errors: Vec<Lanes>,
    levels: Vec<Lanes>,
}

impl Group {
    /// Leaves the levels and errors of the best grid, and returns it.
    fn round(&mut self, symmetric: bool) -> Grid {
        try_grid(self, None);
        let extreme = |pick: fn(f32, f32) -> f32| -> Lanes {
            from_fn(|lane| self.levels.iter().map(|wanted| wanted[lane]).fold(0.0, pick))
        };
        let (low, high) = (extreme(f32::min), extreme(f32::max));
        let whole: Lanes =
            from_fn(
                |lane| {
                    if symmetric { (high[lane] / 7.0).max(low[lane] / -8.0) } else { (high[lane] - low[lane]) / TOP }
                },
            );
        let zeros =
            |round: fn(f32) -> f32| from_fn(|lane| round(-low[lane] / whole[lane].max(f32::MIN_POSITIVE)).min(TOP));
        let zeros = if symmetric { vec![[8.0; LANES]] } else { vec![zeros(f32::floor), zeros(f32::ceil)] };

        let (mut best, mut least) = (Grid { steps: [1.0; LANES], zeros: zeros[0] }, [f32::INFINITY; LANES]);
        for clip in 0..CLIPS {
            let storable = |step: f32| f16::from_f32(step).clamp(f16::MIN_POSITIVE_SUBNORMAL, f16::MAX).to_f32();
            let steps = whole.map(|step| storable(step * (1.0 - CLIP_STEP * clip as f32)));
            for &zeros in &zeros {
                let costs = try_grid(self, Some(&Grid { steps, zeros }));
                for lane in 0..LANES {
                    if costs[lane] < least[lane] {
                        (least[lane], best.steps[lane], best.zeros[lane]) = (costs[lane], steps[lane], zeros[lane]);
                    }
                }
            }
        }
        try_grid(self, Some(&best));
        best
    }
}

/// Returns each output's cost. With no grid, the levels are the real weights that would cost nothing.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn try_grid(group: &mut Group, grid: Option<&Grid>) -> Lanes {
    let (size, mut costs) = (group.magnitudes.len(), [0.0; LANES]);
    let per_step = grid.map_or([1.0; LANES], |grid| grid.steps.map(f32::recip));
    for place in (0..size).rev() {
        let (coupling, mut owed) = (&group.coupling[place * size..][place..size], group.owed[place]);
        for (share, errors) in coupling[1..].iter().zip(&group.errors[place + 1..]) {
            for lane in 0..LANES {
                owed[lane] += share * errors[lane];
            }
        }
        let (magnitude, weights) = (group.magnitudes[place], &group.weights[place]);
        let (pivot, levels, errors) = (magnitude * coupling[0], &mut group.levels[place], &mut group.errors[place]);
        for lane in 0..LANES {
            let wanted = weights[lane] + owed[lane] * pivot.recip();
            let (level, taken) = match grid {
                Some(Grid { steps, zeros }) => {
                    let level = (wanted * per_step[lane] + zeros[lane]).clamp(0.0, TOP).round_ties_even();
                    (level, (level - zeros[lane]) * steps[lane])
                }
                None => (wanted, wanted),
            };
            (levels[lane], errors[lane]) = (level, (weights[lane] - taken) * magnitude);
            costs[lane] += ((wanted - taken) * pivot).powi(2);
        }
    }
    costs
}
