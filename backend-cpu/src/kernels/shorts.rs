//! The int16 microkernel, for dense weights in a graph that allows rounding. Bound by multiplications, of which one
//! instruction does twice as many as in f32.
//!
//! Each k-block of weights or activations is scaled to the same Euclidean length. No dot product exceeds the product of
//! two lengths, so none overflows, and rounding costs about what f16's does. A lane owns one output.
//!
//! ```text
//! words: [panel][word][2 × LANES]       scales: [panel][k_block][2 × LANES]
//! ```
//!
//! A word holds two levels, of inputs that are `LANES` apart.

use halfbyte_core::weights::WeightSpec;

use super::activations::{GRAIN_NUMBERS, grown};
use super::dense::Dense;
use super::math::{load_some, sum_of_squares};
use super::matmul::{Columns, Epilogue, Grouped, Matmul, Turn, matmul};
use super::prefetch::Prefetcher;
use crate::isa::{Isa, MAX_LANES};
use crate::memory::Buffer;
use crate::pool::{Disjoint, Pool};

/// The levels in a word.
pub const SHORTS: usize = 2;
pub const BYTES: usize = 4;
/// The most inputs that share a scale. Rounding costs the root of this, and rescaling its inverse.
const K_BLOCK: usize = 512;
const K_BLOCK_WORDS: usize = K_BLOCK / SHORTS;
/// The length of a vector of levels. One of them may have all of it.
pub const FULL_LENGTH: f32 = i16::MAX as f32;
/// Below this, squares underflow and a length is not to be trusted.
const MIN_LENGTH: f32 = 1e-15;

/// The words that hold a row, which ends in zeros up to a whole vector of them.
fn words_of(inputs: usize) -> usize {
    inputs.div_ceil(SHORTS).next_multiple_of(MAX_LANES)
}

/// Rows rounded to int16.
#[derive(Default)]
pub struct ShortRows {
    /// `[row][word]`.
    words: Vec<i32>,
    /// `[row][k_block]`.
    scales: Vec<f32>,
}

impl ShortRows {
    /// Replaces the rows with `rows`, rounded.
    pub fn fill<I: Isa>(&mut self, isa: I, pool: &mut Pool, rows: &[&[f32]], width: usize) {
        assert!(I::MULTIPLIES_SHORTS);
        let row_words = words_of(width);
        let k_blocks = width.div_ceil(K_BLOCK);
        let words = Disjoint::new(grown(&mut self.words, rows.len() * row_words));
        let scales = grown(&mut self.scales, rows.len() * k_blocks);
        pool.run_chunks(scales, k_blocks, GRAIN_NUMBERS.div_ceil(width), |row, scales| {
            // SAFETY: each row's index comes up once.
            round_row(isa, &rows[row][..width], unsafe { words.part(row * row_words, row_words) }, scales);
        });
    }
}

/// The step between levels that have `length`, for numbers whose squares have this sum. Not finite if that is not, so that
/// the fault spreads.
#[inline(always)]
pub fn scale_to(length: f32, sum_of_squares: f32) -> f32 {
    sum_of_squares.sqrt().clamp(MIN_LENGTH, f32::INFINITY) / length
}

fn round_row<I: Isa>(isa: I, row: &[f32], words: &mut [i32], scales: &mut [f32]) {
    isa.enter(
        #[inline(always)]
        || {
            for ((numbers, words), scale) in row.chunks(K_BLOCK).zip(words.chunks_mut(K_BLOCK_WORDS)).zip(scales) {
                *scale = scale_to(FULL_LENGTH, sum_of_squares(isa, numbers));
                let inverse_scale = isa.splat(scale.recip());
                for (index, words) in words.chunks_exact_mut(I::LANES).enumerate() {
                    let low = load_some(isa, numbers.get(2 * index * I::LANES..).unwrap_or_default());
                    let high = load_some(isa, numbers.get((2 * index + 1) * I::LANES..).unwrap_or_default());
                    let low = isa.round(isa.mul(low, inverse_scale));
                    let high = isa.round(isa.mul(high, inverse_scale));
                    // SAFETY: the chunk has `LANES` words.
                    unsafe { isa.store_ints(words.as_mut_ptr(), isa.join_shorts(low, high)) };
                }
            }
        },
    );
}

/// A dense matrix, rounded to int16.
pub struct ShortPanels {
    pub spec: WeightSpec,
    words: Buffer,
    scales: Vec<f32>,
}

impl ShortPanels {
    /// What its words take.
    pub fn bytes<I: Isa>(spec: &WeightSpec) -> usize {
        Columns::new::<I>(spec).panels() * 2 * I::LANES * words_of(spec.inputs) * size_of::<i32>()
    }

    /// Takes over the memory of `dense`, which must have room for [`Self::bytes`].
    pub fn new<I: Isa>(isa: I, pool: &mut Pool, dense: Dense) -> Self {
        assert!(I::MULTIPLIES_SHORTS);
        let spec = dense.spec;
        let columns = Columns::new::<I>(&spec);
        let width = 2 * I::LANES;
        let row_words = words_of(spec.inputs);
        let k_blocks = spec.inputs.div_ceil(K_BLOCK);
        let mut words = vec![0; columns.panels() * row_words * width];
        let scales = pool.map_chunks(&mut words, row_words * width, |panel, panel_words| {
            let mut panel_scales = vec![0.0; k_blocks * width];
            let mut row = vec![0.0; spec.inputs];
            let mut words = vec![0; row_words];
            let mut scales = vec![0.0; k_blocks];
            for half in 0..2 {
                for (lane, output) in (half * I::LANES..).zip(columns.outputs(panel, half)) {
                    dense.read_row(isa, output, &mut row);
                    round_row(isa, &row, &mut words, &mut scales);
                    panel_words.chunks_exact_mut(width).zip(&words).for_each(|(lanes, &word)| lanes[lane] = word);
                    panel_scales.chunks_exact_mut(width).zip(&scales).for_each(|(lanes, &scale)| lanes[lane] = scale);
                }
            }
            panel_scales
        });
        let mut buffer = dense.into_buffer();
        buffer[..size_of_val(&words[..])].copy_from_slice(bytemuck::cast_slice(&words));
        Self { spec, words: buffer, scales: scales.concat() }
    }

    pub fn matmul<I: Isa>(&self, isa: I, pool: &mut Pool, rows: &ShortRows, grouped: &Grouped, epilogue: Epilogue) {
        assert!(I::MULTIPLIES_SHORTS);
        matmul(isa, pool, &Operands { weights: self, rows }, grouped, epilogue);
    }
}

struct Operands<'a> {
    weights: &'a ShortPanels,
    rows: &'a ShortRows,
}

impl<I: Isa> Matmul<I> for Operands<'_> {
    const TILE_ROWS: usize = if I::LANES == MAX_LANES { 8 } else { 5 };

    type Panel = usize;

    fn spec(&self) -> &WeightSpec {
        &self.weights.spec
    }

    fn panel(&self, _: I, index: usize) -> usize {
        index
    }

    #[inline(always)]
    fn tile<const R: usize>(&self, isa: I, &panel: &usize, first_row: usize, turn: Turn) -> [[I::Floats; 2]; R] {
        let width = 2 * I::LANES;
        let row_words = words_of(self.weights.spec.inputs);
        let k_blocks = self.weights.spec.inputs.div_ceil(K_BLOCK);
        let panel_bytes = row_words * width * size_of::<i32>();
        let words: &[i32] = bytemuck::cast_slice(&self.weights.words[panel * panel_bytes..][..panel_bytes]);
        let input_scales = &self.rows.scales[first_row * k_blocks..][..R * k_blocks];
        let mut prefetcher = Prefetcher::new(words.as_ptr().cast(), panel_bytes, turn);

        let mut acc = [[isa.splat(0.0); 2]; R];
        for (k_block, words) in words.chunks(K_BLOCK_WORDS * width).enumerate() {
            let inputs = &self.rows.words[first_row * row_words + k_block * K_BLOCK_WORDS..];
            let dots = dot_words_ahead::<I, SHORTS, R>(isa, words, inputs, [row_words, 1], Some(&mut prefetcher));
            for half in 0..2 {
                let scales =
                    load_some(isa, &self.weights.scales[(panel * k_blocks + k_block) * width + half * I::LANES..]);
                for row in 0..R {
                    let scales = isa.mul(scales, isa.splat(input_scales[row * k_blocks + k_block]));
                    acc[row][half] = isa.mul_add(isa.to_floats(dots[row][half]), scales, acc[row][half]);
                }
            }
        }
        acc
    }
}

/// The dot products of each lane of `panel`, which has two vectors for each word, with each of `R` rows. The strides lead
/// to the next row and to the next word. Words hold `N` levels, and the panel's are unsigned if they are bytes.
#[inline(always)]
pub fn dot_words<I: Isa, const N: usize, const R: usize>(
    isa: I,
    panel: &[i32],
    rows: &[i32],
    strides: [usize; 2],
) -> [[I::Ints; 2]; R] {
    dot_words_ahead::<I, N, R>(isa, panel, rows, strides, None)
}

#[inline(always)]
fn dot_words_ahead<I: Isa, const N: usize, const R: usize>(
    isa: I,
    panel: &[i32],
    rows: &[i32],
    [row_stride, word_stride]: [usize; 2],
    mut prefetcher: Option<&mut Prefetcher>,
) -> [[I::Ints; 2]; R] {
    let count = panel.len() / (2 * I::LANES);
    assert!(count > 0 && (R - 1) * row_stride + (count - 1) * word_stride < rows.len());
    let mut dots = [[isa.splat_int(0); 2]; R];
    for word in 0..count {
        if let Some(prefetcher) = &mut prefetcher {
            prefetcher.advance(isa, 2 * I::LANES * size_of::<i32>());
        }
        // SAFETY: the panel has `count` pairs of vectors, and the assertion covers the last row's last word.
        unsafe {
            let left = isa.load_ints(panel.as_ptr().add(2 * word * I::LANES));
            let right = isa.load_ints(panel.as_ptr().add((2 * word + 1) * I::LANES));
            for row in 0..R {
                let broadcast = isa.splat_int(*rows.get_unchecked(row * row_stride + word * word_stride));
                dots[row] = if N == BYTES {
                    [isa.dot_bytes(dots[row][0], left, broadcast), isa.dot_bytes(dots[row][1], right, broadcast)]
                } else {
                    isa.dot_shorts(dots[row], [left, right], broadcast)
                };
            }
        }
    }
    dots
}
