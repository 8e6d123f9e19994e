//! Turns queries and keys, and fills the cache. Too little work to be bound by anything; a thread takes whole rows.

use half::f16;
use half::slice::HalfFloatSliceExt;
use halfbyte_core::graph::Rotary;
use halfbyte_core::step::{PAGE_TOKENS, PageId, Step};

use super::cache::Cache;
use super::math::{RmsNorm, normalize};
use crate::isa::Isa;
use crate::pool::{Disjoint, Pool};

const GRAIN_ROWS: usize = 16;

/// What every layer needs to know of each row's position. Worked out once per step.
#[derive(Default)]
pub struct Places {
    slots: Vec<(PageId, usize)>,
    /// `[row][pair]`.
    cosines: Vec<f32>,
    sines: Vec<f32>,
    query_gains: Vec<f32>,
}

impl Places {
    pub fn new(rotary: &Rotary, step: &Step) -> Self {
        let slots = step.places().map(|(span, position)| (span.pages[position / PAGE_TOKENS], position % PAGE_TOKENS));
        let (cosines, sines) = step.places().flat_map(|(_, position)| rotary.cos_sin(position)).unzip();
        let query_gains = step.places().map(|(_, position)| rotary.query_gain(position)).collect();
        Self { slots: slots.collect(), cosines, sines, query_gains }
    }
}

pub struct Rope<'a> {
    pub places: &'a Places,
    pub qkv: &'a [f32],
    pub query_norm: Option<RmsNorm<'a>>,
    pub key_norm: Option<RmsNorm<'a>>,
}

impl Rope<'_> {
    pub fn run<I: Isa>(&self, isa: I, pool: &mut Pool, cache: &mut Cache, queries: &mut [f32], query_width: usize) {
        let (head_dim, kv_width) = (cache.shape.head_dim, cache.shape.kv_heads * cache.shape.head_dim);
        let (cache, queries) = (cache.writer(), Disjoint::new(queries));
        pool.run(self.places.slots.len(), GRAIN_ROWS, |rows| {
            let (mut keys, mut halves) = (vec![0.0; kv_width], vec![f16::ZERO; 2 * kv_width]);
            let (half_keys, half_values) = halves.split_at_mut(kv_width);
            for row in rows {
                let width = query_width + 2 * kv_width;
                let (raw_queries, rest) = self.qkv[row * width..][..width].split_at(query_width);
                let (raw_keys, values) = rest.split_at(kv_width);
                // SAFETY: the pool gives each row to one thread.
                let queries = unsafe { queries.part(row * query_width, query_width) };
                isa.enter(
                    #[inline(always)]
                    || {
                        self.turn(isa, row, head_dim, self.query_norm, raw_queries, queries);
                        queries.iter_mut().for_each(|number| *number *= self.places.query_gains[row]);
                        self.turn(isa, row, head_dim, self.key_norm, raw_keys, &mut keys);
                    },
                );
                half_keys.convert_from_f32_slice(&keys);
                half_values.convert_from_f32_slice(values);
                let (page, slot) = self.places.slots[row];
                // SAFETY: `Limits::check` has made sure that no two rows of a step share a slot.
                unsafe { cache.write(page, slot, half_keys, half_values) };
            }
        });
    }

    #[inline(always)]
    fn turn<I: Isa>(
        &self,
        isa: I,
        row: usize,
        head_dim: usize,
        norm: Option<RmsNorm>,
        heads: &[f32],
        into: &mut [f32],
    ) {
        let pairs = head_dim / 2;
        let (cosines, sines) =
            (&self.places.cosines[row * pairs..][..pairs], &self.places.sines[row * pairs..][..pairs]);
        for (head, into) in heads.chunks_exact(head_dim).zip(into.chunks_exact_mut(head_dim)) {
            normalize(isa, norm, head, into);
            let (xs, ys) = into.split_at_mut(pairs);
            for (((x, y), cos), sin) in xs.iter_mut().zip(ys).zip(cosines).zip(sines) {
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
    }
}
