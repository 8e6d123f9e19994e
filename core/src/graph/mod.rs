//! A model as data: a flat list of ops over f32 matrices.

mod memory;
mod ops;
mod rotary;

pub use memory::{CachePool, CacheShape, Mask, PoolId, StateShape};
pub use ops::{
    AdapterId, Attention, CacheId, DeltaNet, Experts, FastGelu, Function, Glu, Linear, Lora, LowRank, Map, Norm, Op,
    Rope, RotaryId, Sample, StateId, ValueId,
};
pub use rotary::{Axis, RopePosition, Rotary};

use crate::kv::KvFormat;
use crate::weights::WeightId;

/// Everything that a backend needs to run a model, apart from its weights.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// The matrices that ops read and write. Layers reuse them, like registers.
    pub values: Vec<Value>,
    /// The kinds of memory that a sequence needs. Each hands out pages of its own.
    pub pools: Vec<CachePool>,
    /// One paged KV cache for each attention layer.
    pub caches: Vec<CacheShape>,
    /// One recurrent state for each DeltaNet layer. A slot names the same place in all of them.
    pub states: Vec<StateShape>,
    /// The position encodings that `Rope` ops apply.
    pub rotaries: Vec<Rotary>,
    /// The values that go from one [stage](crate::step::Stage) to the next. Each has a store, with a row for every token
    /// that the first pool holds.
    pub carried: Vec<ValueId>,
    /// The ops, in the order they run.
    pub ops: Vec<Op>,
    /// Whether any backend may round the operands of its matmuls and attention to 16 bits, as the GPUs' always do.
    pub allows_rounding: bool,
}

impl Graph {
    /// Declares a matrix.
    pub fn value(&mut self, rows: Rows, width: usize) -> ValueId {
        self.values.push(Value { rows, width });
        ValueId(self.values.len() - 1)
    }

    /// Declares an f16 cache for attention under `mask`. Caches with the same window share a pool.
    pub fn cache(&mut self, mask: Mask, kv_heads: usize, head_dim: usize) -> CacheId {
        let pool = PoolId(intern(&mut self.pools, CachePool { window: mask.window() }));
        self.caches.push(CacheShape { pool, kv_heads, head_dim, format: KvFormat::F16 });
        CacheId(self.caches.len() - 1)
    }

    /// Declares a recurrent state.
    pub fn state(&mut self, shape: StateShape) -> StateId {
        self.states.push(shape);
        StateId(self.states.len() - 1)
    }

    /// Has every cache that is declared so far store its numbers in `format`.
    pub fn set_kv_format(&mut self, format: KvFormat) {
        self.caches.iter_mut().for_each(|cache| cache.format = format);
    }

    /// Declares a position encoding. Equal ones get one id, so a step works out their angles once.
    pub fn rotary(&mut self, rotary: Rotary) -> RotaryId {
        RotaryId(intern(&mut self.rotaries, rotary))
    }

    /// What one decoded token reads of the base model's matrices, where reading all of one takes `bytes_of` it.
    pub fn bytes_per_token(&self, bytes_of: impl Fn(WeightId) -> u64) -> u64 {
        self.ops.iter().map(|op| op.cost_per_row(&bytes_of)).sum()
    }

    /// Its attention ops.
    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.ops.iter().filter_map(|op| if let Op::Attention(op) = op { Some(op) } else { None })
    }

    /// Whether its output rows sample tokens. Without a `Sample` they only name rows.
    pub fn samples(&self) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::Sample(_)))
    }

    /// Whether a span may name an adapter.
    pub fn has_adapters(&self) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::Lora(_)))
    }

    /// Whether its rope tells a position's axes apart.
    pub fn has_rope_axes(&self) -> bool {
        self.rotaries.iter().any(|rotary| !rotary.axes.is_empty())
    }

    /// Whether it is one rank's part of a model.
    pub fn is_sharded(&self) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::AllReduce(_)))
    }

    /// The caches that take their pages from `pool`.
    pub fn caches_of(&self, pool: PoolId) -> impl Iterator<Item = &CacheShape> {
        self.caches.iter().filter(move |cache| cache.pool == pool)
    }

    /// Every pool's id, in order.
    pub fn pool_ids(&self) -> impl Iterator<Item = PoolId> + use<> {
        (0..self.pools.len()).map(PoolId)
    }

    /// What one token's keys and values take, over all layers.
    pub fn kv_bytes_per_token(&self) -> u64 {
        self.caches.iter().map(CacheShape::bytes_per_token).sum()
    }

    /// What one slot of recurrent state takes, over all layers.
    pub fn slot_bytes(&self) -> u64 {
        self.states.iter().map(StateShape::bytes).sum()
    }
}

/// The index of `item` in `list`, which gains it if it is new.
pub(crate) fn intern<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

/// An f32 matrix whose height each step sets.
#[derive(Clone, Copy, Debug)]
pub struct Value {
    /// What a row stands for.
    pub rows: Rows,
    /// The numbers in a row.
    pub width: usize,
}

/// What the rows of a [`Value`] stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// One for each token of the step.
    Tokens,
    /// One for each of the step's output rows.
    Outputs,
}
