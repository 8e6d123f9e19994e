//! A program's memory on the card. All of it is taken at compile time.

use std::collections::HashMap;
use std::rc::Rc;

use halfbyte_core::Result;
use halfbyte_core::backend::Limits;
use halfbyte_core::gpu::stored_values;
use halfbyte_core::gpu::{self};
use halfbyte_core::graph::{CacheShape, Graph, ValueId};
use halfbyte_core::step::PAGE_TOKENS;

use crate::driver::{Buffer, Gpu, mapped_bytes};
use crate::encoder::StepEncoder;
use crate::kv_cache::kv_bytes_per_token;
use crate::values::{aliases, half_values};

/// Every buffer but the caches: first as sizes, so that they can be added up before any is taken, then as memory.
pub struct Scratch<T> {
    pub values: Vec<T>,
    /// A GEMM's input, normalised and in f16.
    pub f16_input: T,
    pub split_k: T,
    /// Prefill's rotated queries.
    pub packed_queries: T,
    pub attention_parts: T,
    pub attention_arrivals: T,
    pub logits: T,
    pub sampling: T,
    /// The ring of sampled tokens.
    pub tokens: T,
}

impl Scratch<usize> {
    pub fn total(&self) -> usize {
        let Self {
            values,
            f16_input,
            split_k,
            packed_queries,
            attention_parts,
            attention_arrivals,
            logits,
            sampling,
            tokens,
        } = self;
        values
            .iter()
            .chain([f16_input, split_k, packed_queries, attention_parts, attention_arrivals, logits, sampling, tokens])
            .copied()
            .map(mapped_bytes)
            .sum()
    }

    fn allocate(&self, gpu: &Rc<Gpu>) -> Result<Scratch<Buffer>> {
        let buffer = |bytes: usize| Buffer::zeroed(gpu, bytes);
        Ok(Scratch {
            values: self.values.iter().copied().map(buffer).collect::<Result<_>>()?,
            f16_input: buffer(self.f16_input)?,
            split_k: buffer(self.split_k)?,
            packed_queries: buffer(self.packed_queries)?,
            attention_parts: buffer(self.attention_parts)?,
            attention_arrivals: buffer(self.attention_arrivals)?,
            logits: buffer(self.logits)?,
            sampling: buffer(self.sampling)?,
            tokens: buffer(self.tokens)?,
        })
    }
}

pub struct Workspace {
    pub scratch: Scratch<Buffer>,
    /// Which values are f16.
    pub is_half: Vec<bool>,
    /// Which values have memory.
    pub is_stored: Vec<bool>,
    /// The value whose memory each one uses, when every row is an output row.
    pub aliases: Vec<ValueId>,
    pub caches: Vec<Buffer>,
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
        let frequencies = graph.rotaries.iter().map(|rotary| Buffer::holding(gpu, &rotary.frequencies));
        let mut first_heads = HashMap::new();
        for op in graph.attentions() {
            if !first_heads.contains_key(&op.kv_head_of) {
                first_heads.insert(op.kv_head_of.clone(), Buffer::holding(gpu, &gpu::first_heads(&op.kv_head_of))?);
            }
        }
        let is_half = half_values(graph);
        Ok(Self {
            scratch: sizes.allocate(gpu)?,
            aliases: aliases(graph, &is_half),
            is_half,
            is_stored: stored_values(graph),
            caches: graph.caches.iter().map(cache).collect::<Result<_>>()?,
            frequencies: frequencies.collect::<Result<_>>()?,
            first_heads,
            encoder: encoder(gpu, graph, limits),
        })
    }
}

pub fn encoder(gpu: &Gpu, graph: &Graph, limits: &Limits) -> StepEncoder {
    StepEncoder::new(graph, limits, gpu.card.multiprocessors * gpu.tuning.attention_blocks)
}
