//! Row-wise functions: norms, activations, add, copy and permute. Bound by memory; a thread owns whole rows.

use halfbyte_core::graph::{FastGelu, Glu};

use super::math::{RmsNorm, exp, glu, load_some, normalize, store_some, times_sigmoid};
use crate::isa::Isa;
use crate::pool::Pool;

/// The numbers that a thread claims at a time.
const GRAIN_NUMBERS: usize = 1 << 14;

/// A row-wise function, with its weights resolved to slices.
#[derive(Clone, Copy)]
pub enum Function<'a> {
    LayerNorm(RmsNorm<'a>, &'a [f32]),
    RmsNorm(RmsNorm<'a>),
    Gelu,
    FastGelu(FastGelu),
    Add(Option<&'a [f32]>),
    /// Copies the row to this column of the output.
    Copy(usize),
    Permute(&'a [f32]),
    AddNormed(RmsNorm<'a>),
    Gate,
    Glu(Glu),
}

impl Function<'_> {
    /// Makes each row of `output` from the matching row of `inputs`.
    pub fn run<I: Isa>(self, isa: I, pool: &mut Pool, inputs: &[&[f32]], output: &mut [f32], width: usize) {
        pool.run_chunks(output, width, GRAIN_NUMBERS.div_ceil(width), |row, output| {
            isa.enter(
                #[inline(always)]
                || self.apply(isa, inputs[row], output),
            )
        });
    }

    #[inline(always)]
    fn apply<I: Isa>(self, isa: I, input: &[f32], output: &mut [f32]) {
        match self {
            Self::LayerNorm(norm, bias) => {
                let mut acc = isa.splat(0.0);
                for numbers in input.chunks(I::LANES) {
                    acc = isa.add(acc, load_some(isa, numbers));
                }
                let mean = isa.reduce_sum(acc) / input.len() as f32;
                normalize(isa, Some(norm), &Vec::from_iter(input.iter().map(|number| number - mean)), output);
                for (number, bias) in output.iter_mut().zip(bias) {
                    *number += bias;
                }
            }
            Self::Gelu => {
                for (input, output) in input.chunks(I::LANES).zip(output.chunks_mut(I::LANES)) {
                    store_some(isa, output, gelu(isa, load_some(isa, input)));
                }
            }
            Self::RmsNorm(norm) => normalize(isa, Some(norm), input, output),
            Self::FastGelu(kind) => {
                for (input, output) in input.chunks(I::LANES).zip(output.chunks_mut(I::LANES)) {
                    store_some(isa, output, glu(isa, kind.coefficients(), load_some(isa, input), isa.splat(1.0)));
                }
            }
            Self::Add(None) => {
                for (sum, term) in output.iter_mut().zip(input) {
                    *sum += term;
                }
            }
            Self::Add(Some(gains)) => {
                for ((sum, term), gain) in output.iter_mut().zip(input).zip(gains) {
                    *sum += term * gain;
                }
            }
            Self::Copy(column) => output[column..][..input.len()].copy_from_slice(input),
            Self::Permute(order) => {
                for (number, &at) in output.iter_mut().zip(order) {
                    *number = input[at as usize];
                }
            }
            Self::AddNormed(norm) => {
                let inverse_rms = norm.inverse_rms(isa, input);
                for ((sum, term), gain) in output.iter_mut().zip(input).zip(norm.gains) {
                    *sum += term * inverse_rms * gain;
                }
            }
            Self::Gate => {
                for (logits, output) in input.chunks(I::LANES).zip(output.chunks_mut(I::LANES)) {
                    store_some(isa, output, times_sigmoid(isa, load_some(isa, output), load_some(isa, logits)));
                }
            }
            Self::Glu(kind) => {
                let (gates, ups) = input.split_at(output.len());
                let pairs = gates.chunks(I::LANES).zip(ups.chunks(I::LANES));
                for ((gates, ups), output) in pairs.zip(output.chunks_mut(I::LANES)) {
                    store_some(isa, output, glu(isa, kind.coefficients(), load_some(isa, gates), load_some(isa, ups)));
                }
            }
        }
    }
}

/// The normal distribution's tail is from Abramowitz and Stegun's 7.1.26, which is within 1e-7 of it.
#[inline(always)]
fn gelu<I: Isa>(isa: I, x: I::Floats) -> I::Floats {
    let one = isa.splat(1.0);
    let abs = isa.max(x, isa.mul(x, isa.splat(-1.0)));
    let t = isa.div(one, isa.mul_add(abs, isa.splat(0.231_641_9), one));
    let mut series = isa.splat(1.061_405_4);
    for coefficient in [-1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6] {
        series = isa.mul_add(series, t, isa.splat(coefficient));
    }
    let tails = isa.mul(isa.mul(series, t), exp(isa, isa.mul(isa.mul(x, x), isa.splat(-0.5))));
    isa.mul_add(isa.mul(abs, isa.splat(-0.5)), tails, isa.max(isa.splat(0.0), x))
}
