//! Applies rope to queries and keys, and fills the KV cache. It is little work; a thread takes whole rows.

use half::f16;
use half::slice::HalfFloatSliceExt;
use halfbyte_core::graph::{PoolId, Rotary};
use halfbyte_core::kv::Grid;
use halfbyte_core::step::{PAGE_TOKENS, PageId, Step};

use super::cache::{Cache, Writer, has_levels};
use super::math::{RmsNorm, load_some, normalize};
use crate::isa::{Isa, MAX_LANES};
use crate::pool::{Disjoint, Pool};

const GRAIN_ROWS: usize = 16;

/// One rotary's factors for each row of a step. Every layer that has it shares them.
pub struct Angles {
    /// `[row][pair]`.
    cosines: Vec<f32>,
    sines: Vec<f32>,
    query_gains: Vec<f32>,
}

impl Angles {
    pub fn new(rotary: &Rotary, step: &Step) -> Self {
        let (cosines, sines) = step.rope_positions().flat_map(|position| rotary.cos_sin(position)).unzip();
        let query_gains = step.places().map(|(_, position)| rotary.query_gain(position)).collect();
        Self { cosines, sines, query_gains }
    }
}

/// The page of `pool`, and the slot in it, that each row of a step writes.
pub fn slots(pool: PoolId, step: &Step) -> Vec<(PageId, usize)> {
    step.places().map(|(span, position)| (span.page(pool, position), position % PAGE_TOKENS)).collect()
}

pub struct Rope<'a> {
    pub angles: &'a Angles,
    pub slots: &'a [(PageId, usize)],
    pub qkv: &'a [f32],
    pub query_norm: Option<RmsNorm<'a>>,
    pub key_norm: Option<RmsNorm<'a>>,
}

impl Rope<'_> {
    pub fn run<I: Isa>(&self, isa: I, pool: &mut Pool, cache: &mut Cache, queries: &mut [f32], query_width: usize) {
        let shape = cache.shape;
        let head_dim = shape.head_dim;
        let kv_width = shape.kv_heads * head_dim;
        let cache = cache.writer(self.slots);
        let queries = Disjoint::new(queries);
        pool.run(self.slots.len(), GRAIN_ROWS, |rows| {
            let mut keys = vec![0.0; kv_width];
            let mut elements = vec![f16::ZERO; 2 * head_dim.next_multiple_of(I::LANES)];
            for row in rows {
                let width = query_width + 2 * kv_width;
                let (raw_queries, rest) = self.qkv[row * width..][..width].split_at(query_width);
                let (raw_keys, values) = rest.split_at(kv_width);
                // SAFETY: the pool gives each row to one thread.
                let queries = unsafe { queries.part(row * query_width, query_width) };
                isa.enter(
                    #[inline(always)]
                    || {
                        self.rotate(isa, row, head_dim, self.query_norm, raw_queries, queries);
                        queries.iter_mut().for_each(|number| *number *= self.angles.query_gains[row]);
                        self.rotate(isa, row, head_dim, self.key_norm, raw_keys, &mut keys);
                    },
                );
                for (kv_head, (key, value)) in keys.chunks(head_dim).zip(values.chunks(head_dim)).enumerate() {
                    let head = Head { row, kv_head, key, value };
                    // SAFETY: `Limits::check` has made sure that no two rows of a step share a slot.
                    unsafe {
                        if has_levels(shape) {
                            head.store_levels(isa, &cache, bytemuck::cast_slice_mut(&mut elements));
                        } else {
                            head.store_halves(&cache, &mut elements);
                        }
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn rotate<I: Isa>(
        &self,
        isa: I,
        row: usize,
        head_dim: usize,
        norm: Option<RmsNorm>,
        heads: &[f32],
        into: &mut [f32],
    ) {
        let pairs = head_dim / 2;
        let cosines = &self.angles.cosines[row * pairs..][..pairs];
        let sines = &self.angles.sines[row * pairs..][..pairs];
        for (head, into) in heads.chunks_exact(head_dim).zip(into.chunks_exact_mut(head_dim)) {
            normalize(isa, norm, head, into);
            let (xs, ys) = into.split_at_mut(pairs);
            for (((x, y), cos), sin) in xs.iter_mut().zip(ys).zip(cosines).zip(sines) {
                let rotated_x = *x * cos - *y * sin;
                *y = *y * cos + *x * sin;
                *x = rotated_x;
            }
        }
    }
}

/// One row's key and value for one KV head, on their way into the cache.
struct Head<'a> {
    row: usize,
    kv_head: usize,
    key: &'a [f32],
    value: &'a [f32],
}

impl Head<'_> {
    /// # Safety
    /// No other thread may write the row's slot.
    unsafe fn store_halves(&self, cache: &Writer, scratch: &mut [f16]) {
        let (key, value) = scratch[..2 * self.key.len()].split_at_mut(self.key.len());
        key.convert_from_f32_slice(self.key);
        value.convert_from_f32_slice(self.value);
        // SAFETY: the caller has the slot to itself.
        unsafe { cache.write(self.row, self.kv_head, key, value) };
    }

    /// # Safety
    /// No other thread may write the row's slot.
    unsafe fn store_levels<I: Isa>(&self, isa: I, cache: &Writer, scratch: &mut [i8]) {
        let head_dim = self.key.len();
        let (key, value) = scratch.split_at_mut(scratch.len() / 2);
        let [key_grid, value_grid] = isa.enter(
            #[inline(always)]
            || [quantize(isa, self.key, key), quantize(isa, self.value, value)],
        );
        // SAFETY: the caller has the slot to itself.
        unsafe {
            cache.write(self.row, self.kv_head, &key[..head_dim], &value[..head_dim]);
            cache.write_grids(self.row, self.kv_head, key_grid, value_grid);
        }
    }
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
