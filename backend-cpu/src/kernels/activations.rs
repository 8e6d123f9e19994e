//! Prepares the rows that a product multiplies: normalised, padded, and for quantized weights rounded to int8.

use super::math::{RmsNorm, load_some, normalize};
use super::panels::Blocking;
use crate::isa::{Isa, MAX_LANES};
use crate::pool::{Disjoint, Pool};

/// Numbers in one thread's helping: fewer are quicker done than handed over.
const GRAIN_NUMBERS: usize = 1 << 14;

/// Rows of f32 that start on cache lines and end in zeros up to a whole vector.
#[derive(Default)]
pub struct FloatRows {
    lines: Vec<Line>,
    width: usize,
    count: usize,
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; MAX_LANES]);

impl FloatRows {
    /// Replaces the rows with `rows`, through the norm if there is one.
    pub fn fill<I: Isa>(&mut self, isa: I, pool: &mut Pool, norm: Option<RmsNorm>, rows: &[&[f32]], width: usize) {
        let lines = width.div_ceil(MAX_LANES);
        (self.width, self.count) = (width, rows.len());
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

    pub fn count(&self) -> usize {
        self.count
    }

    /// A row with its padding.
    #[inline(always)]
    pub fn row(&self, index: usize) -> &[f32] {
        let lines = self.width.div_ceil(MAX_LANES);
        bytemuck::cast_slice(&self.lines[index * lines..][..lines])
    }
}

/// What turns one block's integer dot product back into a real one.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct BlockScale {
    /// NaN if the block was not finite, so that the fault reaches the logits.
    pub scale: f32,
    /// Minus the sum of the levels, as an i16 in the low half. Times a zero point, it is that zero point's share.
    pub minus_sum: i32,
}

/// Rows rounded to int8, each block with its own scale.
#[derive(Default)]
pub struct ByteRows {
    /// `[row][block][blocking.padded]`.
    pub(super) levels: Vec<i8>,
    /// `[row][block]`.
    pub(super) scales: Vec<BlockScale>,
    pub(super) blocking: Blocking,
    pub(super) count: usize,
}

impl ByteRows {
    /// Replaces the rows with `rows`, rounded.
    pub fn fill<I: Isa>(&mut self, isa: I, pool: &mut Pool, rows: &[&[f32]], blocking: Blocking) {
        let Blocking { blocks, length, padded } = blocking;
        (self.blocking, self.count) = (blocking, rows.len());
        let levels = Disjoint::new(grown(&mut self.levels, rows.len() * blocks * padded));
        let scales = grown(&mut self.scales, rows.len() * blocks);
        pool.run_chunks(scales, blocks, GRAIN_NUMBERS.div_ceil(blocks * length), |index, scales| {
            // SAFETY: each row's index comes up once.
            let levels = unsafe { levels.part(index * blocks * padded, blocks * padded) };
            isa.enter(
                #[inline(always)]
                || {
                    for ((numbers, levels), scale) in
                        rows[index].chunks(length).zip(levels.chunks_mut(padded)).zip(scales)
                    {
                        *scale = round_block(isa, numbers, levels);
                    }
                },
            );
        });
    }
}

#[inline(always)]
fn round_block<I: Isa>(isa: I, numbers: &[f32], levels: &mut [i8]) -> BlockScale {
    let zero = isa.splat(0.0);
    let (mut high, mut low, mut poison) = (zero, zero, zero);
    for numbers in numbers.chunks(I::LANES) {
        let values = load_some(isa, numbers);
        (high, low) = (isa.max(high, values), isa.min(low, values));
        // Zero times a number is zero, unless the number is NaN or infinite.
        poison = isa.add(poison, isa.mul(values, zero));
    }
    let scale = (isa.reduce_max(isa.max(high, isa.mul(low, isa.splat(-1.0)))) / 127.0).max(f32::MIN_POSITIVE);
    let per_level = isa.splat(scale.recip());
    let mut sums = isa.splat_int(0);
    for (index, levels) in levels.chunks_exact_mut(I::LANES).enumerate() {
        let values = load_some(isa, numbers.get(index * I::LANES..).unwrap_or_default());
        let rounded = isa.round(isa.mul(values, per_level));
        sums = isa.add_ints(sums, rounded);
        // SAFETY: the chunk has `LANES` bytes.
        unsafe { isa.store_bytes(levels.as_mut_ptr(), rounded) };
    }
    let minus_sum = -isa.reduce_sum(isa.to_floats(sums)) as i16;
    BlockScale { scale: scale + isa.reduce_sum(poison), minus_sum: minus_sum.cast_unsigned().into() }
}

/// The first `length` items of a buffer that only ever grows, so that steps do not pay to clear it.
pub fn grown<T: bytemuck::Zeroable + Clone>(buffer: &mut Vec<T>, length: usize) -> &mut [T] {
    if buffer.len() < length {
        buffer.resize(length, T::zeroed());
    }
    &mut buffer[..length]
}
