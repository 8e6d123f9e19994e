//! A few queries that share a KV head, and their part of one block. Each key and value is loaded once for all of them.
//!
//! A kernel scores every key, takes the softmax, then sums the values. Both matmuls are one loop: broadcast a number of
//! each query, multiply two vectors of the cache.

use std::ops::Range;

use halfbyte_core::step::{PAGE_TOKENS, PageId};

use super::partials::Partials;
use crate::isa::{Isa, MAX_LANES};
use crate::kernels::cache::{Cache, Page};
use crate::kernels::math::load_some;

/// A tile's scores for one block stay in the nearest cache, and the block's keys and values in the next.
pub const BLOCK_TOKENS: usize = 16 * PAGE_TOKENS;
/// From one query's scores to the next's. A power of two would put them all in the same sets of the cache.
pub const SCORE_STRIDE: usize = BLOCK_TOKENS + MAX_LANES;

/// The arithmetic for one way of storing the cache.
pub trait Kernel {
    /// The numbers that a query takes in [`Tile::queries`].
    fn query_length(head_dim: usize) -> usize;

    /// Writes a tile's queries as it reads them. `scratch` has room for as many numbers.
    fn prepare<I: Isa>(isa: I, queries: &[&[f32]], scratch: &mut [f32], prepared: &mut [f32]);

    /// Adds the tile's keys to `partials`, which have none yet. `scores` is scratch.
    fn attend<I: Isa>(isa: I, tile: &Tile, scores: &mut [f32], partials: &mut Partials);
}

pub struct Tile<'a> {
    pub cache: &'a Cache,
    pub kv_head: usize,
    /// The pages of the block that any query sees.
    pub pages: Range<usize>,
    /// Where those are in the cache.
    pub page_ids: &'a [PageId],
    /// Those of the pages that follow, to prefetch.
    pub next_ids: &'a [PageId],
    /// The slots of the block that each query sees.
    pub visible: &'a [Range<usize>],
    /// `[number][query]`.
    pub queries: &'a [f32],
}

impl Tile<'_> {
    #[inline(always)]
    pub fn page<T: bytemuck::Pod>(&self, index: usize) -> Page<'_, T> {
        self.cache.page(self.kv_head, self.page_ids[index - self.pages.start])
    }

    /// The slots of a page that are in use. Later ones may hold anything, and zero times NaN is not zero.
    #[inline(always)]
    pub fn used_slots(&self, index: usize) -> usize {
        PAGE_TOKENS.min(self.visible[self.visible.len() - 1].end - index * PAGE_TOKENS)
    }

    /// A page's keys, to prefetch. Past the last page come the values, which are read next.
    #[inline(always)]
    pub fn upcoming_keys<T: bytemuck::Pod>(&self, index: usize) -> &[T] {
        if index < self.pages.end { self.page(index).keys } else { self.upcoming_values(index - self.pages.len()) }
    }

    /// A page's values, to prefetch. Past the last page come the next block's keys.
    #[inline(always)]
    pub fn upcoming_values<T: bytemuck::Pod>(&self, index: usize) -> &[T] {
        match index.checked_sub(self.pages.end).and_then(|index| self.next_ids.get(index)) {
            Some(&next) => self.cache.page(self.kv_head, next).keys,
            None => self.page(index.min(self.pages.end - 1)).values,
        }
    }

    /// One query's scores for some `pages`, with minus infinity for the keys that it does not see, and the greatest.
    #[inline(always)]
    pub fn masked<'s, I: Isa>(
        &self,
        isa: I,
        scores: &'s mut [f32],
        row: usize,
        pages: &Range<usize>,
    ) -> (&'s mut [f32], f32) {
        let slots = pages.start * PAGE_TOKENS..pages.end * PAGE_TOKENS;
        let scores = &mut scores[row * SCORE_STRIDE..];
        scores[slots.start..self.visible[row].start].fill(f32::NEG_INFINITY);
        scores[self.visible[row].end..slots.end].fill(f32::NEG_INFINITY);
        let scores = &mut scores[slots];
        let mut greatest = [isa.splat(f32::MIN); 2];
        for pair in scores.chunks_exact(2 * I::LANES) {
            for half in 0..2 {
                greatest[half] = isa.max(greatest[half], load_some(isa, &pair[half * I::LANES..]));
            }
        }
        let row_max = isa.reduce_max(isa.max(greatest[0], greatest[1]));
        (scores, row_max)
    }
}

/// Writes one of `rows` rows as a column of `matrix`.
#[inline(always)]
pub fn set_column(matrix: &mut [f32], rows: usize, row: usize, numbers: &[f32]) {
    for (index, &number) in numbers.iter().enumerate() {
        matrix[index * rows + row] = number;
    }
}

/// `count` numbers for each query. The strides lead to the next query and to the next number.
#[derive(Clone, Copy)]
pub struct Factors<'a, T> {
    pub numbers: &'a [T],
    pub count: usize,
    pub strides: [usize; 2],
}

impl<T> Factors<'_, T> {
    /// Whether there are factors for `rows`, and a matrix of `length` has a pair of vectors for each, `stride` apart.
    #[inline(always)]
    pub fn fit<I: Isa>(&self, rows: usize, length: usize, stride: usize) -> bool {
        let [row_stride, step] = self.strides;
        self.count > 0
            && (rows - 1) * row_stride + (self.count - 1) * step < self.numbers.len()
            && (self.count - 1) * stride + 2 * I::LANES <= length
    }
}
