//! Integer weights in groups, and round-to-nearest.

use std::ops::Range;

use half::f16;

use crate::random::Random;

/// The width of a quantized weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bits {
    /// 16 levels.
    Four,
    /// 256 levels.
    Eight,
}

impl Bits {
    /// 4 or 8.
    pub const fn count(self) -> usize {
        match self {
            Self::Four => 4,
            Self::Eight => 8,
        }
    }

    /// How many levels a 32-bit word holds.
    pub const fn per_word(self) -> usize {
        32 / self.count()
    }

    /// The highest level.
    pub const fn max_level(self) -> u32 {
        (1 << self.count()) - 1
    }

    /// The zero point of a symmetric group.
    pub const fn middle_level(self) -> u8 {
        1 << (self.count() - 1)
    }

    /// Level number `index` of an array, from the word that holds it. The first is in the lowest bits.
    pub const fn level_in(self, word: u32, index: usize) -> u32 {
        (word >> (index % self.per_word() * self.count())) & self.max_level()
    }
}

/// How a matrix is quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grouping {
    /// The width of a level.
    pub bits: Bits,
    /// How many consecutive inputs of one output share a scale and a zero point.
    pub group: usize,
}

/// Weights stored as `(level - zero) * scale`. Outputs vary fastest, so SIMD lanes and GPU threads map to outputs.
#[derive(Clone, Debug)]
pub struct Quantized {
    /// The level width and group size.
    pub grouping: Grouping,
    /// How many outputs there are.
    pub outputs: usize,
    /// `[input / per_word][output]`. Each word holds consecutive inputs, the first in its lowest bits.
    pub words: Vec<u32>,
    /// `[input / group][output]`.
    pub scales: Vec<f16>,
    /// `[input / group][output]`.
    pub zeros: Vec<u8>,
}

impl Quantized {
    /// The stored integer of one weight.
    pub fn level(&self, output: usize, input: usize) -> u32 {
        let bits = self.grouping.bits;
        bits.level_in(self.words[input / bits.per_word() * self.outputs + output], input)
    }

    /// One weight, dequantized.
    pub fn weight(&self, output: usize, input: usize) -> f32 {
        let group = input / self.grouping.group * self.outputs + output;
        (self.level(output, input) as f32 - f32::from(self.zeros[group])) * self.scales[group].to_f32()
    }

    /// Some of the outputs.
    pub fn crop(&self, outputs: Range<usize>) -> Self {
        fn columns<T: Copy>(matrix: &[T], width: usize, kept: &Range<usize>) -> Vec<T> {
            Vec::from_iter(matrix.chunks_exact(width).map(|row| &row[kept.clone()])).concat()
        }
        Self {
            grouping: self.grouping,
            outputs: outputs.len(),
            words: columns(&self.words, self.outputs, &outputs),
            scales: columns(&self.scales, self.outputs, &outputs),
            zeros: columns(&self.zeros, self.outputs, &outputs),
        }
    }

    /// Overwrites the outputs from `first` on with those of `part`, which has the same inputs and grouping.
    pub fn paste(&mut self, first: usize, part: &Self) {
        fn columns<T: Copy>(matrix: &mut [T], width: usize, first: usize, part: &[T], part_width: usize) {
            for (row, part) in matrix.chunks_exact_mut(width).zip(part.chunks_exact(part_width)) {
                row[first..][..part_width].copy_from_slice(part);
            }
        }
        columns(&mut self.words, self.outputs, first, &part.words, part.outputs);
        columns(&mut self.scales, self.outputs, first, &part.scales, part.outputs);
        columns(&mut self.zeros, self.outputs, first, &part.zeros, part.outputs);
    }

    /// Rounds `weights`, laid out `[output][input]`, to the nearest level of each group's range.
    pub fn round(grouping: Grouping, weights: &[f32], inputs: usize) -> Self {
        Self::round_with(grouping, weights, inputs, |weights, levels| round_group(grouping.bits, weights, levels))
    }

    /// Room for weights, all of them zero.
    pub fn zeroed(grouping: Grouping, outputs: usize, inputs: usize) -> Self {
        Self {
            grouping,
            outputs,
            words: vec![0; inputs.div_ceil(grouping.bits.per_word()) * outputs],
            scales: vec![f16::ZERO; inputs / grouping.group * outputs],
            zeros: vec![0; inputs / grouping.group * outputs],
        }
    }

    /// Like [`Self::round`], where `round_group` sets one group's levels and returns its scale and zero point.
    pub fn round_with(
        grouping: Grouping,
        weights: &[f32],
        inputs: usize,
        round_group: impl Fn(&[f32], &mut [u8]) -> (f16, u8),
    ) -> Self {
        let Grouping { bits, group } = grouping;
        let outputs = weights.len() / inputs;
        let mut rounded = Self::zeroed(grouping, outputs, inputs);
        let mut levels = vec![0; inputs];
        for (output, row) in weights.chunks_exact(inputs).enumerate() {
            for (index, (weights, levels)) in row.chunks_exact(group).zip(levels.chunks_exact_mut(group)).enumerate() {
                let at = index * outputs + output;
                (rounded.scales[at], rounded.zeros[at]) = round_group(weights, levels);
            }
            for (index, levels) in levels.chunks(bits.per_word()).enumerate() {
                let word = levels.iter().rev().fold(0, |word, &level| word << bits.count() | u32::from(level));
                rounded.words[index * outputs + output] = word;
            }
        }
        rounded
    }

    /// Random weights, centred on zero and at most about `magnitude` in size.
    pub fn random(grouping: Grouping, outputs: usize, inputs: usize, magnitude: f32, random: &mut Random) -> Self {
        let Grouping { bits, group } = grouping;
        let middle = bits.max_level() as usize / 2;
        let step = magnitude / bits.max_level() as f32;
        let groups = 0..inputs / group * outputs;
        Self {
            grouping,
            outputs,
            words: (0..inputs.div_ceil(bits.per_word()) * outputs).map(|_| random.bits() as u32).collect(),
            scales: groups.clone().map(|_| f16::from_f32(random.between(step, 2.0 * step))).collect(),
            zeros: groups.map(|_| (middle - 2 + random.below(6)) as u8).collect(),
        }
    }
}

fn round_group(bits: Bits, weights: &[f32], levels: &mut [u8]) -> (f16, u8) {
    let max_level = bits.max_level() as f32;
    // The range takes in zero, or the zero point would not be a level.
    let (min, max) = weights.iter().fold((0f32, 0f32), |(min, max), &weight| (min.min(weight), max.max(weight)));
    let scale = f16::from_f32((max - min) / max_level).clamp(f16::MIN_POSITIVE_SUBNORMAL, f16::MAX);
    let inverse_scale = scale.to_f32().recip();
    let zero = (-min * inverse_scale).round().min(max_level);
    for (level, weight) in levels.iter_mut().zip(weights) {
        *level = (weight * inverse_scale + zero + 0.5).min(max_level) as u8;
    }
    (scale, zero as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_moves_no_weight_by_more_than_half_a_step() {
        let mut random = Random::new(1);
        for (bits, group) in [(Bits::Four, 64), (Bits::Four, 12), (Bits::Eight, 32), (Bits::Eight, 3)] {
            let inputs = 3 * group;
            let mut weights: Vec<f32> = (0..5 * inputs).map(|_| random.between(-0.7, 1.0)).collect();
            weights[..group].fill(0.0);
            weights[group..2 * group].fill(0.25);
            let rounded = Quantized::round(Grouping { bits, group }, &weights, inputs);
            for (index, weight) in weights.iter().enumerate() {
                let output = index / inputs;
                let input = index % inputs;
                let step = rounded.scales[input / group * 5 + output].to_f32();
                // An f16 scale can fall short by one part in 2048, which the top level multiplies.
                let limit = step * (0.5 + bits.max_level() as f32 / 2048.0);
                assert!((rounded.weight(output, input) - weight).abs() <= limit, "{bits:?} g{group} at {index}");
            }
        }
    }
}
