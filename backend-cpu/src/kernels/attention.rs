//! Attention over the paged cache (see [`super::cache`]). Bound by f32 multiply-adds, or by memory where a KV
//! head serves a single query.
//!
//! A thread takes a tile of up to six queries that share a KV head, from one token or from neighbours, so each key and
//! value is widened once for all of them. It scores every visible key, takes the softmax, then sums the values. Both
//! matmuls are one loop: broadcast a number of each query, multiply two vectors of the cache.
//!
//! Int8 levels go through that loop as they are, and their grids are applied once for each token:
//!
//! ```text
//! score = scale × (query · levels) + center × Σ query        output = Σ (prob × scale) × levels + Σ prob × center
//! ```

use std::cell::RefCell;
use std::ops::Range;

use half::f16;
use halfbyte_core::graph;
use halfbyte_core::step::{PAGE_TOKENS, Span, Step, pages_of};

use super::activations::grown;
use super::cache::{Cache, Element, Grids, has_levels};
use super::math::{exp, load_some, store_some, sum};
use super::{MAX_ROWS, with_rows};
use crate::isa::Isa;
use crate::pool::{Disjoint, Pool};

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = RefCell::default();
}

/// Some of a span's queries for one KV head, counted token by token and then head by head.
struct Tile<'a> {
    span: &'a Span,
    first_row: usize,
    kv_head: usize,
    heads: Range<usize>,
    queries: Range<usize>,
}

pub struct Attention<'a> {
    pub step: &'a Step,
    pub op: &'a graph::Attention,
    pub cache: &'a Cache,
    pub queries: &'a [f32],
}

impl Attention<'_> {
    pub fn run<I: Isa>(&self, isa: I, pool: &mut Pool, output: &mut [f32]) {
        if has_levels(self.cache.shape) {
            self.run_over::<I, i8>(isa, pool, output);
        } else {
            self.run_over::<I, f16>(isa, pool, output);
        }
    }

    fn run_over<I: Isa, E: Element>(&self, isa: I, pool: &mut Pool, output: &mut [f32]) {
        let tiles = self.tiles();
        let output = Disjoint::new(output);
        pool.run(tiles.len(), 1, |range| {
            SCRATCH.with_borrow_mut(|scratch| {
                for tile in &tiles[range] {
                    with_rows!(tile.queries.len(), MAX_ROWS, |R| {
                        // SAFETY: tiles share no query, and the pool gives each to one thread.
                        isa.enter(
                            #[inline(always)]
                            || unsafe { self.attend::<I, E, R>(isa, tile, scratch, &output) },
                        )
                    });
                }
            });
        });
    }

    fn tiles(&self) -> Vec<Tile<'_>> {
        let mut tiles = Vec::new();
        let mut first_head = 0;
        for group in self.op.kv_head_of.chunk_by(PartialEq::eq) {
            let heads = first_head..first_head + group.len();
            let mut first_row = 0;
            for span in &self.step.spans {
                // Even tiles: seven queries run better as four and three than as six and one.
                let count = span.positions.len() * group.len();
                let parts = count.div_ceil(MAX_ROWS);
                tiles.extend((0..parts).map(|part| {
                    let queries = count * part / parts..count * (part + 1) / parts;
                    Tile { span, first_row, kv_head: group[0], heads: heads.clone(), queries }
                }));
                first_row += span.positions.len();
            }
            first_head = heads.end;
        }
        tiles
    }

    /// # Safety
    /// No other thread may write the outputs of the tile's queries.
    #[inline(always)]
    unsafe fn attend<I: Isa, E: Element, const R: usize>(
        &self,
        isa: I,
        tile: &Tile,
        scratch: &mut Vec<f32>,
        output: &Disjoint<f32>,
    ) {
        let head_dim = self.cache.shape.head_dim;
        let wide = 2 * I::LANES;
        let token = |row: usize| (tile.queries.start + row) / tile.heads.len();
        let head = |row: usize| tile.heads.start + (tile.queries.start + row) % tile.heads.len();
        let places: [usize; R] = std::array::from_fn(|row| {
            ((tile.first_row + token(row)) * self.op.kv_head_of.len() + head(row)) * head_dim
        });

        let visible_to =
            |row: usize| self.op.mask.visible(tile.span.positions.start + token(row), tile.span.keys_end());
        let page_range = pages_of(visible_to(0).start..visible_to(R - 1).end);
        // Columns of scores count from the start of the first page that the tile sees.
        let origin = page_range.start * PAGE_TOKENS;
        let visible: [Range<usize>; R] = std::array::from_fn(|row| {
            let Range { start, end } = visible_to(row);
            start - origin..end - origin
        });
        let pages = tile.span.leases[self.cache.shape.pool.0].slice(page_range);
        let score_width = pages.len() * PAGE_TOKENS;
        let acc_width = head_dim.next_multiple_of(wide);
        let (scores, acc) = grown(scratch, R * (score_width + acc_width)).split_at_mut(R * score_width);

        let queries = places.map(|place| &self.queries[place..][..head_dim]);
        let mut query_sums = [0.0; R];
        if E::IS_LEVEL {
            for row in 0..R {
                query_sums[row] = sum(isa, queries[row]);
            }
        }
        for (index, &page) in pages.iter().enumerate() {
            let page = self.cache.page::<E>(tile.kv_head, page);
            // What comes next: the following page's keys, or after the last, the first page's values.
            let next = match pages.get(index + 1) {
                Some(&next) => self.cache.page::<E>(tile.kv_head, next).keys,
                None => self.cache.page(tile.kv_head, pages[0]).values,
            };
            prefetch_grids(isa, next, head_dim);
            for slot in (0..PAGE_TOKENS).step_by(wide) {
                let zeros = [[isa.splat(0.0); 2]; R];
                let mut sums =
                    accumulate(isa, zeros, queries, &page.keys[slot..], PAGE_TOKENS, &next[slot * head_dim..]);
                if E::IS_LEVEL {
                    apply_key_grids(isa, &mut sums, query_sums, page.key_grids(), slot);
                }
                store_pairs(isa, &mut scores[index * PAGE_TOKENS + slot..], score_width, sums);
            }
        }

        let mut row_sums = [0.0; R];
        for row in 0..R {
            let scores = &mut scores[row * score_width..][..score_width];
            row_sums[row] = match cfg!(target_arch = "wasm32") {
                true => exponentiate_outlined(isa, scores, visible[row].clone(), self.op.scale),
                false => exponentiate(isa, scores, visible[row].clone(), self.op.scale),
            };
        }

        acc.fill(0.0);
        let mut center_sums = [isa.splat(0.0); R];
        for (index, &page) in pages.iter().enumerate() {
            let next = self.cache.page::<E>(tile.kv_head, *pages.get(index + 1).unwrap_or(&page)).values;
            let page = self.cache.page::<E>(tile.kv_head, page);
            prefetch_grids(isa, next, head_dim);
            // Slots past the tile's last token may hold anything, and zero times NaN is not zero.
            let count = PAGE_TOKENS.min(visible[R - 1].end - index * PAGE_TOKENS);
            if E::IS_LEVEL {
                let probs = &mut scores[index * PAGE_TOKENS..];
                apply_value_grids(isa, probs, score_width, &mut center_sums, page.value_grids(), count);
            }
            let probs = std::array::from_fn(|row| &scores[row * score_width + index * PAGE_TOKENS..][..count]);
            for at in (0..head_dim).step_by(wide) {
                let sums = load_pairs::<I, R>(isa, &acc[at..], acc_width);
                let sums = accumulate(isa, sums, probs, &page.values[at..], head_dim, &next[at * PAGE_TOKENS..]);
                store_pairs(isa, &mut acc[at..], acc_width, sums);
            }
        }

        for row in 0..R {
            // SAFETY: the caller has these queries to itself.
            let output = unsafe { output.part(places[row], head_dim) };
            let inverse_sum = row_sums[row].recip();
            let center_sum = isa.reduce_sum(center_sums[row]);
            for (output, &sum) in output.iter_mut().zip(&acc[row * acc_width..]) {
                *output = if E::IS_LEVEL { sum + center_sum } else { sum } * inverse_sum;
            }
        }
    }
}

/// Adds `factors[row][i] × matrix[i × stride..]` to each row's two vectors, and prefetches as much of `upcoming`.
#[inline(always)]
fn accumulate<I: Isa, E: Element, const R: usize>(
    isa: I,
    mut sums: [[I::Floats; 2]; R],
    factors: [&[f32]; R],
    matrix: &[E],
    stride: usize,
    upcoming: &[E],
) -> [[I::Floats; 2]; R] {
    let count = factors[0].len();
    assert!(factors.iter().all(|row| row.len() == count) && count * stride + 2 * I::LANES <= matrix.len() + stride);
    for index in 0..count {
        isa.prefetch(upcoming.as_ptr().wrapping_add(index * 2 * I::LANES).cast());
        // SAFETY: the assertion covers the last index of the factors and of the matrix.
        unsafe {
            let left = E::load(isa, matrix.as_ptr().add(index * stride));
            let right = E::load(isa, matrix.as_ptr().add(index * stride + I::LANES));
            for row in 0..R {
                let factor = isa.splat(*factors[row].get_unchecked(index));
                sums[row] = [isa.mul_add(factor, left, sums[row][0]), isa.mul_add(factor, right, sums[row][1])];
            }
        }
    }
    sums
}

/// Starts loading the grids that follow a page's keys or values, if they are levels.
#[inline(always)]
fn prefetch_grids<I: Isa, E: Element>(isa: I, half: &[E], head_dim: usize) {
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
fn apply_key_grids<I: Isa, const R: usize>(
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
fn apply_value_grids<I: Isa, const R: usize>(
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

/// Turns the visible scores into unnormalised softmax probs and the rest into zeros. Returns their sum.
#[inline(always)]
fn exponentiate<I: Isa>(isa: I, scores: &mut [f32], visible: Range<usize>, scale: f32) -> f32 {
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    let mut row_max = isa.splat(f32::NEG_INFINITY);
    for scores in scores.chunks_exact(I::LANES) {
        row_max = isa.max(row_max, load_some(isa, scores));
    }
    let shift = isa.splat(-isa.reduce_max(row_max));
    let mut row_sum = isa.splat(0.0);
    for scores in scores.chunks_exact_mut(I::LANES) {
        let probs = exp(isa, isa.mul(isa.add(load_some(isa, scores), shift), isa.splat(scale)));
        row_sum = isa.add(row_sum, probs);
        store_some(isa, scores, probs);
    }
    isa.reduce_sum(row_sum)
}

/// [`exponentiate`] as one function for wasm, where a copy for each row of each tile would add kilobytes to the download.
#[inline(never)]
fn exponentiate_outlined<I: Isa>(isa: I, scores: &mut [f32], visible: Range<usize>, scale: f32) -> f32 {
    isa.enter(
        #[inline(always)]
        || exponentiate(isa, scores, visible, scale),
    )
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
