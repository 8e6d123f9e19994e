//! Rounds the heads of queries, keys or values to int16, each with a scale of its own.

use half::bf16;

use super::math::load_some;
use crate::isa::{Isa, MAX_LANES};

/// Below this, squares underflow and a length is not to be trusted.
const MIN_SCALE: f32 = 1e-20;

/// The dims whose products are summed in 32 bits. Rounding costs the root of this.
pub const PIECE_DIMS: usize = 64;

/// The limits that a head's levels keep to.
pub struct ShortGrid {
    /// On each one's magnitude.
    pub top: f32,
    /// On the Euclidean length of each [`PIECE_DIMS`] of them.
    length: f32,
}

/// For queries too. No dot product exceeds the product of two lengths, and this one's square fits an i32.
pub const SHORT_KEYS: ShortGrid = ShortGrid { top: 32_766.0, length: 46_000.0 };
/// Values leave the rest of 31 bits to the probs.
pub const SHORT_VALUES: ShortGrid = ShortGrid { top: 5_800.0, length: f32::INFINITY };

impl ShortGrid {
    /// Rounds one of `heads` for each scale. A scale is NaN if a number is not finite, so the fault reaches the logits.
    pub fn round<'a, I: Isa>(
        &self,
        isa: I,
        heads: impl Fn(usize) -> &'a [f32],
        levels: &mut [i16],
        scales: &mut [bf16],
    ) {
        let head_dim = levels.len() / scales.len();
        isa.enter(
            #[inline(always)]
            || {
                // A scale has a long latency, so all are found before any head is rounded.
                for (index, scale) in scales.iter_mut().enumerate() {
                    *scale = self.scale(isa, heads(index));
                }
                for (index, (levels, scale)) in levels.chunks_exact_mut(head_dim).zip(scales).enumerate() {
                    round_head(isa, heads(index), scale.to_f32().recip(), levels);
                }
            },
        );
    }

    #[inline(always)]
    fn scale<I: Isa>(&self, isa: I, head: &[f32]) -> bf16 {
        let mut greatest = isa.splat(0.0);
        let mut longest = 0f32;
        let mut is_finite = true;
        for piece in head.chunks(PIECE_DIMS) {
            let mut total = isa.splat(0.0);
            for numbers in piece.chunks(I::LANES) {
                let numbers = load_some(isa, numbers);
                let squares = isa.mul(numbers, numbers);
                total = isa.add(total, squares);
                greatest = isa.max(greatest, squares);
            }
            let total = isa.reduce_sum(total);
            longest = longest.max(total);
            is_finite &= total.is_finite();
        }
        let square = (isa.reduce_max(greatest) / self.top.powi(2)).max(longest / self.length.powi(2));
        // Rounding the scale up clips nothing.
        let bits = square.sqrt().max(MIN_SCALE).to_bits().div_ceil(1 << 16);
        if is_finite { bf16::from_bits(bits as u16) } else { bf16::NAN }
    }
}

#[inline(always)]
fn round_head<I: Isa>(isa: I, head: &[f32], inverse_scale: f32, levels: &mut [i16]) {
    for (numbers, levels) in head.chunks(I::LANES).zip(levels.chunks_mut(I::LANES)) {
        let rounded = isa.round(isa.mul(load_some(isa, numbers), isa.splat(inverse_scale)));
        let mut lanes = [0; MAX_LANES];
        // SAFETY: no vector is longer than `lanes`.
        unsafe { isa.store_ints(lanes.as_mut_ptr(), rounded) };
        let shorts = lanes.map(|lane| lane as i16);
        match levels.len() == I::LANES {
            // The same with a constant count, which makes it one vector operation.
            true => levels[..I::LANES].copy_from_slice(&shorts[..I::LANES]),
            false => levels.copy_from_slice(&shorts[..levels.len()]),
        }
    }
}
