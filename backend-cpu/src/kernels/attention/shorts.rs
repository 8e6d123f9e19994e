//! Attention in int16, which x86 multiplies twice as fast as f32. It is about as exact as the f16 numbers that it reads.
//!
//! Every key, value and query has a scale of its own. A value's scale goes into its prob, and each query's probs are then
//! rounded with one scale for each segment of four pages. The scales are chosen so that no sum overflows 32 bits.

use std::ops::Range;

use half::bf16;
use halfbyte_core::step::PAGE_TOKENS;

use super::partials::{Partials, Softmax};
use super::tile::{BLOCK_TOKENS, Factors, Kernel, SCORE_STRIDE, Tile, set_column};
use crate::isa::{Isa, MAX_LANES};
use crate::kernels::lanes::store_words;
use crate::kernels::math::{load_some, store_some, times_exp2};
use crate::kernels::short_heads::{PIECE_DIMS, SHORT_KEYS, SHORT_VALUES};
use crate::kernels::with_rows;

const SEGMENT_PAGES: usize = 4;
const SEGMENT_TOKENS: usize = SEGMENT_PAGES * PAGE_TOKENS;
const SEGMENTS: usize = BLOCK_TOKENS / SEGMENT_TOKENS;
/// What the probs in any one lane of a segment sum to at most, before they are rounded.
const LANE_SUM: f32 = 23_000.0;
const _: () = assert!((MAX_LANES as f32 * LANE_SUM + 64.0) * SHORT_VALUES.top < i32::MAX as f32);
/// Keeps a segment's scale and its inverse finite, even if no key is seen.
const MIN_LANE_SUM: f32 = 1e-30;
/// How far ahead of the loads the cache is prefetched.
const PREFETCH_PAGES: usize = 5;
/// The words in a page's values for each dim.
const PAGE_WORDS: usize = PAGE_TOKENS / 2;

pub struct Shorts;

impl Kernel for Shorts {
    /// Its words, and then its scale.
    fn query_length(head_dim: usize) -> usize {
        head_dim / 2 + 1
    }

    fn prepare<I: Isa>(isa: I, queries: &[&[f32]], scratch: &mut [f32], prepared: &mut [f32]) {
        let rows = queries.len();
        let length = queries[0].len() / 2;
        let words = &mut scratch[..rows * length];
        let scales = &mut [bf16::ZERO; MAX_LANES][..rows];
        SHORT_KEYS.round(isa, |row| queries[row], bytemuck::cast_slice_mut(words), scales);
        for (row, (words, scale)) in words.chunks_exact(length).zip(scales).enumerate() {
            set_column(prepared, rows, row, words);
            prepared[length * rows + row] = scale.to_f32();
        }
    }

    fn attend<I: Isa>(isa: I, tile: &Tile, scores: &mut [f32], partials: &mut Partials) {
        let rows = tile.visible.len();
        with_rows!(rows, I::ATTENTION_ROWS, |R| isa.enter(
            #[inline(always)]
            || score::<I, R>(isa, tile, scores)
        ));
        let mut prob_scales = [[0.0; SEGMENTS]; MAX_LANES];
        isa.enter(
            #[inline(always)]
            || exponentiate(isa, tile, scores, partials, &mut prob_scales),
        );
        with_rows!(rows, I::ATTENTION_ROWS, |R| isa.enter(
            #[inline(always)]
            || add_values::<I, R>(isa, tile, bytemuck::cast_slice(scores), &prob_scales, partials)
        ));
    }
}

/// The segments of the block that have any of the tile's pages.
#[inline(always)]
fn segments(tile: &Tile) -> Range<usize> {
    tile.pages.start / SEGMENT_PAGES..tile.pages.end.div_ceil(SEGMENT_PAGES)
}

#[inline(always)]
fn load_scales<I: Isa>(isa: I, scales: &[u16]) -> I::Floats {
    // SAFETY: the slice has `LANES` elements.
    unsafe { isa.load_bf16(scales[..I::LANES].as_ptr()) }
}

/// Leaves scores that lack their query's scale.
#[inline(always)]
fn score<I: Isa, const R: usize>(isa: I, tile: &Tile, scores: &mut [f32]) {
    let words = tile.cache.shape.head_dim / 2;
    let queries: &[i32] = bytemuck::cast_slice(tile.queries);
    for index in tile.pages.clone() {
        let page = tile.page::<i32>(index);
        let upcoming = tile.upcoming_keys::<i32>(index + PREFETCH_PAGES);
        isa.prefetch(upcoming.as_ptr().wrapping_add(words * PAGE_TOKENS).cast());
        for first in (0..words).step_by(PIECE_DIMS / 2) {
            let count = (words - first).min(PIECE_DIMS / 2);
            let queries = Factors { numbers: &queries[first * R..], count, strides: [1, R] };
            for slot in (0..PAGE_TOKENS).step_by(2 * I::LANES) {
                let keys = &page.keys[first * PAGE_TOKENS + slot..];
                let upcoming = &upcoming[first * PAGE_TOKENS + slot * count..];
                let dots = accumulate(isa, [[isa.splat_int(0); 2]; R], queries, keys, PAGE_TOKENS, upcoming);
                let scores = &mut scores[index * PAGE_TOKENS + slot..][..(R - 1) * SCORE_STRIDE + 2 * I::LANES];
                let scales = &page.key_scales()[slot..];
                let scales = [load_scales(isa, scales), load_scales(isa, &scales[I::LANES..])];
                match first {
                    0 => add_scores::<I, R, false>(isa, scores, dots, scales),
                    _ => add_scores::<I, R, true>(isa, scores, dots, scales),
                }
            }
        }
    }
}

/// Writes a piece's share of two vectors of each query's scores, on top of any `EARLIER` pieces'.
#[inline(always)]
fn add_scores<I: Isa, const R: usize, const EARLIER: bool>(
    isa: I,
    scores: &mut [f32],
    dots: [[I::Ints; 2]; R],
    scales: [I::Floats; 2],
) {
    for row in 0..R {
        for half in 0..2 {
            let scores = &mut scores[row * SCORE_STRIDE + half * I::LANES..][..I::LANES];
            let earlier = if EARLIER { load_some(isa, scores) } else { isa.splat(0.0) };
            store_some(isa, scores, isa.mul_add(isa.to_floats(dots[row][half]), scales[half], earlier));
        }
    }
}

/// Turns each query's scores, in place, into the words of its probs times their values' scales.
#[inline(always)]
fn exponentiate<I: Isa>(
    isa: I,
    tile: &Tile,
    scores: &mut [f32],
    partials: &mut Partials,
    prob_scales: &mut [[f32; SEGMENTS]],
) {
    let mut value_scales = [0.0; BLOCK_TOKENS];
    for index in tile.pages.clone() {
        let stored = tile.page::<i32>(index);
        let scales = &mut value_scales[index * PAGE_TOKENS..][..PAGE_TOKENS];
        for slot in (0..PAGE_TOKENS).step_by(I::LANES) {
            store_some(isa, &mut scales[slot..], load_scales(isa, &stored.value_scales()[slot..]));
        }
        scales[tile.used_slots(index)..].fill(0.0);
    }

    // Sums across lanes have a long latency, so each loop takes all queries through one of them.
    let segments = segments(tile);
    let pages = segments.start * SEGMENT_PAGES..segments.end * SEGMENT_PAGES;
    for (row, softmax) in partials.softmaxes.iter_mut().enumerate() {
        softmax.row_max = tile.masked(isa, scores, row, &pages).1;
    }
    let query_scales = &tile.queries[tile.queries.len() - tile.visible.len()..];
    let mut row_sums = [isa.splat(0.0); MAX_LANES];
    let mut lane_sums = [[isa.splat(0.0); SEGMENTS]; MAX_LANES];
    for (row, (softmax, query_scale)) in partials.softmaxes.iter().zip(query_scales).enumerate() {
        let to_powers = [-softmax.row_max, query_scale * partials.scale * std::f32::consts::LOG2_E];
        for segment in segments.clone() {
            let scores = &mut scores[row * SCORE_STRIDE..].as_chunks_mut().0[segment];
            let [of_probs, scaled] = exponentiate_segment(isa, scores, &value_scales.as_chunks().0[segment], to_powers);
            // Zero times a number is zero, unless a value was NaN or infinite.
            row_sums[row] = isa.add(row_sums[row], isa.mul_add(scaled, isa.splat(0.0), of_probs));
            lane_sums[row][segment] = scaled;
        }
    }
    let mut inverse_scales = [[0.0; SEGMENTS]; MAX_LANES];
    for (row, (softmax, query_scale)) in partials.softmaxes.iter_mut().zip(query_scales).enumerate() {
        let row_max = (softmax.row_max * query_scale).max(f32::MIN);
        *softmax = Softmax { row_max, row_sum: isa.reduce_sum(row_sums[row]) };
        for segment in segments.clone() {
            let greatest = isa.reduce_max(isa.max(lane_sums[row][segment], isa.splat(MIN_LANE_SUM)));
            prob_scales[row][segment] = greatest * LANE_SUM.recip();
            inverse_scales[row][segment] = LANE_SUM / greatest;
        }
    }
    for row in 0..tile.visible.len() {
        for segment in segments.clone() {
            let probs = &mut scores[row * SCORE_STRIDE..].as_chunks_mut().0[segment];
            round_segment(isa, probs, inverse_scales[row][segment]);
        }
    }
}

/// Replaces scores with their probs times `value_scales`. Returns each lane's sum of the probs, and of those products.
/// A prob is 2 to the power of `(score + shift) × factor`.
#[inline(always)]
fn exponentiate_segment<I: Isa>(
    isa: I,
    scores: &mut [f32; SEGMENT_TOKENS],
    value_scales: &[f32; SEGMENT_TOKENS],
    [shift, factor]: [f32; 2],
) -> [I::Floats; 2] {
    let mut sums = [isa.splat(0.0); 2];
    for (scores, value_scales) in scores.chunks_exact_mut(I::LANES).zip(value_scales.chunks_exact(I::LANES)) {
        let powers = isa.mul(isa.add(load_some(isa, scores), isa.splat(shift)), isa.splat(factor));
        let probs = times_exp2(isa, 1.0, powers);
        let scaled = isa.mul(probs, load_some(isa, value_scales));
        sums = [isa.add(sums[0], probs), isa.add(sums[1], scaled)];
        store_some(isa, scores, scaled);
    }
    sums
}

/// Leaves the words in the first half of `probs`.
#[inline(always)]
fn round_segment<I: Isa>(isa: I, probs: &mut [f32; SEGMENT_TOKENS], inverse_scale: f32) {
    let inverse_scale = isa.splat(inverse_scale);
    for pair in 0..SEGMENT_TOKENS / (2 * I::LANES) {
        let low = isa.round(isa.mul(load_some(isa, &probs[2 * pair * I::LANES..]), inverse_scale));
        let high = isa.round(isa.mul(load_some(isa, &probs[(2 * pair + 1) * I::LANES..]), inverse_scale));
        store_words(isa, bytemuck::cast_slice_mut(&mut probs[pair * I::LANES..]), [low, high]);
    }
}

#[inline(always)]
fn add_values<I: Isa, const R: usize>(
    isa: I,
    tile: &Tile,
    probs: &[i32],
    prob_scales: &[[f32; SEGMENTS]; MAX_LANES],
    partials: &mut Partials,
) {
    let head_dim = tile.cache.shape.head_dim;
    let width = partials.width;
    let sums = partials.sums();
    for segment in segments(tile) {
        let first_page = segment * SEGMENT_PAGES;
        let pages = first_page.max(tile.pages.start)..tile.pages.end.min(first_page + SEGMENT_PAGES);
        for at in (0..head_dim).step_by(2 * I::LANES) {
            let mut dots = [[isa.splat_int(0); 2]; R];
            for index in pages.clone() {
                let upcoming = tile.upcoming_values::<i32>(index + PREFETCH_PAGES);
                let numbers = &probs[segment * SEGMENT_TOKENS + (index - first_page) * PAGE_WORDS..];
                let probs = Factors { numbers, count: PAGE_WORDS, strides: [SCORE_STRIDE, 1] };
                let values = &tile.page::<i32>(index).values[at..];
                dots = accumulate(isa, dots, probs, values, head_dim, &upcoming[at * PAGE_WORDS..]);
            }
            for row in 0..R {
                let scale = isa.splat(prob_scales[row][segment]);
                let sums = &mut sums[row * width + at..][..2 * I::LANES];
                for (sums, dots) in sums.chunks_exact_mut(I::LANES).zip(dots[row]) {
                    store_some(isa, sums, isa.mul_add(isa.to_floats(dots), scale, load_some(isa, sums)));
                }
            }
        }
    }
}

/// Adds each query's word `i` times `matrix[i × stride..]` to its two vectors, and prefetches as much of `upcoming`.
#[inline(always)]
fn accumulate<I: Isa, const R: usize>(
    isa: I,
    mut dots: [[I::Ints; 2]; R],
    factors: Factors<i32>,
    matrix: &[i32],
    stride: usize,
    upcoming: &[i32],
) -> [[I::Ints; 2]; R] {
    assert!(factors.fit::<I>(R, matrix.len(), stride));
    let [row_stride, step] = factors.strides;
    for index in 0..factors.count {
        for line in (0..2 * I::LANES).step_by(MAX_LANES) {
            isa.prefetch(upcoming.as_ptr().wrapping_add(index * 2 * I::LANES + line).cast());
        }
        // SAFETY: the assertion covers the last index of the factors and of the matrix.
        unsafe {
            let left = isa.load_ints(matrix.as_ptr().add(index * stride));
            let right = isa.load_ints(matrix.as_ptr().add(index * stride + I::LANES));
            for row in 0..R {
                let factor = isa.splat_int(*factors.numbers.get_unchecked(row * row_stride + index * step));
                dots[row] = isa.dot_shorts(dots[row], [left, right], factor);
            }
        }
    }
    dots
}
