//! Narrow floats and directed rounding. The 16-bit conversions have no branches, so that loops over lanes vectorize.

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

/// A binary float format: its stored mantissa bits and largest exponent.
#[derive(Clone, Copy)]
pub struct Format(i32, i32);
pub const BINARY16: Format = Format(10, 15);
pub const BFLOAT16: Format = Format(7, 127);
pub const BINARY32: Format = Format(23, 127);

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Rounding {
    #[inline(always)]
    pub fn to_integer(self, x: f64) -> f64 {
        match self {
            Self::Nearest => x.round_ties_even(),
            Self::Zero => x.trunc(),
            Self::Down => x.floor(),
            Self::Up => x.ceil(),
        }
    }

    /// The value of `format` that `x` rounds to.
    #[inline(always)]
    pub fn to_format(self, x: f64, Format(mantissa, max_exponent): Format) -> f64 {
        if !x.is_finite() {
            return x;
        }
        let exponent = ((x.to_bits() >> 52 & 0x7ff) as i32 - 1023).max(1 - max_exponent);
        let step = power_of_two(exponent - mantissa);
        let rounded = self.to_integer(x / step) * step;
        let largest = power_of_two(max_exponent + 1) - power_of_two(max_exponent - mantissa);
        if rounded.abs() <= largest {
            return rounded;
        }
        let toward_zero = if x > 0.0 { Self::Down } else { Self::Up };
        let saturates = self == Self::Zero || self == toward_zero;
        if saturates { largest } else { f64::INFINITY }.copysign(x)
    }

    /// `a + b`, rounded once to f32.
    #[inline(always)]
    pub fn sum(self, a: f64, b: f64) -> f32 {
        let sum = a + b;
        if sum == 0.0 && self == Self::Down {
            return -((-a - b) as f32);
        }
        // Knuth's two-sum gives the rounding error exactly.
        let b_part = sum - a;
        let lost = (a - (sum - b_part)) + (b - b_part);
        // Rounds to odd: a sticky last bit stands for what f64 lost, so that rounding twice equals rounding once.
        let mut bits = sum.to_bits();
        if sum.is_finite() && lost != 0.0 && bits & 1 == 0 {
            bits = if (lost > 0.0) == (sum > 0.0) { bits + 1 } else { bits - 1 };
        }
        self.to_format(f64::from_bits(bits), BINARY32) as f32
    }
}

/// Rounds to odd, which keeps a later rounding to 16 bits correct.
#[inline(always)]
pub fn narrow_to_odd(x: f64) -> f32 {
    const DROPPED: u64 = (1 << 29) - 1;
    let bits = x.to_bits();
    f64::from_bits((bits | ((bits & DROPPED) + DROPPED)) & !DROPPED) as f32
}

/// Flushes a subnormal to zero, as `.ftz` does.
#[inline(always)]
pub fn flush(x: f32, enabled: bool) -> f32 {
    if enabled & (x.abs() < f32::MIN_POSITIVE) { 0f32.copysign(x) } else { x }
}

/// Clamps to 0..=1, with NaN becoming 0.
#[inline(always)]
pub fn saturate(x: f32, enabled: bool) -> f32 {
    let positive = if x > 0.0 { x } else { 0.0 };
    let clamped = if positive < 1.0 { positive } else { 1.0 };
    if enabled { clamped } else { x }
}

/// Reads the f16 in the low 16 bits.
#[inline(always)]
pub fn from_f16(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    let bias = if magnitude >= 0x7c00 { 224 << 23 } else { 112 << 23 };
    let subnormal = (magnitude as i32 as f32 * (1.0 / 16_777_216.0)).to_bits();
    f32::from_bits(if magnitude < 0x400 { subnormal } else { (magnitude << 13) + bias } | (bits & 0x8000) << 16)
}

#[inline(always)]
pub fn to_f16(x: f32) -> u32 {
    let magnitude = x.abs().to_bits();
    // Next to 0.5, an f32's last bit is worth as much as an f16 subnormal's, so the addition does the rounding.
    let subnormal = (x.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let normal = (magnitude + 0xfff + (magnitude >> 13 & 1)).wrapping_sub(112 << 23) >> 13;
    let rounded = if magnitude < 113 << 23 { subnormal } else { normal.min(0x7c00) };
    if x.is_nan() { 0x7fff } else { rounded | x.to_bits() >> 16 & 0x8000 }
}

/// Reads the bf16 in the low 16 bits.
#[inline(always)]
pub fn from_bf16(bits: u32) -> f32 {
    f32::from_bits(bits << 16)
}

#[inline(always)]
pub fn to_bf16(x: f32) -> u32 {
    if x.is_nan() { 0x7fff } else { (x.to_bits() + 0x7fff + (x.to_bits() >> 16 & 1)) >> 16 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use half::{bf16, f16};

    #[test]
    fn sixteen_bit_conversions_match_the_half_crate() {
        for half in (0..=u16::MAX).map(f16::from_bits).filter(|half| !half.is_nan()) {
            assert_eq!(from_f16(half.to_bits().into()).to_bits(), half.to_f32().to_bits());
        }
        let near_ties = (0..1u32 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| f32::from_bits(high << 12 | low)));
        for x in near_ties.filter(|x| !x.is_nan()) {
            assert_eq!(to_f16(x), u32::from(f16::from_f32(x).to_bits()), "{x}");
            assert_eq!(to_bf16(x), u32::from(bf16::from_f32(x).to_bits()), "{x}");
            assert_eq!(Rounding::Nearest.to_format(x.into(), BINARY16), f16::from_f32(x).to_f64(), "{x}");
        }
    }
}
