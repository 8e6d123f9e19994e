//! Small vector functions that several kernels share.

use crate::isa::{Isa, MAX_LANES};

/// The first `LANES` of `numbers`, with zeros where there are fewer.
#[inline(always)]
pub fn load_some<I: Isa>(isa: I, numbers: &[f32]) -> I::Floats {
    if numbers.len() >= I::LANES {
        // SAFETY: the length was just checked.
        return unsafe { isa.load(numbers.as_ptr()) };
    }
    let mut padded = [0.0; MAX_LANES];
    padded[..numbers.len()].copy_from_slice(numbers);
    // SAFETY: no vector is longer than `padded`.
    unsafe { isa.load(padded.as_ptr()) }
}

/// Stores as many lanes as `numbers` has room for.
#[inline(always)]
pub fn store_some<I: Isa>(isa: I, numbers: &mut [f32], values: I::Floats) {
    if numbers.len() >= I::LANES {
        // SAFETY: the length was just checked.
        return unsafe { isa.store(numbers.as_mut_ptr(), values) };
    }
    let mut padded = [0.0; MAX_LANES];
    // SAFETY: no vector is longer than `padded`.
    unsafe { isa.store(padded.as_mut_ptr(), values) };
    numbers.copy_from_slice(&padded[..numbers.len()]);
}

#[inline(always)]
pub fn sum<I: Isa>(isa: I, numbers: &[f32]) -> f32 {
    let mut acc = isa.splat(0.0);
    for numbers in numbers.chunks(I::LANES) {
        acc = isa.add(acc, load_some(isa, numbers));
    }
    isa.reduce_sum(acc)
}

#[inline(always)]
pub fn sum_of_squares<I: Isa>(isa: I, numbers: &[f32]) -> f32 {
    let mut acc = isa.splat(0.0);
    for numbers in numbers.chunks(I::LANES) {
        let values = load_some(isa, numbers);
        acc = isa.mul_add(values, values, acc);
    }
    isa.reduce_sum(acc)
}

/// eˣ, within 3e-7 of it, as 2ⁿ times a Taylor series in x − n ln 2. Exactly 0 from -88 down, and NaN for NaN.
#[inline(always)]
pub fn exp<I: Isa>(isa: I, powers: I::Floats) -> I::Floats {
    // Cody-Waite reduction: ln 2 in two parts, the first with few enough bits that its multiples are exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    let powers = isa.min(isa.splat(88.0), isa.max(isa.splat(-88.0), powers));
    let exponents = isa.round(isa.mul(powers, isa.splat(std::f32::consts::LOG2_E)));
    let whole = isa.to_floats(exponents);
    let reduced = isa.mul_add(whole, isa.splat(-LN_2_LOW), isa.mul_add(whole, isa.splat(-LN_2_HIGH), powers));
    let mut series = isa.splat(1.0 / 720.0);
    for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = isa.mul_add(series, reduced, isa.splat(1.0 / factorial));
    }
    isa.mul(series, isa.exp2(exponents))
}

/// `factor` × 2ˣ for x up to 0, within 8e-5 of it, by a minimax cubic in x's fraction. 0 for minus infinity, and NaN for NaN.
#[inline(always)]
pub fn times_exp2<I: Isa>(isa: I, factor: f32, powers: I::Floats) -> I::Floats {
    let powers = isa.max(isa.splat(I::ZERO_POWER), powers);
    let exponents = isa.nearest(powers);
    let fractions = isa.mul_add(exponents, isa.splat(-1.0), powers);
    let mut series = isa.splat(factor * 0.055_171_67);
    for coefficient in [0.242_611_12, 0.693_260_97, 0.999_928_06] {
        series = isa.mul_add(series, fractions, isa.splat(factor * coefficient));
    }
    isa.ldexp(series, exponents)
}

/// `values * sigmoid(logits)`.
#[inline(always)]
pub fn times_sigmoid<I: Isa>(isa: I, values: I::Floats, logits: I::Floats) -> I::Floats {
    isa.div(values, isa.add(isa.splat(1.0), exp(isa, isa.mul(logits, isa.splat(-1.0)))))
}

#[inline(always)]
pub fn silu<I: Isa>(isa: I, values: I::Floats) -> I::Floats {
    times_sigmoid(isa, values, values)
}

/// `activation(gate) * up`, for the activation that has these [coefficients](halfbyte_core::graph::Glu::coefficients).
#[inline(always)]
pub fn glu<I: Isa>(isa: I, [linear, cubic]: [f32; 2], gate: I::Floats, up: I::Floats) -> I::Floats {
    let slope = isa.mul_add(isa.mul(isa.splat(cubic), gate), gate, isa.splat(linear));
    isa.mul(times_sigmoid(isa, gate, isa.mul(gate, slope)), up)
}

pub fn sigmoid(logit: f32) -> f32 {
    (1.0 + (-logit).exp()).recip()
}

/// `1 / √(square + epsilon)`, or NaN if the square overflowed: scaling its row to zeros would hide the fault.
#[inline(always)]
pub fn inverse_root(square: f32, epsilon: f32) -> f32 {
    if square.is_finite() { (square + epsilon).sqrt().recip() } else { f32::NAN }
}

/// An RMS norm, with its gains resolved to a slice.
#[derive(Clone, Copy)]
pub struct RmsNorm<'a> {
    pub gains: &'a [f32],
    pub epsilon: f32,
}

impl RmsNorm<'_> {
    /// What it multiplies `row` by, before the gains.
    #[inline(always)]
    pub fn inverse_rms<I: Isa>(self, isa: I, row: &[f32]) -> f32 {
        inverse_root(sum_of_squares(isa, row) / row.len() as f32, self.epsilon)
    }
}

/// Copies `row` to the start of `into`, through the norm if there is one.
#[inline(always)]
pub fn normalize<I: Isa>(isa: I, norm: Option<RmsNorm>, row: &[f32], into: &mut [f32]) {
    let Some(norm) = norm else { return into[..row.len()].copy_from_slice(row) };
    let inverse_rms = norm.inverse_rms(isa, row);
    for ((into, number), gain) in into.iter_mut().zip(row).zip(norm.gains) {
        *into = number * inverse_rms * gain;
    }
}

#[test]
fn exp_is_accurate_and_keeps_zero_and_nan() {
    let ours = |power: f32| exp(crate::isa::Portable::<8>, [power; 8])[0];
    for power in (-8600..8600).map(|hundredths| hundredths as f32 / 100.0) {
        assert!((f64::from(ours(power)) / f64::from(power).exp() - 1.0).abs() < 3e-7, "{power}");
    }
    assert_eq!(ours(f32::NEG_INFINITY), 0.0);
    assert!(ours(f32::NAN).is_nan());
}

#[test]
fn exp2_is_accurate_and_keeps_nan() {
    let ours = |power: f32| times_exp2(crate::isa::Portable::<8>, 1.0, [power; 8])[0];
    for power in (-3000..=0).map(|hundredths| hundredths as f32 / 100.0) {
        assert!((ours(power) / power.exp2() - 1.0).abs() < 8e-5, "{power}");
    }
    assert_eq!(ours(f32::NEG_INFINITY), 0.0);
    assert!(ours(f32::NAN).is_nan());
}
