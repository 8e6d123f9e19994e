//! The ceilings of the tokens that are not rescored yet.
//!
//! A pass over the vocabulary costs as much as rescoring a hundred tokens or more. So each run of tokens keeps its
//! highest ceiling, which lets most passes skip most runs, and what is left is written to vectorize.

use std::f32::consts::LOG2_E;

use crate::TokenId;
use crate::sampling::candidates::{RUN, best_in_runs, run_above};
use crate::sampling::{Candidate, RowSampling, all_finite};

/// Covers the rounding of the exponents in [`Ceilings::mass_above`].
const MASS_SLACK: f64 = 1.001;

pub struct Ceilings<'a> {
    /// Penalized. Minus infinity for the tokens that are removed or not allowed.
    values: &'a mut [f32],
    /// The highest of each run.
    peaks: Vec<f32>,
}

impl<'a> Ceilings<'a> {
    /// `None` if one is not finite.
    #[inline(always)]
    pub fn new(values: &'a mut [f32], sampling: &RowSampling) -> Option<Self> {
        if !all_finite(values) {
            return None;
        }
        sampling.adjust(values);
        let mut peaks = vec![0.0; values.len().div_ceil(RUN)];
        for (peak, run) in peaks.iter_mut().zip(values.chunks(RUN)) {
            *peak = highest(run);
        }
        Some(Self { values, peaks })
    }

    pub fn vocabulary(&self) -> usize {
        self.values.len()
    }

    pub fn runs(&self) -> usize {
        self.peaks.len()
    }

    #[inline(always)]
    pub fn run(&self, index: usize) -> &[f32] {
        &self.values[index * RUN..self.values.len().min((index + 1) * RUN)]
    }

    /// A candidate that no token of the run ranks above.
    pub fn peak(&self, index: usize) -> Candidate {
        Candidate { token: TokenId((index * RUN) as u32), logit: self.peaks[index] }
    }

    pub fn highest(&self) -> f32 {
        highest(&self.peaks)
    }

    /// The `count` highest of those that are at least `floor`, in no order.
    #[inline(always)]
    pub fn best(&self, count: usize, floor: f32) -> Vec<Candidate> {
        best_in_runs(self.values, count, floor, |index, floor| self.peaks[index] >= floor)
    }

    #[inline(always)]
    pub fn above(&self, floor: f32) -> Vec<Candidate> {
        let mut found = Vec::new();
        for index in self.runs_above(floor) {
            found.extend(run_above(index, self.run(index), floor));
        }
        found
    }

    #[inline(always)]
    pub fn count_above(&self, floor: f32) -> usize {
        let mut count = 0;
        for index in self.runs_above(floor) {
            count += self.run(index).iter().map(|&ceiling| u32::from(ceiling >= floor)).sum::<u32>() as usize;
        }
        count
    }

    /// At least the summed [`RowSampling::mass`] of the tokens whose ceiling is at least `floor`. None may be above
    /// `best_logit`.
    #[inline(always)]
    pub fn mass_above(&self, floor: f32, best_logit: f32, temperature: f32) -> f64 {
        let scale = (LOG2_E / temperature).min(f32::MAX);
        let mut sums = [0f32; RUN];
        for index in self.runs_above(floor) {
            for (sum, &ceiling) in sums.iter_mut().zip(self.run(index)) {
                let mass = exp2_or_more((ceiling - best_logit) * scale);
                *sum += if ceiling >= floor { mass } else { 0.0 };
            }
        }
        let rounding = self.runs() as f64 * f64::from(f32::EPSILON);
        (MASS_SLACK + rounding) * sums.into_iter().map(f64::from).sum::<f64>()
    }

    /// Takes these tokens out.
    #[inline(always)]
    pub fn remove(&mut self, batch: &[Candidate]) {
        for same_run in batch.chunk_by(|a, b| a.token.index() / RUN == b.token.index() / RUN) {
            for candidate in same_run {
                self.values[candidate.token.index()] = f32::NEG_INFINITY;
            }
            let index = same_run[0].token.index() / RUN;
            self.peaks[index] = highest(self.run(index));
        }
    }

    #[inline(always)]
    fn runs_above(&self, floor: f32) -> impl Iterator<Item = usize> {
        (0..self.peaks.len()).filter(move |&index| self.peaks[index] >= floor)
    }
}

#[inline(always)]
fn highest(numbers: &[f32]) -> f32 {
    // Floats order as these integers do, and an integer maximum vectorizes.
    let ordered = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let mut highest = ordered(f32::NEG_INFINITY.to_bits().cast_signed());
    for number in numbers {
        highest = highest.max(ordered(number.to_bits().cast_signed()));
    }
    f32::from_bits(ordered(highest).cast_unsigned())
}

/// 2 to a power of at most 0, or up to 7% more, and never under 2⁻¹²⁶. Read as a float, `(power + 127) × 2²³` lies on the
/// chord between two whole powers, which is above the curve.
#[inline(always)]
fn exp2_or_more(power: f32) -> f32 {
    // In a sum from 256 to 511, the mantissa is `power + 127` in fixed point, with 15 bits of fraction.
    const FIXED_POINT: f32 = 256.0 + 127.0;
    const MANTISSA: u32 = (1 << 23) - 1;
    let power = if power > -126.0 { power } else { -126.0 };
    f32::from_bits(((power + FIXED_POINT).to_bits() & MANTISSA) << 8)
}
