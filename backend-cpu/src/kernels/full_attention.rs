//! Attention in int16 or int8, for many queries that all see the same keys, in a graph that allows rounding. Bound by
//! multiplications.
//!
//! Keys and values are first rounded, in blocks of 128 tokens. A thread then takes two vectors of one head's queries
//! through the blocks with a running softmax, so that scores never leave the nearest cache. A lane owns a query: both
//! matmuls broadcast the blocks' words, nothing is summed across lanes, and a head of 72 needs no padding.
//!
//! A word holds `N` levels: two [shorts](super::shorts) or four bytes. Keys and values are centered first. Softmax ignores
//! what all keys share, and probs that round to zero still bring their block's mean value.
//!
//! ```text
//! key_words: [page][dim / N][32 tokens]       value_words: [token / N][dim]
//! ```

use half::f16;
use halfbyte_core::graph::{self, Graph};
use halfbyte_core::step::{PAGE_TOKENS, PageId, pages_of};

use super::activations::{Line, grown, lines_of};
use super::attention::Attention;
use super::cache::{Cache, Element, Storage};
use super::lanes::{round_lanes, scales_of, store_words};
use super::math::{exp, load_some, store_some, sum, times_exp2};
use super::shorts::{BYTES, FULL_LENGTH, SHORTS, dot_words};
use crate::isa::{Isa, MAX_LANES};
use crate::pool::{Disjoint, Pool};

const BLOCK_TOKENS: usize = 4 * PAGE_TOKENS;
/// The length of one dim's shorts over a block's values, and the short for the block's greatest prob. Their product, times
/// the root of the block's tokens, fits an i32.
const VALUE_LENGTH: f32 = 16_384.0;
const TOP_PROB: f32 = 11_500.0;
/// Added to a query's bytes, because one side of a byte product is unsigned.
const QUERY_BIAS: i32 = 128;
/// The tiles of queries that a thread claims at a time, and makes its scratch for.
const GRAIN_TILES: usize = 8;

/// What queries, keys, probs and values are rounded to.
#[derive(Clone, Copy, PartialEq)]
pub enum Levels {
    Int16,
    Int8,
}

impl Levels {
    /// None leaves `op` to the usual kernel. Int8 adds little to the error of a graph whose matmuls are in int8 already.
    pub fn of<I: Isa>(graph: &Graph, op: &graph::Attention, is_quantized: impl FnOnce() -> bool) -> Option<Self> {
        (I::MULTIPLIES_SHORTS && Storage::of::<I>(graph, op.cache) == Storage::Halves)
            .then(|| if I::HAS_VNNI && is_quantized() { Self::Int8 } else { Self::Int16 })
    }

    pub fn name(self) -> &'static str {
        if self == Self::Int8 { "int8" } else { "int16" }
    }
}

/// Room for a sequence's blocks, `[kv_head][block]`.
#[derive(Default)]
pub struct FullAttention {
    blocks: Vec<Block>,
}

impl FullAttention {
    pub fn run<I: Isa>(&mut self, isa: I, pool: &mut Pool, levels: Levels, attention: &Attention, output: &mut [f32]) {
        match levels {
            Levels::Int8 if I::HAS_VNNI => self.run_in::<I, BYTES>(isa, pool, attention, output),
            _ if I::MULTIPLIES_SHORTS => self.run_in::<I, SHORTS>(isa, pool, attention, output),
            _ => unreachable!(),
        }
    }

    fn run_in<I: Isa, const N: usize>(&mut self, isa: I, pool: &mut Pool, attention: &Attention, output: &mut [f32]) {
        let Attention { step, op, cache, queries, .. } = attention;
        let head_dim = cache.shape.head_dim;
        let output = Disjoint::new(output);
        let mut first_row = 0;
        for span in &step.spans {
            let tokens = span.keys_end();
            let pages = span.leases[cache.shape.pool.0].slice(pages_of(0..tokens));
            let head_blocks = tokens.div_ceil(BLOCK_TOKENS);
            let count = cache.shape.kv_heads * head_blocks;
            self.blocks.resize_with(count.max(self.blocks.len()), Block::default);
            pool.run_chunks(&mut self.blocks[..count], 1, 1, |index, block| {
                let head = Head { cache, kv_head: index / head_blocks, pages, tokens };
                isa.enter(
                    #[inline(always)]
                    || block[0].fill::<I, N>(isa, &head, index % head_blocks * BLOCK_TOKENS),
                );
            });

            let rows = first_row..first_row + span.positions.len();
            let head_tiles = rows.len().div_ceil(2 * I::LANES);
            let places = |item: usize| {
                let tile_rows = rows.clone().skip(item % head_tiles * 2 * I::LANES).take(2 * I::LANES);
                tile_rows.map(move |row| (row * op.kv_head_of.len() + item / head_tiles) * head_dim)
            };
            pool.run(op.kv_head_of.len() * head_tiles, GRAIN_TILES, |items| {
                let mut tile = Tile::<I, N>::new(isa, head_dim);
                for item in items {
                    tile.start(places(item).map(|place| &queries[place..][..head_dim]), op.scale);
                    // A head's rows are too far apart for the hardware's prefetcher.
                    let upcoming = places(item).map(|place| output.raw_part(place, head_dim).cast_const());
                    let mut upcoming = upcoming.chain(places(item + 1).map(|at| queries.as_ptr().wrapping_add(at)));
                    for block in &self.blocks[op.kv_head_of[item / head_tiles] * head_blocks..][..head_blocks] {
                        for head in upcoming.by_ref().take((4 * I::LANES).div_ceil(head_blocks)) {
                            (0..=head_dim).step_by(MAX_LANES).for_each(|at| isa.prefetch(head.wrapping_add(at).cast()));
                        }
                        tile.attend(block);
                    }
                    // SAFETY: tiles share no query, and the pool gives each to one thread.
                    tile.finish(places(item).map(|place| unsafe { output.part(place, head_dim) }));
                }
            });
            first_row = rows.end;
        }
    }
}

/// One KV head of a sequence, in the cache.
struct Head<'a> {
    cache: &'a Cache,
    kv_head: usize,
    pages: &'a [PageId],
    tokens: usize,
}

impl Head<'_> {
    /// The keys and the values of the page that holds `token`.
    #[inline(always)]
    fn page_of(&self, token: usize) -> [&[f16]; 2] {
        let page = self.cache.page(self.kv_head, self.pages[token / PAGE_TOKENS]);
        [page.keys, page.values]
    }
}

/// One KV head's rounded keys and values for some tokens. A number is its level times its scale, plus its center.
#[derive(Default)]
struct Block {
    tokens: usize,
    key_words: Vec<Line>,
    /// By token.
    key_scales: Vec<f32>,
    /// By token: what takes [`QUERY_BIAS`] out of a score.
    key_offsets: Vec<f32>,
    value_words: Vec<Line>,
    /// By dim.
    value_scales: Vec<f32>,
    value_centers: Vec<f32>,
}

impl Block {
    #[inline(always)]
    fn fill<I: Isa, const N: usize>(&mut self, isa: I, head: &Head, first_token: usize) {
        self.tokens = BLOCK_TOKENS.min(head.tokens - first_token);
        self.fill_keys::<I, N>(isa, head, first_token);
        self.fill_values::<I, N>(isa, head, first_token);
    }

    #[inline(always)]
    fn fill_keys<I: Isa, const N: usize>(&mut self, isa: I, head: &Head, first_token: usize) {
        let head_dim = head.cache.shape.head_dim;
        // All blocks must have one center, so it is the mean of the sequence's first few keys.
        let mut centers = vec![0.0; head_dim];
        let mut sample = [0.0; MAX_LANES];
        let sample = &mut sample[..I::LANES.min(head.tokens)];
        for (center, keys) in centers.iter_mut().zip(head.page_of(0)[0].chunks(PAGE_TOKENS)) {
            store_some(isa, sample, widen(isa, keys));
            *center = sum(isa, sample) / sample.len() as f32;
        }

        let mut vectors = vec![isa.splat(0.0); head_dim.next_multiple_of(N)];
        let words = lines_of(&mut self.key_words, BLOCK_TOKENS * head_dim.div_ceil(N));
        let scales = grown(&mut self.key_scales, BLOCK_TOKENS);
        let offsets = grown(&mut self.key_offsets, BLOCK_TOKENS);
        for token in (0..self.tokens).step_by(I::LANES) {
            let [keys, _] = head.page_of(first_token + token);
            for dim in 0..head_dim {
                let numbers = widen(isa, &keys[dim * PAGE_TOKENS + token % PAGE_TOKENS..]);
                vectors[dim] = isa.add(numbers, isa.splat(-centers[dim]));
            }
            let scale = scales_of::<I, N>(isa, &vectors, FULL_LENGTH);
            let words = &mut words[key_word::<N>(token, head_dim)..];
            let level_sums = round_lanes::<I, N>(isa, &vectors, scale, 0, words, PAGE_TOKENS);
            store_some(isa, &mut scales[token..], scale);
            store_some(isa, &mut offsets[token..], isa.mul(isa.mul(level_sums, scale), isa.splat(-QUERY_BIAS as f32)));
        }
    }

    #[inline(always)]
    fn fill_values<I: Isa, const N: usize>(&mut self, isa: I, head: &Head, first_token: usize) {
        let head_dim = head.cache.shape.head_dim;
        let dims = padded(head_dim);
        // Slots past the last token may hold anything, so zeros complete the last word.
        let mut vectors = vec![isa.splat(0.0); self.tokens.next_multiple_of(N)];
        let words = lines_of(&mut self.value_words, BLOCK_TOKENS / N * dims);
        let scales = grown(&mut self.value_scales, dims);
        let centers = grown(&mut self.value_centers, dims);
        for dim in (0..head_dim).step_by(I::LANES) {
            let mut sums = isa.splat(0.0);
            for (page, vectors) in vectors[..self.tokens].chunks_mut(PAGE_TOKENS).enumerate() {
                let [_, values] = head.page_of(first_token + page * PAGE_TOKENS);
                for (slot, vector) in vectors.iter_mut().enumerate() {
                    *vector = widen(isa, &values[slot * head_dim + dim..]);
                    sums = isa.add(sums, *vector);
                }
            }
            let center = isa.div(sums, isa.splat(self.tokens as f32));
            for vector in &mut vectors[..self.tokens] {
                *vector = minus(isa, *vector, center);
            }
            let scale = scales_of::<I, N>(isa, &vectors, VALUE_LENGTH);
            round_lanes::<I, N>(isa, &vectors, scale, 0, &mut words[dim..], dims);
            store_some(isa, &mut scales[dim..], scale);
            store_some(isa, &mut centers[dim..], center);
        }
    }
}

/// Two vectors of queries on their way through the blocks.
struct Tile<I: Isa, const N: usize> {
    isa: I,
    head_dim: usize,
    /// `[dim / N][query]`.
    query_words: Vec<Line>,
    /// What turns a score into a power of e.
    query_scales: [I::Floats; 2],
    /// By token of a block.
    scores: Vec<[I::Floats; 2]>,
    /// `[token / N][query]`.
    prob_words: Vec<Line>,
    row_max: [I::Floats; 2],
    row_sum: [I::Floats; 2],
    /// `[dim][query]`: the queries, and then their weighted sums of values.
    numbers: Vec<Line>,
}

impl<I: Isa, const N: usize> Tile<I, N> {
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
            query_words: lines(head_dim.div_ceil(N)),
            query_scales: zeros,
            scores: vec![zeros; BLOCK_TOKENS.max(head_dim)],
            prob_words: lines(BLOCK_TOKENS / N),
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
                let vectors = &mut self.scores.as_flattened_mut()[..self.head_dim.next_multiple_of(N)];
                vectors[self.head_dim..].fill(isa.splat(0.0));
                for half in 0..2 {
                    for dim in 0..self.head_dim {
                        vectors[dim] = load_some(isa, &numbers[dim * Self::QUERIES + half * I::LANES..]);
                    }
                    let scale = scales_of::<I, N>(isa, vectors, FULL_LENGTH);
                    let bias = if N == BYTES { QUERY_BIAS } else { 0 };
                    let words = &mut bytemuck::cast_slice_mut(&mut self.query_words)[half * I::LANES..];
                    round_lanes::<I, N>(isa, vectors, scale, bias, words, Self::QUERIES);
                    self.query_scales[half] = isa.mul(scale, isa.splat(softmax_scale));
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
                let mut weights = [[isa.splat(0.0); 3]; 2];
                for half in 0..2 {
                    let row_max = isa.max(self.row_max[half], block_max[half]);
                    let of_earlier =
                        exp(isa, isa.mul(minus(isa, self.row_max[half], row_max), self.query_scales[half]));
                    let of_block = exp(isa, isa.mul(minus(isa, block_max[half], row_max), self.query_scales[half]));
                    let of_center = isa.mul(block_sum[half], of_block);
                    weights[half] = [of_earlier, of_block, of_center];
                    self.row_sum[half] = isa.mul_add(self.row_sum[half], of_earlier, of_center);
                    self.row_max[half] = row_max;
                }
                self.add_values::<R>(block, weights);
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
            let dots =
                dot_words::<I, N, R>(isa, queries, &keys[key_word::<N>(first, self.head_dim)..], [1, PAGE_TOKENS]);
            let scales = &block.key_scales[first..][..R];
            let offsets = &block.key_offsets[first..][..R];
            let scores = &mut self.scores[first..][..R];
            for row in 0..R {
                let offset = isa.splat(if N == BYTES { offsets[row] } else { -0.0 });
                for half in 0..2 {
                    scores[row][half] = isa.mul_add(isa.to_floats(dots[row][half]), isa.splat(scales[row]), offset);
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
        let top = if N == BYTES { u8::MAX.into() } else { TOP_PROB };
        let log2_e = isa.splat(std::f32::consts::LOG2_E);
        let scales = [isa.mul(self.query_scales[0], log2_e), isa.mul(self.query_scales[1], log2_e)];
        let words: &mut [i32] = bytemuck::cast_slice_mut(&mut self.prob_words);
        let scores = self.scores[..tokens.next_multiple_of(N)].as_chunks::<N>().0;
        let mut sums = [isa.splat(0.0); 2];
        for (scores, words) in scores.iter().zip(words.chunks_exact_mut(Self::QUERIES)) {
            for half in 0..2 {
                let mut levels = [isa.splat_int(0); N];
                for token in 0..N {
                    let powers = isa.mul(minus(isa, scores[token][half], block_max[half]), scales[half]);
                    let probs = times_exp2(isa, top, powers);
                    sums[half] = isa.add(sums[half], probs);
                    levels[token] = isa.round(probs);
                }
                store_words(isa, &mut words[half * I::LANES..], levels);
            }
        }
        sums
    }

    /// Adds a block's values. For each half, `weights` multiply the sums so far, the block's products, and its centers.
    #[inline(always)]
    fn add_values<const R: usize>(&mut self, block: &Block, weights: [[I::Floats; 3]; 2]) {
        let isa = self.isa;
        let probs = &bytemuck::cast_slice(&self.prob_words)[..block.tokens.div_ceil(N) * Self::QUERIES];
        let values: &[i32] = bytemuck::cast_slice(&block.value_words);
        let numbers: &mut [f32] = bytemuck::cast_slice_mut(&mut self.numbers);
        for first in (0..self.head_dim).step_by(R) {
            let dots = dot_words::<I, N, R>(isa, probs, &values[first..], [1, padded(self.head_dim)]);
            let scales = &block.value_scales[first..][..R];
            let centers = &block.value_centers[first..][..R];
            let numbers = &mut numbers[first * Self::QUERIES..][..R * Self::QUERIES];
            for row in 0..R {
                for half in 0..2 {
                    let [of_earlier, of_block, of_center] = weights[half];
                    let into = &mut numbers[row * Self::QUERIES + half * I::LANES..][..I::LANES];
                    let sums =
                        isa.mul_add(of_center, isa.splat(centers[row]), isa.mul(load_some(isa, into), of_earlier));
                    let scales = isa.mul(of_block, isa.splat(scales[row]));
                    store_some(isa, into, isa.mul_add(isa.to_floats(dots[row][half]), scales, sums));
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

/// A head's dims, up to whole vectors. Those that are added hold anything.
fn padded(head_dim: usize) -> usize {
    head_dim.next_multiple_of(MAX_LANES)
}

/// Where a token's first word is among a block's keys.
#[inline(always)]
fn key_word<const N: usize>(token: usize, head_dim: usize) -> usize {
    token / PAGE_TOKENS * PAGE_TOKENS * head_dim.div_ceil(N) + token % PAGE_TOKENS
}

#[inline(always)]
fn widen<I: Isa>(isa: I, halves: &[f16]) -> I::Floats {
    // SAFETY: the slice has `LANES` elements.
    unsafe { f16::load(isa, halves[..I::LANES].as_ptr()) }
}

#[inline(always)]
fn minus<I: Isa>(isa: I, a: I::Floats, b: I::Floats) -> I::Floats {
    isa.mul_add(b, isa.splat(-1.0), a)
}
