//! Int8 levels go through attention's matmuls as they are, and their grids are applied once for each token:
//!
//! ```text
//! score = scale × (query · levels) + center × Σ query        output = Σ (prob × scale) × levels + Σ prob × center
//! ```

use half::f16;
use halfbyte_core::step::PAGE_TOKENS;

use crate::isa::Isa;
use crate::kernels::cache::{Element, Grids};
use crate::kernels::math::{load_some, store_some};

/// Starts loading the grids that follow a page's keys or values, if they are levels.
#[inline(always)]
pub fn prefetch_grids<I: Isa, E: Element>(isa: I, half: &[E], head_dim: usize) {
    if E::IS_LEVEL {
        let scales = half.as_ptr().wrapping_add(PAGE_TOKENS * head_dim).cast::<f16>();
        isa.prefetch(scales.cast());
        isa.prefetch(scales.wrapping_add(PAGE_TOKENS).cast());
    }
}

/// The scales and the centers of a vector of slots.
#[inline(always)]
fn load_grids<I: Isa>(isa: I, [scales, centers]: &Grids, slot: usize) -> [I::Floats; 2] {
    let slots = slot..slot + I::LANES;
    // SAFETY: each slice has `LANES` elements.
    unsafe { [f16::load(isa, scales[slots.clone()].as_ptr()), f16::load(isa, centers[slots].as_ptr())] }
}

/// Turns each row's products with the levels of two vectors of keys, from `slot` on, into scores.
#[inline(always)]
pub fn apply_key_grids<I: Isa, const R: usize>(
    isa: I,
    products: &mut [[I::Floats; 2]; R],
    query_sums: [f32; R],
    grids: &Grids,
    slot: usize,
) {
    for side in 0..2 {
        let [scales, centers] = load_grids(isa, grids, slot + side * I::LANES);
        for row in 0..R {
            let of_centers = isa.mul(isa.splat(query_sums[row]), centers);
            products[row][side] = isa.mul_add(products[row][side], scales, of_centers);
        }
    }
}

/// Multiplies a page's probs by their values' scales, and adds their products with the centers to each row's sums. Only
/// the first `count` slots are in use.
#[inline(always)]
pub fn apply_value_grids<I: Isa, const R: usize>(
    isa: I,
    probs: &mut [f32],
    stride: usize,
    center_sums: &mut [I::Floats; R],
    grids: &Grids,
    count: usize,
) {
    let mut without_unused;
    let mut grids = grids;
    if count < PAGE_TOKENS {
        without_unused = *grids;
        without_unused[1][count..].fill(f16::ZERO);
        grids = &without_unused;
    }
    for slot in (0..PAGE_TOKENS).step_by(I::LANES) {
        let [scales, centers] = load_grids(isa, grids, slot);
        for row in 0..R {
            let probs = &mut probs[row * stride + slot..][..I::LANES];
            let unscaled = load_some(isa, probs);
            center_sums[row] = isa.mul_add(unscaled, centers, center_sums[row]);
            store_some(isa, probs, isa.mul(unscaled, scales));
        }
    }
}
