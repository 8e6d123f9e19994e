//! Attention in int16 (see [`super::shorts`]), for many queries that all see the same keys, in a graph that allows
//! rounding. Bound by multiplications.
//!
//! Keys and values are first rounded, in blocks of 128 tokens. A thread then takes two vectors of one head's queries
//! through the blocks with a running softmax, so that scores never leave the nearest cache. A lane owns a query: both
//! matmuls broadcast the cache's words, nothing is summed across lanes, and a head of 72 needs no padding.
//!
//! ```text
//! key_words: [page][pair of dims][32 tokens]       value_words: [pair of tokens][dim]
//! ```

use half::f16;
use halfbyte_core::graph::{self, Graph, Mask};
use halfbyte_core::step::{PAGE_TOKENS, PageId, pages_of};

use super::activations::{Line, grown};
use super::attention::Attention;
use super::cache::{Element, has_levels};
use super::math::{exp, load_some, store_some};
use super::shorts::{FULL_LENGTH, dot_words, round_pair, scale_to};
use crate::isa::{Isa, MAX_LANES};
use crate::pool::{Disjoint, Pool};

const BLOCK_PAGES: usize = 4;
const BLOCK_TOKENS: usize = BLOCK_PAGES * PAGE_TOKENS;
/// The length of one dim's levels over a block's values, and the level of the block's greatest prob. Their product, times
/// the root of the block's tokens, fits an i32.
const VALUE_LENGTH: f32 = 16_384.0;
const TOP_PROB: f32 = 11_500.0;
/// The tiles of queries that a thread claims at a time, and makes its scratch for.
const GRAIN_TILES: usize = 4;

/// One KV head's rounded keys and values for a block of tokens.
#[derive(Clone, Default)]
struct Block {
    tokens: usize,
    key_words: Vec<Line>,
    /// By token.
    key_scales: Vec<f32>,
    value_words: Vec<Line>,
    /// By dim.
    value_scales: Vec<f32>,
}

/// Room for a sequence's blocks, `[kv_head][block]`.
#[derive(Default)]
pub struct FullAttention {
    blocks: Vec<Block>,
}

impl FullAttention {
    /// Whether it can stand in for the f32 kernel.
    pub fn takes<I: Isa>(graph: &Graph, op: &graph::Attention) -> bool {
        I::MULTIPLIES_SHORTS && graph.allows_rounding && op.mask == Mask::Full && !has_levels(graph.caches[op.cache.0])
    }

    pub fn run<I: Isa>(&mut self, isa: I, pool: &mut Pool, attention: &Attention, output: &mut [f32]) {
        let Attention { step, op, cache, queries } = attention;
        let head_dim = cache.shape.head_dim;
        let row_width = op.kv_head_of.len() * head_dim;
        let output = Disjoint::new(output);
        let mut first_row = 0;
        for span in &step.spans {
            let tokens = span.positions.end;
            let pages = span.leases[cache.shape.pool.0].slice(pages_of(0..tokens));
            let head_blocks = tokens.div_ceil(BLOCK_TOKENS);
            let count = cache.shape.kv_heads * head_blocks;
            self.blocks.resize_with(count.max(self.blocks.len()), Block::default);
            pool.run_chunks(&mut self.blocks[..count], 1, 1, |index, block| {
                let first_token = index % head_blocks * BLOCK_TOKENS;
                block[0].tokens = BLOCK_TOKENS.min(tokens - first_token);
                isa.enter(
                    #[inline(always)]
                    || block[0].fill(isa, attention, index / head_blocks, &pages[first_token / PAGE_TOKENS..]),
                );
            });

            let rows = first_row..first_row + span.positions.len();
            let head_tiles = rows.len().div_ceil(2 * I::LANES);
            pool.run(op.kv_head_of.len() * head_tiles, GRAIN_TILES, |items| {
                let mut tile = Tile::new(isa, head_dim);
                for item in items {
                    let head = item / head_tiles;
                    let first = rows.start + item % head_tiles * 2 * I::LANES;
                    let places =
                        (first..rows.end.min(first + 2 * I::LANES)).map(|row| row * row_width + head * head_dim);
                    tile.start(places.clone().map(|place| &queries[place..][..head_dim]), op.scale);
                    for block in &self.blocks[op.kv_head_of[head] * head_blocks..][..head_blocks] {
                        tile.attend(block);
                    }
                    // SAFETY: tiles share no query, and the pool gives each to one thread.
                    tile.finish(places.map(|place| unsafe { output.part(place, head_dim) }));
                }
            });
            first_row = rows.end;
        }
    }
}

impl Block {
    /// Rounds `self.tokens` tokens from the start of `pages`.
    #[inline(always)]
    fn fill<I: Isa>(&mut self, isa: I, attention: &Attention, kv_head: usize, pages: &[PageId]) {
        let head_dim = attention.cache.shape.head_dim;
        let dims = padded(head_dim);
        let mut vectors = vec![isa.splat(0.0); head_dim.max(BLOCK_TOKENS)];

        let key_words = words_in(&mut self.key_words, BLOCK_TOKENS * head_dim / 2);
        let key_scales = grown(&mut self.key_scales, BLOCK_TOKENS);
        for token in (0..self.tokens).step_by(I::LANES) {
            let keys = attention.cache.page::<f16>(kv_head, pages[token / PAGE_TOKENS]).keys;
            for dim in 0..head_dim {
                vectors[dim] = widen(isa, &keys[dim * PAGE_TOKENS + token % PAGE_TOKENS..]);
            }
            let words = &mut key_words[key_word(token, head_dim)..];
            round_lanes(isa, &vectors[..head_dim], FULL_LENGTH, words, PAGE_TOKENS, &mut key_scales[token..]);
        }

        let value_words = words_in(&mut self.value_words, BLOCK_TOKENS / 2 * dims);
        let value_scales = grown(&mut self.value_scales, dims);
        // Slots past the last token may hold anything, so a zero completes the last pair.
        let vectors = &mut vectors[..self.tokens.next_multiple_of(2)];
        vectors.fill(isa.splat(0.0));
        for dim in (0..head_dim).step_by(I::LANES) {
            for (&page, vectors) in pages.iter().zip(vectors[..self.tokens].chunks_mut(PAGE_TOKENS)) {
                let values = attention.cache.page::<f16>(kv_head, page).values;
                for (slot, vector) in vectors.iter_mut().enumerate() {
                    *vector = widen(isa, &values[slot * head_dim + dim..]);
                }
            }
            round_lanes(isa, vectors, VALUE_LENGTH, &mut value_words[dim..], dims, &mut value_scales[dim..]);
        }
    }
}

/// A head's dims, up to whole vectors. Those that are added hold anything.
fn padded(head_dim: usize) -> usize {
    head_dim.next_multiple_of(MAX_LANES)
}

/// Where a token's first word is among a block's keys.
#[inline(always)]
fn key_word(token: usize, head_dim: usize) -> usize {
    token / PAGE_TOKENS * PAGE_TOKENS * head_dim / 2 + token % PAGE_TOKENS
}

fn words_in(lines: &mut Vec<Line>, words: usize) -> &mut [i32] {
    bytemuck::cast_slice_mut(grown(lines, words.div_ceil(MAX_LANES)))
}

#[inline(always)]
fn widen<I: Isa>(isa: I, halves: &[f16]) -> I::Floats {
    // SAFETY: the slice has `LANES` elements.
    unsafe { f16::load(isa, halves[..I::LANES].as_ptr()) }
}

/// Scales each lane to `length`, and writes a vector of words for each pair of `vectors`, `stride` apart.
#[inline(always)]
fn round_lanes<I: Isa>(
    isa: I,
    vectors: &[I::Floats],
    length: f32,
    words: &mut [i32],
    stride: usize,
    scales: &mut [f32],
) {
    let mut squares = isa.splat(0.0);
    for &vector in vectors {
        squares = isa.mul_add(vector, vector, squares);
    }
    store_some(isa, scales, squares);
    for scale in &mut scales[..I::LANES] {
        *scale = scale_to(length, *scale);
    }
    let inverse_scales = isa.div(isa.splat(1.0), load_some(isa, scales));
    for (index, &pair) in vectors.as_chunks().0.iter().enumerate() {
        let words = &mut words[index * stride..][..I::LANES];
        // SAFETY: the slice has `LANES` words.
        unsafe { isa.store_ints(words.as_mut_ptr(), round_pair(isa, pair, inverse_scales)) };
    }
}

/// Two vectors of queries on their way through the blocks.
struct Tile<I: Isa> {
    isa: I,
    head_dim: usize,
    /// `[pair of dims][query]`.
    query_words: Vec<Line>,
    /// What turns a score into a power of e.
    query_scales: [I::Floats; 2],
    /// By token of a block.
    scores: Vec<[I::Floats; 2]>,
    /// `[pair of tokens][query]`.
    prob_words: Vec<Line>,
    row_max: [I::Floats; 2],
    row_sum: [I::Floats; 2],
    /// `[dim][query]`: the queries, and then their weighted sums of values.
    numbers: Vec<Line>,
}

impl<I: Isa> Tile<I> {
    const QUERIES: usize = 2 * I::LANES;

    fn new(isa: I, head_dim: usize) -> Self {
        let zeros = isa.enter(
            #[inline(always)]
            || [isa.splat(0.0); 2],
        );
        let lines = |rows: usize| vec![bytemuck::Zeroable::zeroed(); (rows * Self::QUERIES).div_ceil(MAX_LANES)];
        Self {
            isa,
            head_dim,
            query_words: lines(head_dim / 2),
            query_scales: zeros,
            scores: vec![zeros; BLOCK_TOKENS.max(head_dim)],
            prob_words: lines(BLOCK_TOKENS / 2),
            row_max: zeros,
            row_sum: zeros,
            numbers: lines(padded(head_dim)),
        }
    }

    /// Lanes with no query hold anything.
    fn start<'a>(&mut self, queries: impl Iterator<Item = &'a [f32]>, softmax_scale: f32) {
        let isa = self.isa;
        let numbers: &mut [f32] = bytemuck::cast_slice_mut(&mut self.numbers);
        for (lane, query) in queries.enumerate() {
            numbers.chunks_exact_mut(Self::QUERIES).zip(query).for_each(|(lanes, &number)| lanes[lane] = number);
        }
        isa.enter(
            #[inline(always)]
            || {
                let vectors = &mut self.scores.as_flattened_mut()[..self.head_dim];
                for half in 0..2 {
                    for dim in 0..self.head_dim {
                        vectors[dim] = load_some(isa, &numbers[dim * Self::QUERIES + half * I::LANES..]);
                    }
                    let words = &mut bytemuck::cast_slice_mut(&mut self.query_words)[half * I::LANES..];
                    let mut scales = [0.0; MAX_LANES];
                    round_lanes(isa, vectors, FULL_LENGTH, words, Self::QUERIES, &mut scales);
                    self.query_scales[half] = isa.mul(load_some(isa, &scales), isa.splat(softmax_scale));
                }
                numbers.fill(0.0);
                self.row_max = [isa.splat(f32::NEG_INFINITY); 2];
                self.row_sum = [isa.splat(0.0); 2];
            },
        );
    }

    fn attend(&mut self, block: &Block) {
        // Eight rows of two vectors take half of AVX-512's registers, and four take half of AVX2's.
        if I::LANES == MAX_LANES { self.attend_in::<8>(block) } else { self.attend_in::<4>(block) }
    }

    fn attend_in<const R: usize>(&mut self, block: &Block) {
        let isa = self.isa;
        isa.enter(
            #[inline(always)]
            || {
                let block_max = self.score::<R>(block);
                let block_sum = self.exponentiate(block.tokens, block_max);
                let mut of_earlier = block_max;
                let mut of_block = block_max;
                for half in 0..2 {
                    let row_max = isa.max(self.row_max[half], block_max[half]);
                    of_earlier[half] =
                        exp(isa, isa.mul(minus(isa, self.row_max[half], row_max), self.query_scales[half]));
                    of_block[half] = exp(isa, isa.mul(minus(isa, block_max[half], row_max), self.query_scales[half]));
                    let earlier_sum = isa.mul(self.row_sum[half], of_earlier[half]);
                    self.row_sum[half] = isa.mul_add(block_sum[half], of_block[half], earlier_sum);
                    self.row_max[half] = row_max;
                }
                self.add_values::<R>(block, of_earlier, of_block);
            },
        );
    }

    /// Scores a block's keys, and returns each query's greatest score.
    #[inline(always)]
    fn score<const R: usize>(&mut self, block: &Block) -> [I::Floats; 2] {
        let isa = self.isa;
        let queries = bytemuck::cast_slice(&self.query_words);
        let keys: &[i32] = bytemuck::cast_slice(&block.key_words);
        let mut block_max = [isa.splat(f32::NEG_INFINITY); 2];
        for first in (0..block.tokens).step_by(R) {
            let dots = dot_words::<I, R>(isa, queries, &keys[key_word(first, self.head_dim)..], [1, PAGE_TOKENS]);
            let scales = &block.key_scales[first..][..R];
            let scores = &mut self.scores[first..][..R];
            for row in 0..R {
                for half in 0..2 {
                    scores[row][half] = isa.mul(isa.to_floats(dots[row][half]), isa.splat(scales[row]));
                }
            }
            if first + R > block.tokens {
                scores[block.tokens - first..].fill([isa.splat(f32::NEG_INFINITY); 2]);
            }
            for row in 0..R {
                block_max = [isa.max(block_max[0], scores[row][0]), isa.max(block_max[1], scores[row][1])];
            }
        }
        block_max
    }

    /// Turns scores into the levels of probs, and returns each query's sum of those before they are rounded.
    #[inline(always)]
    fn exponentiate(&mut self, tokens: usize, block_max: [I::Floats; 2]) -> [I::Floats; 2] {
        let isa = self.isa;
        let log2_e = isa.splat(std::f32::consts::LOG2_E);
        let scales = [isa.mul(self.query_scales[0], log2_e), isa.mul(self.query_scales[1], log2_e)];
        let words: &mut [i32] = bytemuck::cast_slice_mut(&mut self.prob_words);
        let pairs = self.scores[..tokens.next_multiple_of(2)].as_chunks::<2>().0;
        let mut sums = [isa.splat(0.0); 2];
        for ([even, odd], words) in pairs.iter().zip(words.chunks_exact_mut(Self::QUERIES)) {
            for half in 0..2 {
                let low = prob_level(isa, isa.mul(minus(isa, even[half], block_max[half]), scales[half]));
                let high = prob_level(isa, isa.mul(minus(isa, odd[half], block_max[half]), scales[half]));
                sums[half] = isa.add(sums[half], isa.add(low, high));
                let levels = isa.join_shorts(isa.round(low), isa.round(high));
                // SAFETY: the chunk has two vectors of words.
                unsafe { isa.store_ints(words.as_mut_ptr().add(half * I::LANES), levels) };
            }
        }
        sums
    }

    /// Weighs the sums so far and the block's own, and adds them.
    #[inline(always)]
    fn add_values<const R: usize>(&mut self, block: &Block, of_earlier: [I::Floats; 2], of_block: [I::Floats; 2]) {
        let isa = self.isa;
        let probs = &bytemuck::cast_slice(&self.prob_words)[..block.tokens.div_ceil(2) * Self::QUERIES];
        let values: &[i32] = bytemuck::cast_slice(&block.value_words);
        let numbers: &mut [f32] = bytemuck::cast_slice_mut(&mut self.numbers);
        for first in (0..self.head_dim).step_by(R) {
            let dots = dot_words::<I, R>(isa, probs, &values[first..], [1, padded(self.head_dim)]);
            let scales = &block.value_scales[first..][..R];
            let numbers = &mut numbers[first * Self::QUERIES..][..R * Self::QUERIES];
            for row in 0..R {
                for half in 0..2 {
                    let sums = &mut numbers[row * Self::QUERIES + half * I::LANES..][..I::LANES];
                    let earlier = isa.mul(load_some(isa, sums), of_earlier[half]);
                    let scales = isa.mul(of_block[half], isa.splat(scales[row]));
                    store_some(isa, sums, isa.mul_add(isa.to_floats(dots[row][half]), scales, earlier));
                }
            }
        }
    }

    fn finish<'a>(&mut self, outputs: impl Iterator<Item = &'a mut [f32]>) {
        let isa = self.isa;
        let numbers: &mut [f32] = bytemuck::cast_slice_mut(&mut self.numbers);
        isa.enter(
            #[inline(always)]
            || {
                for half in 0..2 {
                    let inverse_sum = isa.div(isa.splat(1.0), self.row_sum[half]);
                    for lanes in numbers.chunks_exact_mut(Self::QUERIES) {
                        let sums = &mut lanes[half * I::LANES..];
                        store_some(isa, sums, isa.mul(load_some(isa, sums), inverse_sum));
                    }
                }
            },
        );
        for (lane, output) in outputs.enumerate() {
            output
                .iter_mut()
                .zip(numbers.chunks_exact(Self::QUERIES))
                .for_each(|(number, lanes)| *number = lanes[lane]);
        }
    }
}

#[inline(always)]
fn minus<I: Isa>(isa: I, a: I::Floats, b: I::Floats) -> I::Floats {
    isa.mul_add(b, isa.splat(-1.0), a)
}

/// [`TOP_PROB`] × 2ˣ for x up to 0, within 8e-5 of it, by a minimax cubic in x's fraction. NaN for NaN.
#[inline(always)]
fn prob_level<I: Isa>(isa: I, powers: I::Floats) -> I::Floats {
    let powers = isa.max(isa.splat(-64.0), powers);
    let exponents = isa.round(powers);
    let fractions = minus(isa, powers, isa.to_floats(exponents));
    let mut series = isa.splat(TOP_PROB * 0.055_171_67);
    for coefficient in [0.242_611_12, 0.693_260_97, 0.999_928_06] {
        series = isa.mul_add(series, fractions, isa.splat(TOP_PROB * coefficient));
    }
    isa.mul(series, isa.exp2(exponents))
}

#[test]
fn prob_levels_are_accurate_and_keep_nan() {
    let ours = |power: f32| prob_level(crate::isa::Portable::<8>, [power; 8])[0] / TOP_PROB;
    for power in (-3000..=0).map(|hundredths| hundredths as f32 / 100.0) {
        assert!((ours(power) / power.exp2() - 1.0).abs() < 8e-5, "{power}");
    }
    assert!(ours(f32::NEG_INFINITY) < 1e-18);
    assert!(ours(f32::NAN).is_nan());
}
