//! A program's memory on the card. All of it is taken at compile time.

use std::collections::HashMap;
use std::convert::Infallible;
use std::rc::Rc;

use halfbyte_core::Result;
use halfbyte_core::backend::Limits;
use halfbyte_core::gpu::stored_values;
use halfbyte_core::gpu::{self};
use halfbyte_core::graph::{CacheShape, Graph, Op, StateShape, ValueId};
use halfbyte_core::step::PAGE_TOKENS;

use crate::adapters;
use crate::driver::{Buffer, Gpu, mapped_bytes};
use crate::encoder::StepEncoder;
use crate::kv_cache::kv_bytes_per_token;
use crate::mixture::Mixture;
use crate::parameters::f32_row_bytes;
use crate::values::{aliases, half_values};

/// Every buffer but the caches and the slots: first as sizes, so that they can be added up before any is taken, then as memory.
pub struct Scratch<T> {
    pub values: Vec<T>,
    /// A GEMM's input, normalised and in f16.
    pub f16_input: T,
    pub split_k: T,
    /// Prefill's rotated queries.
    pub packed_queries: T,
    pub attention_parts: T,
    pub attention_arrivals: T,
    pub experts: HashMap<Mixture, T>,
    /// What DeltaNet's scan reads.
    pub prepared_rows: T,
    pub recurrent_arrivals: T,
    pub lora_parts: T,
    pub logits: T,
    pub sampling: T,
    /// The ring of sampled tokens.
    pub tokens: T,
}

impl Scratch<usize> {
    pub fn total(&self) -> usize {
        let mut total = 0;
        let Ok(_) = self.map(|bytes| {
            total += mapped_bytes(bytes);
            Ok::<_, Infallible>(())
        });
        total
    }

    fn map<T, E>(&self, mut of_size: impl FnMut(usize) -> Result<T, E>) -> Result<Scratch<T>, E> {
        let experts = self.experts.iter().map(|(&mixture, &bytes)| Ok((mixture, of_size(bytes)?)));
        Ok(Scratch {
            experts: experts.collect::<Result<_, E>>()?,
            values: self.values.iter().copied().map(&mut of_size).collect::<Result<_, E>>()?,
            f16_input: of_size(self.f16_input)?,
            split_k: of_size(self.split_k)?,
            packed_queries: of_size(self.packed_queries)?,
            attention_parts: of_size(self.attention_parts)?,
            attention_arrivals: of_size(self.attention_arrivals)?,
            prepared_rows: of_size(self.prepared_rows)?,
            recurrent_arrivals: of_size(self.recurrent_arrivals)?,
            lora_parts: of_size(self.lora_parts)?,
            logits: of_size(self.logits)?,
            sampling: of_size(self.sampling)?,
            tokens: of_size(self.tokens)?,
        })
    }
}

pub struct Workspace {
    pub scratch: Scratch<Buffer>,
    /// The rows that it has room for.
    pub max_rows: usize,
    /// Which values are f16.
    pub is_half: Vec<bool>,
    /// Which values have memory.
    pub is_stored: Vec<bool>,
    /// The value whose memory each one uses, when every row is an output row.
    pub aliases: Vec<ValueId>,
    pub caches: Vec<Buffer>,
    /// By carried value.
    pub stores: HashMap<usize, Buffer>,
    /// Each layer's slots.
    pub states: Vec<Buffer>,
    /// The updates of each `Lora` op, by its index.
    pub adapters: HashMap<usize, Buffer>,
    /// One for each rotary.
    pub frequencies: Vec<Buffer>,
    /// For each map from query heads to KV heads: each KV head's first query head, then the number of query heads.
    pub first_heads: HashMap<Vec<usize>, Buffer>,
    pub encoder: StepEncoder,
}

impl Workspace {
    pub fn new(gpu: &Rc<Gpu>, graph: &Graph, limits: &Limits, sizes: &Scratch<usize>) -> Result<Self> {
        let cache = |shape: &CacheShape| {
            Buffer::zeroed(gpu, limits.pages[shape.pool.0] * PAGE_TOKENS * kv_bytes_per_token(shape)?)
        };
        let state = |shape: &StateShape| Buffer::zeroed(gpu, limits.slots * shape.bytes() as usize);
        let store = |&ValueId(index): &ValueId| {
            let rows = limits.pages[0] * PAGE_TOKENS;
            Ok((index, Buffer::zeroed(gpu, rows * f32_row_bytes(graph.values[index].width))?))
        };
        let mut adapters = HashMap::new();
        for (index, op) in graph.ops.iter().enumerate() {
            if let Op::Lora(op) = op {
                adapters.insert(index, Buffer::holding(gpu, &adapters::table(op))?);
            }
        }
        let frequencies = graph.rotaries.iter().map(|rotary| Buffer::holding(gpu, &rotary.frequencies));
        let mut first_heads = HashMap::new();
        for op in graph.attentions() {
            if !first_heads.contains_key(&op.kv_head_of) {
                first_heads.insert(op.kv_head_of.clone(), Buffer::holding(gpu, &gpu::first_heads(&op.kv_head_of))?);
            }
        }
        let is_half = half_values(graph);
        Ok(Self {
            scratch: sizes.map(|bytes| Buffer::zeroed(gpu, bytes))?,
            max_rows: max_rows(limits),
            aliases: aliases(graph, &is_half),
            is_half,
            is_stored: stored_values(graph),
            caches: graph.caches.iter().map(cache).collect::<Result<_>>()?,
            stores: graph.carried.iter().map(store).collect::<Result<_>>()?,
            states: graph.states.iter().map(state).collect::<Result<_>>()?,
            adapters,
            frequencies: frequencies.collect::<Result<_>>()?,
            first_heads,
            encoder: encoder(gpu, graph, limits),
        })
    }
}

/// In a step, with those that pad it.
pub fn max_rows(limits: &Limits) -> usize {
    limits.rows.max(gpu::bucket(limits.output_rows))
}

pub fn encoder(gpu: &Gpu, graph: &Graph, limits: &Limits) -> StepEncoder {
    StepEncoder::new(graph, limits, gpu.card.multiprocessors * gpu.tuning.attention_blocks)
}
