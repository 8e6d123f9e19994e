//! Symmetric round-to-nearest, which int8 and uncalibrated symmetric AWQ share.

use half::f16;
use halfbyte_core::weights::{Bits, Float};

/// Sets the levels, and returns their scale and zero point. Both f16 and `float` hold the scale exactly.
pub fn round_symmetric(bits: Bits, float: Float, weights: &[f32], levels: &mut [u8]) -> (f16, u8) {
    // Floats that are not negative order as their bits do, and integers vectorize.
    let absmax = f32::from_bits(weights.iter().fold(0, |absmax, weight| absmax.max(weight.abs().to_bits())));
    let zero = bits.max_level().div_ceil(2) as f32;
    let scale = f16::from_f32(absmax / (zero - 1.0)).clamp(f16::MIN_POSITIVE_SUBNORMAL, f16::from_f32(32_768.0));
    // bf16 has three bits fewer, and rounding up clips nothing.
    let scale = if float == Float::Bf16 { f16::from_bits(scale.to_bits().next_multiple_of(8)) } else { scale };
    let inverse_scale = scale.to_f32().recip();
    for (level, weight) in levels.iter_mut().zip(weights) {
        *level = (weight * inverse_scale + zero + 0.5).min(bits.max_level() as f32) as u8;
    }
    (scale, zero as u8)
}
