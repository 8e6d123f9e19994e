//! Bounds on the tokens that have only a ceiling. Each pass covers the vocabulary, so it is written to vectorize.

use std::f32::consts::LOG2_E;

use crate::sampling::candidates::RUN;

/// Independent accumulators in a pass.
const LANES: usize = 8;
/// Covers the rounding of the f32 sums and exponents below.
const MASS_SLACK: f64 = 1.001;

/// The highest ceiling.
pub fn highest(ceilings: &[f32]) -> f32 {
    let higher = |a: f32, b: f32| if a > b { a } else { b };
    let (vectors, rest) = ceilings.as_chunks::<LANES>();
    let mut highest = [f32::NEG_INFINITY; LANES];
    for vector in vectors {
        highest = std::array::from_fn(|lane| higher(vector[lane], highest[lane]));
    }
    highest.into_iter().chain(rest.iter().copied()).fold(f32::NEG_INFINITY, higher)
}

/// How many ceilings are at least `floor`.
pub fn count_above(ceilings: &[f32], floor: f32) -> usize {
    ceilings.iter().fold(0, |count: u32, &ceiling| count.wrapping_add(u32::from(ceiling >= floor))) as usize
}

/// At least the summed probability, over the best token's, of the tokens whose ceiling is at least `floor`. No ceiling
/// may be above `best_logit`.
pub fn mass_above(ceilings: &[f32], floor: f32, best_logit: f32, temperature: f32) -> f64 {
    let scale = (LOG2_E / temperature).min(f32::MAX);
    let mass = |ceiling: f32| if ceiling >= floor { exp2_or_more((ceiling - best_logit) * scale) } else { 0.0 };
    let run_mass = |run: &[f32]| {
        let (vectors, rest) = run.as_chunks::<LANES>();
        let mut sums = [0.0; LANES];
        for vector in vectors {
            sums = std::array::from_fn(|lane| sums[lane] + mass(vector[lane]));
        }
        f64::from(sums.into_iter().chain(rest.iter().copied().map(mass)).sum::<f32>())
    };
    MASS_SLACK * ceilings.chunks(8 * RUN).map(run_mass).sum::<f64>()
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
