//! Attention in f32, over a cache of f16 numbers or int8 levels.

use std::marker::PhantomData;

use halfbyte_core::step::PAGE_TOKENS;

use super::grids::{apply_key_grids, apply_value_grids, prefetch_grids};
use super::partials::{Partials, Softmax};
use super::tile::{Factors, Kernel, SCORE_STRIDE, Tile, set_column};
use crate::isa::Isa;
use crate::kernels::cache::Element;
use crate::kernels::math::{exp, load_some, store_some};
use crate::kernels::with_rows;

pub struct Floats<E>(PhantomData<E>);

impl<E: Element> Kernel for Floats<E> {
    fn query_length(head_dim: usize) -> usize {
        head_dim
    }

    fn prepare<I: Isa>(_isa: I, queries: &[&[f32]], _scratch: &mut [f32], prepared: &mut [f32]) {
        for (row, query) in queries.iter().enumerate() {
            set_column(prepared, queries.len(), row, query);
        }
    }

    fn attend<I: Isa>(isa: I, tile: &Tile, scores: &mut [f32], partials: &mut Partials) {
        with_rows!(tile.visible.len(), I::ATTENTION_ROWS, |R| isa.enter(
            #[inline(always)]
            || score::<I, E, R>(isa, tile, scores)
        ));
        isa.enter(
            #[inline(always)]
            || exponentiate(isa, tile, scores, partials),
        );
        with_rows!(tile.visible.len(), I::ATTENTION_ROWS, |R| isa.enter(
            #[inline(always)]
            || add_values::<I, E, R>(isa, tile, scores, partials)
        ));
    }
}

#[inline(always)]
fn score<I: Isa, E: Element, const R: usize>(isa: I, tile: &Tile, scores: &mut [f32]) {
    let head_dim = tile.cache.shape.head_dim;
    let queries = Factors { numbers: tile.queries, count: head_dim, strides: [1, R] };
    let mut query_sums = [0.0; R];
    if E::IS_LEVEL {
        for dim in tile.queries.as_chunks::<R>().0 {
            query_sums.iter_mut().zip(dim).for_each(|(sum, number)| *sum += number);
        }
    }
    for index in tile.pages.clone() {
        let page = tile.page::<E>(index);
        let upcoming = tile.upcoming_keys::<E>(index + 1);
        prefetch_grids(isa, upcoming, head_dim);
        for slot in (0..PAGE_TOKENS).step_by(2 * I::LANES) {
            let zeros = [[isa.splat(0.0); 2]; R];
            let mut sums =
                accumulate(isa, zeros, queries, &page.keys[slot..], PAGE_TOKENS, &upcoming[slot * head_dim..]);
            if E::IS_LEVEL {
                apply_key_grids(isa, &mut sums, query_sums, page.key_grids(), slot);
            }
            store_pairs(isa, &mut scores[index * PAGE_TOKENS + slot..], SCORE_STRIDE, sums);
        }
    }
}

/// Turns the visible scores into unnormalised probs, and the rest into zeros.
#[inline(always)]
fn exponentiate<I: Isa>(isa: I, tile: &Tile, scores: &mut [f32], partials: &mut Partials) {
    let scale = isa.splat(partials.scale);
    for (row, softmax) in partials.softmaxes.iter_mut().enumerate() {
        let (scores, row_max) = tile.masked(isa, scores, row, &tile.pages);
        let shift = isa.splat(-row_max);
        let mut row_sum = isa.splat(0.0);
        for scores in scores.chunks_exact_mut(I::LANES) {
            let probs = exp(isa, isa.mul(isa.add(load_some(isa, scores), shift), scale));
            row_sum = isa.add(row_sum, probs);
            store_some(isa, scores, probs);
        }
        *softmax = Softmax { row_max, row_sum: isa.reduce_sum(row_sum) };
    }
}

#[inline(always)]
fn add_values<I: Isa, E: Element, const R: usize>(isa: I, tile: &Tile, probs: &mut [f32], partials: &mut Partials) {
    let head_dim = tile.cache.shape.head_dim;
    let width = partials.width;
    let acc = partials.sums();
    let mut center_sums = [isa.splat(0.0); R];
    for index in tile.pages.clone() {
        let page = tile.page::<E>(index);
        let upcoming = tile.upcoming_values::<E>(index + 1);
        prefetch_grids(isa, upcoming, head_dim);
        let probs = &mut probs[index * PAGE_TOKENS..];
        let count = tile.used_slots(index);
        if E::IS_LEVEL {
            apply_value_grids(isa, probs, SCORE_STRIDE, &mut center_sums, page.value_grids(), count);
        }
        let probs = Factors { numbers: &*probs, count, strides: [SCORE_STRIDE, 1] };
        for at in (0..head_dim).step_by(2 * I::LANES) {
            let sums = load_pairs::<I, R>(isa, &acc[at..], width);
            let sums = accumulate(isa, sums, probs, &page.values[at..], head_dim, &upcoming[at * PAGE_TOKENS..]);
            store_pairs(isa, &mut acc[at..], width, sums);
        }
    }
    if E::IS_LEVEL {
        for (sums, centers) in acc.chunks_exact_mut(width).zip(center_sums) {
            let center_sum = isa.reduce_sum(centers);
            sums.iter_mut().for_each(|sum| *sum += center_sum);
        }
    }
}

/// Adds each query's factor `i` times `matrix[i × stride..]` to its two vectors, and prefetches as much of `upcoming`.
#[inline(always)]
fn accumulate<I: Isa, E: Element, const R: usize>(
    isa: I,
    mut sums: [[I::Floats; 2]; R],
    factors: Factors<f32>,
    matrix: &[E],
    stride: usize,
    upcoming: &[E],
) -> [[I::Floats; 2]; R] {
    assert!(factors.fit::<I>(R, matrix.len(), stride));
    let [row_stride, step] = factors.strides;
    for index in 0..factors.count {
        isa.prefetch(upcoming.as_ptr().wrapping_add(index * 2 * I::LANES).cast());
        // SAFETY: the assertion covers the last index of the factors and of the matrix.
        unsafe {
            let left = E::load(isa, matrix.as_ptr().add(index * stride));
            let right = E::load(isa, matrix.as_ptr().add(index * stride + I::LANES));
            for row in 0..R {
                let factor = isa.splat(*factors.numbers.get_unchecked(row * row_stride + index * step));
                sums[row] = [isa.mul_add(factor, left, sums[row][0]), isa.mul_add(factor, right, sums[row][1])];
            }
        }
    }
    sums
}

#[inline(always)]
fn load_pairs<I: Isa, const R: usize>(isa: I, rows: &[f32], stride: usize) -> [[I::Floats; 2]; R] {
    let mut pairs = [[isa.splat(0.0); 2]; R];
    for row in 0..R {
        let (left, right) = rows[row * stride..][..2 * I::LANES].split_at(I::LANES);
        pairs[row] = [load_some(isa, left), load_some(isa, right)];
    }
    pairs
}

#[inline(always)]
fn store_pairs<I: Isa, const R: usize>(isa: I, rows: &mut [f32], stride: usize, pairs: [[I::Floats; 2]; R]) {
    for row in 0..R {
        let (left, right) = rows[row * stride..][..2 * I::LANES].split_at_mut(I::LANES);
        store_some(isa, left, pairs[row][0]);
        store_some(isa, right, pairs[row][1]);
    }
}
