//! Prepares a matmul's input rows: normalised, padded, and for quantized weights dynamically quantized to int8. Bound
//! by memory; a thread owns whole rows.

use super::math::{RmsNorm, load_some, normalize};
use super::panels::Blocking;
use crate::isa::{Isa, MAX_LANES};
use crate::pool::{Disjoint, Pool};

/// The numbers that a thread claims at a time. Fewer are quicker done than handed over.
pub(super) const GRAIN_NUMBERS: usize = 1 << 14;

/// Rows of f32 that start on cache lines and end in zeros up to a whole vector.
#[derive(Default)]
pub struct FloatRows {
    lines: Vec<Line>,
    width: usize,
}

/// A cache line of numbers.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Line([f32; MAX_LANES]);

impl FloatRows {
    /// Replaces the rows with `rows`, through the norm if there is one.
    pub fn fill<I: Isa>(&mut self, isa: I, pool: &mut Pool, norm: Option<RmsNorm>, rows: &[&[f32]], width: usize) {
        let lines = width.div_ceil(MAX_LANES);
        self.width = width;
        let all = grown(&mut self.lines, rows.len() * lines);
        pool.run_chunks(all, lines, GRAIN_NUMBERS.div_ceil(width), |index, into| {
            let into: &mut [f32] = bytemuck::cast_slice_mut(into);
            isa.enter(
                #[inline(always)]
                || normalize(isa, norm, rows[index], into),
            );
            into[width..].fill(0.0);
        });
    }

    /// A row with its padding.
    #[inline(always)]
    pub fn row(&self, index: usize) -> &[f32] {
        let lines = self.width.div_ceil(MAX_LANES);
        bytemuck::cast_slice(&self.lines[index * lines..][..lines])
    }
}

/// What turns one k-block's integer dot product back into a real one.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct KBlockScale {
    /// NaN in a row's first k-block if any was not finite, so that the fault reaches the logits.
    pub scale: f32,
    /// Minus the sum of the levels, as an i16 in the low half. Times a zero point, it is that zero point's correction.
    pub minus_sum: i32,
}

/// Rows quantized to symmetric int8, each k-block with its own scale.
#[derive(Default)]
pub struct ByteRows {
    /// `[row][k_block][blocking.padded]`.
    pub(super) levels: Vec<i8>,
    /// `[row][k_block]`.
    pub(super) scales: Vec<KBlockScale>,
    pub(super) blocking: Blocking,
    count: usize,
}

impl ByteRows {
    /// Replaces the rows with `rows`, quantized.
    pub fn fill<I: Isa>(&mut self, isa: I, pool: &mut Pool, rows: &[&[f32]], blocking: Blocking) {
        let Blocking { k_blocks, length, padded } = blocking;
        self.blocking = blocking;
        self.count = rows.len();
        let levels = Disjoint::new(grown(&mut self.levels, rows.len() * k_blocks * padded));
        let scales = grown(&mut self.scales, rows.len() * k_blocks);
        pool.run_chunks(scales, k_blocks, GRAIN_NUMBERS.div_ceil(k_blocks * length), |index, scales| {
            // SAFETY: each row's index comes up once.
            let levels = unsafe { levels.part(index * k_blocks * padded, k_blocks * padded) };
            isa.enter(
                #[inline(always)]
                || {
                    let whole = |length| Blocking { k_blocks, length, padded: length };
                    match length {
                        // The same calls with constant lengths, which unrolls their loops.
                        128 if !cfg!(target_arch = "wasm32") => {
                            quantize_row(isa, rows[index], whole(128), levels, scales)
                        }
                        64 if !cfg!(target_arch = "wasm32") => {
                            quantize_row(isa, rows[index], whole(64), levels, scales)
                        }
                        _ => quantize_row(isa, rows[index], blocking, levels, scales),
                    }
                },
            );
        });
    }

    /// Replaces the rows with those of them that `picks` names, in its order. It may name one many times.
    pub fn gather(&mut self, pool: &mut Pool, picks: &[usize]) {
        let k_blocks = self.blocking.k_blocks;
        let width = k_blocks * self.blocking.padded;
        let levels = self.levels[..self.count * width].to_vec();
        let scales = std::mem::take(&mut self.scales);
        self.count = picks.len();
        for pick in picks {
            self.scales.extend_from_slice(&scales[pick * k_blocks..][..k_blocks]);
        }
        let gathered = grown(&mut self.levels, picks.len() * width);
        pool.run_chunks(gathered, width, GRAIN_NUMBERS.div_ceil(width), |index, row| {
            row.copy_from_slice(&levels[picks[index] * width..][..width]);
        });
    }
}

/// Sums across lanes have a long latency, so all k-blocks get their scales before any is rounded.
#[inline(always)]
fn quantize_row<I: Isa>(isa: I, row: &[f32], blocking: Blocking, levels: &mut [i8], scales: &mut [KBlockScale]) {
    let zero = isa.splat(0.0);
    let mut nan_if_not_finite = zero;
    for (numbers, KBlockScale { scale, .. }) in row.chunks_exact(blocking.length).zip(&mut *scales) {
        let mut greatest = zero;
        let mut total = zero;
        for numbers in numbers.chunks(I::LANES) {
            let values = load_some(isa, numbers);
            greatest = isa.max(greatest, isa.max(values, isa.mul(values, isa.splat(-1.0))));
            // Zero times a number is zero, unless the number is NaN or infinite.
            total = isa.mul_add(values, zero, total);
        }
        nan_if_not_finite = isa.add(nan_if_not_finite, total);
        *scale = (isa.reduce_max(greatest) / 127.0).max(f32::MIN_POSITIVE);
    }
    let k_blocks = row.chunks_exact(blocking.length).zip(levels.chunks_exact_mut(blocking.padded));
    for ((numbers, levels), KBlockScale { scale, minus_sum }) in k_blocks.zip(&mut *scales) {
        let inverse_scale = isa.splat(scale.recip());
        let mut sums = isa.splat_int(0);
        for (index, levels) in levels.chunks_exact_mut(I::LANES).enumerate() {
            let values = load_some(isa, numbers.get(index * I::LANES..).unwrap_or_default());
            let rounded = isa.round(isa.mul(values, inverse_scale));
            sums = isa.add_ints(sums, rounded);
            // SAFETY: the chunk has `LANES` bytes.
            unsafe { isa.store_bytes(levels.as_mut_ptr(), rounded) };
        }
        *minus_sum = (-isa.reduce_sum(isa.to_floats(sums)) as i16).cast_unsigned().into();
    }
    scales[0].scale += isa.reduce_sum(nan_if_not_finite);
}

/// [`grown`], for numbers or words that start on a cache line.
pub fn lines_of<T: bytemuck::Pod>(lines: &mut Vec<Line>, length: usize) -> &mut [T] {
    bytemuck::cast_slice_mut(grown(lines, length.div_ceil(MAX_LANES)))
}

/// The first `length` items of a buffer that only ever grows, so that steps do not pay to clear it.
pub fn grown<T: bytemuck::Zeroable + Clone>(buffer: &mut Vec<T>, length: usize) -> &mut [T] {
    if buffer.len() < length {
        buffer.resize(length, T::zeroed());
    }
    &mut buffer[..length]
}
