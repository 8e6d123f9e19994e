//! Adds up the memory that a program will take on the card, so that a load which cannot fit is refused before it starts.

use std::collections::HashMap;

use halfbyte_core::Result;
use halfbyte_core::backend::{Limits, MemoryNeeds, PoolNeeds, unallocated};
use halfbyte_core::gpu::stored_values;
use halfbyte_core::gpu::{bucket, vocabulary};
use halfbyte_core::graph::{Graph, Op, Rows};
use halfbyte_core::step::PAGE_TOKENS;
use halfbyte_core::weights::{Role, WeightId, WeightSpec};

use crate::driver::{Gpu, MAPPING_BYTES, mapped_bytes};
use crate::kv_cache::kv_bytes_per_token;
use crate::lower::{attention, delta_net, lora, matmul, sample};
use crate::mixture::Mixture;
use crate::parameters::K_BLOCK;
use crate::values::half_values;
use crate::weight::Weight;
use crate::workspace::{self, Scratch};
use crate::{replay, transfer};

/// For compiled kernels, the staging of weights and small tables.
const DRIVER_BYTES: usize = 128 << 20;
/// For NCCL's kernels and channels. An estimate on the safe side.
const NCCL_BYTES: usize = 768 << 20;

/// While `limits` has no pages yet, a pool may turn out to take all of `free_bytes`.
pub fn of(gpu: &Gpu, free_bytes: u64, graph: &Graph, weights: &[WeightSpec], limits: &Limits) -> Result<MemoryNeeds> {
    let pools = PoolNeeds::of_graph(graph, |cache| Ok(kv_bytes_per_token(cache)? as u64), None)?;
    let mut limits = limits.clone();
    if limits.pages.is_empty() {
        let most_pages = |pool: &PoolNeeds| (free_bytes / pool.bytes_per_token.max(1)) as usize / PAGE_TOKENS;
        limits.pages = pools.iter().map(most_pages).collect();
    }
    let vocabulary = vocabulary(graph, weights.iter());
    let encoder = workspace::encoder(gpu, graph, &limits);
    let input_words = transfer::Sizes::new(graph, &limits, &encoder, vocabulary).inputs;
    let spec_of = |id: WeightId| weights.get(id.0).copied().ok_or_else(|| unallocated(id));
    let parts = [
        scratch(gpu, graph, &limits, vocabulary, spec_of)?.total(),
        mapped_bytes(input_words * size_of::<u32>()),
        replay::bytes(gpu, graph, &limits),
        weights.iter().map(rounding).sum(),
        // Each cache, each store and each layer's slots are rounded up too, whatever size they get.
        (graph.caches.len() + graph.carried.len() + graph.states.len()) * MAPPING_BYTES,
        DRIVER_BYTES,
        if graph.is_sharded() { NCCL_BYTES } else { 0 },
    ];
    Ok(MemoryNeeds { working_bytes: parts.iter().sum::<usize>() as u64, pools })
}

/// The size of every buffer but the caches and the slots. `vocabulary` is the widest head's.
pub fn scratch(
    gpu: &Gpu,
    graph: &Graph,
    limits: &Limits,
    vocabulary: usize,
    spec_of: impl Fn(WeightId) -> Result<WeightSpec>,
) -> Result<Scratch<usize>> {
    let card = &gpu.card;
    let output_rows = bucket(limits.output_rows);
    let rows = workspace::max_rows(limits);
    let padded = |width: usize| width.next_multiple_of(K_BLOCK);
    let values = graph.values.iter().zip(half_values(graph)).zip(stored_values(graph));
    let values = values.map(|((value, is_half), is_stored)| {
        let height = if value.rows == Rows::Tokens { rows } else { output_rows };
        let number_bytes = if is_half { 2 } else { 4 };
        if is_stored { height * padded(value.width) * number_bytes } else { 0 }
    });
    let inputs = graph.ops.iter().filter_map(|op| match op {
        Op::Linear(op) => Some(op.input),
        Op::Experts(op) => Some(op.input),
        Op::Sample(op) => Some(op.input),
        _ => None,
    });
    let widest = inputs.map(|input| graph.values[input.0].width).max().unwrap_or(0);
    let encoder = workspace::encoder(gpu, graph, limits);
    let attention = attention::ScratchBytes::new(graph, encoder.planner, rows);
    let [prepared_rows, recurrent_arrivals] = delta_net::scratch_bytes(graph, rows);
    let mut experts = HashMap::new();
    let mut lora_parts = 0;
    for op in &graph.ops {
        match op {
            Op::Experts(op) => {
                let mixture = Mixture::of(graph, op, &spec_of(op.down)?);
                experts.insert(mixture, mixture.scratch_bytes(rows));
            }
            Op::Lora(op) => lora_parts = lora_parts.max(lora::scratch_bytes(graph, op, rows)),
            _ => {}
        }
    }
    Ok(Scratch {
        values: values.collect(),
        f16_input: rows * padded(widest) * 2,
        split_k: matmul::scratch_bytes(card),
        packed_queries: attention.packed_queries,
        attention_parts: attention.parts,
        attention_arrivals: attention.arrivals,
        experts,
        prepared_rows,
        recurrent_arrivals,
        lora_parts,
        logits: output_rows * padded(vocabulary) * 4,
        sampling: sample::scratch_bytes(output_rows, vocabulary),
        tokens: encoder.token_slots() * 4,
    })
}

/// What the driver adds to a weight. A head and its screen have three allocations that may be large.
fn rounding(spec: &WeightSpec) -> usize {
    let bytes = Weight::footprint(spec).resident as usize;
    if spec.role == Role::Head { 3 * MAPPING_BYTES } else { mapped_bytes(bytes) - bytes }
}
