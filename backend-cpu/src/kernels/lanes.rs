//! Rounds vectors whose lanes each have a scale of their own, to words of `N` levels: two shorts or four bytes.

use super::math::{load_some, store_some};
use super::shorts::{BYTES, scale_to};
use crate::isa::{Isa, MAX_LANES};

/// Each lane's step between levels: for shorts that have `length`, or for bytes up to 127. Not finite if its numbers are not.
#[inline(always)]
pub fn scales_of<I: Isa, const N: usize>(isa: I, vectors: &[I::Floats], length: f32) -> I::Floats {
    let mut total = isa.splat(0.0);
    let mut greatest = isa.splat(0.0);
    for &vector in vectors {
        total = isa.mul_add(vector, vector, total);
        greatest = isa.max(greatest, isa.mul(vector, vector));
    }
    // The maximum drops a NaN, and zero times the total brings it back.
    let (squares, top) =
        if N == BYTES { (isa.mul_add(total, isa.splat(0.0), greatest), 127.0) } else { (total, length) };
    let mut scales = [0.0; MAX_LANES];
    store_some(isa, &mut scales, squares);
    for scale in &mut scales[..I::LANES] {
        *scale = scale_to(top, *scale);
    }
    load_some(isa, &scales)
}

/// Writes a vector of words for each `N` of `vectors`, `stride` apart. Returns each lane's sum of levels.
#[inline(always)]
pub fn round_lanes<I: Isa, const N: usize>(
    isa: I,
    vectors: &[I::Floats],
    scale: I::Floats,
    bias: i32,
    words: &mut [i32],
    stride: usize,
) -> I::Floats {
    let inverse_scale = isa.div(isa.splat(1.0), scale);
    let mut sums = isa.splat_int(0);
    for (index, vectors) in vectors.as_chunks::<N>().0.iter().enumerate() {
        let mut levels = [isa.splat_int(bias); N];
        for at in 0..N {
            levels[at] = isa.add_ints(levels[at], isa.round(isa.mul(vectors[at], inverse_scale)));
            sums = isa.add_ints(sums, levels[at]);
        }
        store_words(isa, &mut words[index * stride..], levels);
    }
    isa.to_floats(sums)
}

#[inline(always)]
pub fn store_words<I: Isa, const N: usize>(isa: I, words: &mut [i32], levels: [I::Ints; N]) {
    let joined = match *levels.as_slice() {
        [low, high] => isa.join_shorts(low, high),
        [a, b, c, d] => isa.join_bytes(isa.join_shorts(a, c), isa.join_shorts(b, d)),
        _ => unreachable!(),
    };
    // SAFETY: the slice has `LANES` words.
    unsafe { isa.store_ints(words[..I::LANES].as_mut_ptr(), joined) };
}
