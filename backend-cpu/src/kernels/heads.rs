//! Rounds a row's keys and values as their cache stores them, and writes them there.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use halfbyte_core::kv::Grid;

use super::activations::grown;
use super::cache::Writer;
use super::math::{load_some, store_some};
use super::short_heads::{SHORT_KEYS, SHORT_VALUES};
use crate::isa::{Isa, MAX_LANES};

#[derive(Default)]
pub struct Scratch {
    numbers: Vec<f32>,
    levels: Vec<i16>,
    scales: Vec<bf16>,
}

/// One row's keys and values, for all KV heads.
pub struct Heads<'a> {
    pub cache: &'a Writer<'a>,
    pub row: usize,
    pub head_dim: usize,
    pub keys: &'a [f32],
    pub values: &'a [f32],
}

impl Heads<'_> {
    fn each(&self) -> impl Iterator<Item = (usize, (&[f32], &[f32]))> {
        self.keys.chunks(self.head_dim).zip(self.values.chunks(self.head_dim)).enumerate()
    }

    /// # Safety
    /// No other thread may write the row's slot.
    pub unsafe fn store_halves(&self, scratch: &mut Scratch) {
        let halves: &mut [f16] = bytemuck::cast_slice_mut(grown(&mut scratch.levels, 2 * self.head_dim));
        let (key_halves, value_halves) = halves.split_at_mut(self.head_dim);
        for (kv_head, (key, value)) in self.each() {
            key_halves.convert_from_f32_slice(key);
            value_halves.convert_from_f32_slice(value);
            // SAFETY: the caller has the slot to itself.
            unsafe { self.cache.write(self.row, kv_head, key_halves, value_halves) };
        }
    }

    /// It goes by way of f16, so that the cache holds the same numbers as on any backend.
    ///
    /// # Safety
    /// No other thread may write the row's slot.
    pub unsafe fn store_shorts<I: Isa>(&self, isa: I, scratch: &mut Scratch) {
        let Self { head_dim, .. } = *self;
        let width = self.keys.len();
        let (key_levels, value_levels) = grown(&mut scratch.levels, 2 * width).split_at_mut(width);
        let (key_scales, value_scales) =
            grown(&mut scratch.scales, 2 * width / head_dim).split_at_mut(width / head_dim);
        let numbers = grown(&mut scratch.numbers, width);
        through_f16(isa, self.keys, numbers);
        SHORT_KEYS.round(isa, |head| &numbers[head * head_dim..][..head_dim], key_levels, key_scales);
        through_f16(isa, self.values, numbers);
        SHORT_VALUES.round(isa, |head| &numbers[head * head_dim..][..head_dim], value_levels, value_scales);

        let keys = key_levels.chunks(head_dim).zip(key_scales.iter().copied());
        let values = value_levels.chunks(head_dim).zip(value_scales.iter().copied());
        for (kv_head, (key, value)) in keys.zip(values).enumerate() {
            // SAFETY: the caller has the slot to itself.
            unsafe { self.cache.write_shorts::<I>(self.row, kv_head, key, value) };
        }
    }

    /// # Safety
    /// No other thread may write the row's slot.
    pub unsafe fn store_bytes<I: Isa>(&self, isa: I, scratch: &mut Scratch) {
        let padded = self.head_dim.next_multiple_of(I::LANES);
        let (key_levels, value_levels) =
            bytemuck::cast_slice_mut(grown(&mut scratch.levels, padded)).split_at_mut(padded);
        for (kv_head, (key, value)) in self.each() {
            let [key_grid, value_grid] = isa.enter(
                #[inline(always)]
                || [quantize(isa, key, key_levels), quantize(isa, value, value_levels)],
            );
            // SAFETY: the caller has the slot to itself.
            unsafe {
                self.cache.write(self.row, kv_head, &key_levels[..self.head_dim], &value_levels[..self.head_dim]);
                self.cache.write_grids(self.row, kv_head, key_grid, value_grid);
            }
        }
    }
}

fn through_f16<I: Isa>(isa: I, numbers: &[f32], rounded: &mut [f32]) {
    isa.enter(
        #[inline(always)]
        || {
            for (numbers, rounded) in numbers.chunks(I::LANES).zip(rounded.chunks_mut(I::LANES)) {
                store_some(isa, rounded, isa.through_f16(load_some(isa, numbers)));
            }
        },
    );
}

/// [`Grid::of`] and [`Grid::level`], a vector at a time. `levels` has room for whole vectors.
#[inline(always)]
fn quantize<I: Isa>(isa: I, head: &[f32], levels: &mut [i8]) -> Grid {
    let zero = isa.splat(0.0);
    let mut least = isa.splat(head[0]);
    let mut greatest = least;
    let mut nan_if_not_finite = zero;
    for chunk in head.chunks(I::LANES) {
        // Zeros after a short chunk would widen the range, so one of its own numbers pads it.
        let mut padded = [chunk[0]; MAX_LANES];
        let numbers = if chunk.len() == I::LANES {
            load_some(isa, chunk)
        } else {
            padded[..chunk.len()].copy_from_slice(chunk);
            load_some(isa, &padded)
        };
        least = isa.min(least, numbers);
        greatest = isa.max(greatest, numbers);
        nan_if_not_finite = isa.mul_add(numbers, zero, nan_if_not_finite);
    }
    let least = isa.reduce_sum(nan_if_not_finite) - isa.reduce_max(isa.mul(least, isa.splat(-1.0)));
    let grid = Grid::spanning(least, isa.reduce_max(greatest));

    let minus_center = isa.splat(-grid.center.to_f32());
    let inverse_scale = isa.splat(grid.scale.to_f32().recip());
    for (chunk, levels) in head.chunks(I::LANES).zip(levels.chunks_exact_mut(I::LANES)) {
        let steps = isa.mul(isa.add(load_some(isa, chunk), minus_center), inverse_scale);
        // SAFETY: `levels` has `LANES` bytes.
        unsafe { isa.store_bytes(levels.as_mut_ptr(), isa.round(steps)) };
    }
    grid
}
