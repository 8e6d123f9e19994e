//! Applies rope to queries and keys, and fills the KV cache. It is little work; a thread takes whole rows.

use halfbyte_core::graph::{PoolId, Rotary};
use halfbyte_core::step::{PAGE_TOKENS, PageId, Step};

use super::cache::{Cache, HAS_BYTES, Storage};
use super::heads::{Heads, Scratch};
use super::math::{RmsNorm, load_some, normalize, store_some};
use crate::isa::Isa;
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
        let Cache { shape, storage, .. } = *cache;
        let head_dim = shape.head_dim;
        let kv_width = shape.kv_heads * head_dim;
        let cache = cache.writer(self.slots);
        let queries = Disjoint::new(queries);
        pool.run(self.slots.len(), GRAIN_ROWS, |rows| {
            let mut keys = vec![0.0; kv_width];
            let mut scratch = Scratch::default();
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
                        let gain = self.angles.query_gains[row];
                        if gain != 1.0 {
                            queries.iter_mut().for_each(|number| *number *= gain);
                        }
                        self.rotate(isa, row, head_dim, self.key_norm, raw_keys, &mut keys);
                    },
                );
                let heads = Heads { cache: &cache, row, head_dim, keys: &keys, values };
                // SAFETY: `Limits::check` has made sure that no two rows of a step share a slot.
                unsafe {
                    match storage {
                        Storage::Shorts if I::MULTIPLIES_SHORTS => heads.store_shorts(isa, &mut scratch),
                        Storage::Bytes if HAS_BYTES => heads.store_bytes(isa, &mut scratch),
                        _ => heads.store_halves(&mut scratch),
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
            if norm.is_some() {
                normalize(isa, norm, head, into);
            }
            for first in (0..pairs).step_by(I::LANES) {
                let xs = first..pairs;
                let ys = pairs + first..head_dim;
                let source = if norm.is_some() { &*into } else { head };
                let [x, y] = [load_some(isa, &source[xs.clone()]), load_some(isa, &source[ys.clone()])];
                let [cos, sin] = [load_some(isa, &cosines[xs.clone()]), load_some(isa, &sines[xs.clone()])];
                store_some(isa, &mut into[xs], isa.mul_add(isa.mul(y, sin), isa.splat(-1.0), isa.mul(x, cos)));
                store_some(isa, &mut into[ys], isa.add(isa.mul(y, cos), isa.mul(x, sin)));
            }
        }
    }
}
