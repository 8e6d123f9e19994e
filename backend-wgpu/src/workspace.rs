//! A program's buffers. Pages and slots grow as they are first used, and the rest is taken at compile time.

use std::collections::HashMap;
use std::rc::Rc;

use halfbyte_core::backend::{Limits, MemoryNeeds, PoolNeeds, SlotNeeds, unallocated};
use halfbyte_core::gpu::{StepEncoder, first_heads};
use halfbyte_core::graph::{CacheShape, Graph, Op, PoolId, Value, ValueId};
use halfbyte_core::kv::KvFormat;
use halfbyte_core::step::{PAGE_TOKENS, Step};
use halfbyte_core::weights::{WeightId, WeightSpec};
use halfbyte_core::{Error, Result};
use halfbyte_shaders::wgsl::K_BLOCK;

use crate::gpu::{Buffer, Gpu, Usage};
use crate::routes::Routes;
use crate::{states, updates};

const MAX_HEAD_DIM: usize = 256;
/// The words before an output row's list of tokens, as `sampling.wgsl` has them.
const LIST_HEADER_WORDS: usize = 1 + MAX_SLICES + 256;
/// The most workgroups that share a row of logits.
pub const MAX_SLICES: usize = 64;
/// Heads in the cache are padded to whole vectors of this size.
const VECTOR_BITS: usize = 128;
/// Attention's workgroups, when decoding has pages enough. WebGPU does not say how large a GPU is.
const ENOUGH_TASKS: usize = 256;
/// Enough for a step's inputs, but for huge batches of long sequences.
const USUAL_INPUT_BYTES: usize = 1 << 20;
/// The cache grows by a sixteenth, or by this much if that is more.
const MIN_GROWTH_BYTES: usize = 8 << 20;
/// States grow by this many slots at a time.
const GROWTH_SLOTS: usize = 4;
/// The most buffers that one op has for passing results between its launches.
const SCRATCH_BUFFERS: usize = 4;
/// For staging, pipelines and what the allocator leaves unused.
const DRIVER_BYTES: usize = 64 << 20;

/// The bits that a cache has for each number.
pub fn kv_bits(shape: &CacheShape) -> usize {
    match shape.format {
        KvFormat::F16 => 16,
        KvFormat::Int8 => 8,
    }
}

fn token_bytes(shape: &CacheShape) -> usize {
    let padded_dim = shape.head_dim.next_multiple_of(VECTOR_BITS / kv_bits(shape));
    2 * shape.kv_heads * shape.format.head_bytes(padded_dim)
}

fn page_bytes(shape: &CacheShape) -> usize {
    PAGE_TOKENS * token_bytes(shape)
}

/// The bytes of a row of f32.
pub fn row_bytes(width: usize) -> usize {
    width.next_multiple_of(K_BLOCK) * size_of::<f32>()
}

type Specs<'a> = dyn Fn(WeightId) -> Option<&'a WeightSpec> + 'a;

/// What an op needs of each scratch buffer.
fn scratch_bytes(graph: &Graph, limits: &Limits, specs: &Specs<'_>, op: &Op) -> Result<[usize; SCRATCH_BUFFERS]> {
    Ok(match op {
        Op::Experts(op) => {
            let Value { rows, width } = graph.values[op.input.0];
            let height = limits.height(rows);
            let pairs = height * op.top_k;
            let channels = specs(op.down).ok_or_else(|| unallocated(op.down))?.inputs;
            let choices = pairs * size_of::<[u32; 2]>();
            let [gemv, gemm] = Routes::of(op).map(|routes| routes.words(height) * size_of::<u32>());
            [pairs * row_bytes(width), pairs * row_bytes(channels), choices, gemv + gemm]
        }
        Op::DeltaNet(op) => [states::prepared_bytes(&graph.states[op.state.0], limits.rows), 0, 0, 0],
        Op::Lora(op) => [updates::shrunk_bytes(op, limits.height(graph.values[op.input.0].rows)), 0, 0, 0],
        _ => [0; SCRATCH_BUFFERS],
    })
}

/// The sizes of the buffers that never grow.
pub struct Sizes {
    values: Vec<usize>,
    scratch: [usize; SCRATCH_BUFFERS],
    attention_parts: usize,
    logits: usize,
    lists: usize,
}

impl Sizes {
    /// `vocabulary` is the widest head's.
    pub fn new(graph: &Graph, limits: &Limits, vocabulary: usize, specs: &Specs<'_>) -> Result<Self> {
        let head_dim = graph.caches.iter().map(|shape| shape.head_dim).max().unwrap_or(0);
        if head_dim > MAX_HEAD_DIM {
            return Err(Error::Backend(format!(
                "the WebGPU kernels take heads of up to {MAX_HEAD_DIM} numbers, not {head_dim}; use --backend cpu"
            )));
        }
        let mut scratch = [0; SCRATCH_BUFFERS];
        for op in &graph.ops {
            let needed = scratch_bytes(graph, limits, specs, op)?;
            scratch = std::array::from_fn(|index| needed[index].max(scratch[index]));
        }
        let heads = graph.attentions().map(|op| op.kv_head_of.len()).max().unwrap_or(0);
        let max_parts = StepEncoder::new(graph, limits, ENOUGH_TASKS).max_parts();
        Ok(Self {
            values: graph.values.iter().map(|value| limits.height(value.rows) * row_bytes(value.width)).collect(),
            scratch,
            attention_parts: max_parts * heads * (head_dim + 2) * size_of::<f32>(),
            logits: limits.output_rows * row_bytes(vocabulary),
            lists: limits.output_rows * (row_bytes(vocabulary) + LIST_HEADER_WORDS * size_of::<u32>()),
        })
    }
}

/// A layer's slots are one binding.
pub fn slot_needs(gpu: &Gpu, graph: &Graph) -> SlotNeeds {
    let of_layers = graph.states.iter().map(states::slot_bytes);
    let max_slots = of_layers.clone().max().map_or(usize::MAX, |bytes| gpu.binding_bytes() / bytes);
    SlotNeeds { bytes: of_layers.sum::<usize>() as u64, max_slots }
}

pub fn memory_needs(gpu: &Gpu, graph: &Graph, sizes: Sizes) -> Result<MemoryNeeds> {
    let Sizes { values, scratch, attention_parts, logits, lists } = sizes;
    let others = [attention_parts, logits, lists, DRIVER_BYTES];
    let working = values.into_iter().chain(scratch).chain(others);
    // A layer's cache is one binding.
    let pools = PoolNeeds::of_graph(graph, |cache| Ok(token_bytes(cache) as u64), Some(gpu.binding_bytes() as u64))?;
    Ok(MemoryNeeds { working_bytes: working.map(|bytes| bytes as u64).sum(), pools })
}

pub struct Workspace {
    gpu: Rc<Gpu>,
    pub encoder: StepEncoder,
    pub inputs: Buffer,
    pub values: Vec<Buffer>,
    /// By carried value.
    pub stores: HashMap<usize, Buffer>,
    /// Each op may use these as it likes.
    pub scratch: [Buffer; SCRATCH_BUFFERS],
    pub attention_parts: Buffer,
    pub logits: Buffer,
    pub lists: Buffer,
    /// The ring of sampled tokens.
    pub tokens: Buffer,
    pub first_heads: HashMap<Vec<usize>, Buffer>,
    /// The table of LoRA updates.
    pub updates: Buffer,
    /// Stands in for a bias or gains that an op lacks.
    pub nothing: Buffer,
    pub caches: Vec<Buffer>,
    /// How many pages each pool's caches hold so far.
    pages: Vec<usize>,
    pub states: Vec<Buffer>,
    /// How many slots those hold so far.
    slots: usize,
}

impl Workspace {
    pub fn new(gpu: &Rc<Gpu>, graph: &Graph, limits: &Limits, sizes: Sizes) -> Result<Self> {
        let max_slots = slot_needs(gpu, graph).max_slots;
        if limits.slots > max_slots {
            return Err(Error::Memory(format!(
                "the GPU's largest buffer holds {max_slots} slots of a layer's recurrent state, not {}; use a smaller batch",
                limits.slots
            )));
        }
        let buffer = |bytes| gpu.buffer(Usage::Storage, bytes);
        let table = |words: &[u32]| buffer(size_of_val(words)).inspect(|table| table.write(0, words));
        let mut head_tables = HashMap::new();
        for op in graph.attentions() {
            if !head_tables.contains_key(&op.kv_head_of) {
                head_tables.insert(op.kv_head_of.clone(), table(&first_heads(&op.kv_head_of))?);
            }
        }
        let encoder = StepEncoder::new(graph, limits, ENOUGH_TASKS);
        let [first, second, third, fourth] = sizes.scratch.map(buffer);
        let store = |&ValueId(index): &ValueId| {
            Ok((index, buffer(limits.pages[0] * PAGE_TOKENS * row_bytes(graph.values[index].width))?))
        };
        let mut workspace = Self {
            gpu: Rc::clone(gpu),
            inputs: buffer(USUAL_INPUT_BYTES.min(gpu.binding_bytes()))?,
            values: sizes.values.into_iter().map(buffer).collect::<Result<_>>()?,
            stores: graph.carried.iter().map(store).collect::<Result<_>>()?,
            scratch: [first?, second?, third?, fourth?],
            attention_parts: buffer(sizes.attention_parts)?,
            logits: buffer(sizes.logits)?,
            lists: buffer(sizes.lists)?,
            tokens: buffer(encoder.token_slots() * size_of::<u32>())?,
            encoder,
            first_heads: head_tables,
            updates: table(bytemuck::cast_slice(&updates::table(graph)))?,
            nothing: buffer(0)?,
            caches: graph.caches.iter().map(|_| buffer(0)).collect::<Result<_>>()?,
            pages: vec![0; graph.pools.len()],
            states: graph.states.iter().map(|_| buffer(0)).collect::<Result<_>>()?,
            slots: 0,
        };
        for pool in graph.pool_ids() {
            // A vision tower takes all at once, so that no image can exhaust the device.
            let pages = if graph.carried.is_empty() { 1 } else { limits.pages[pool.0] };
            workspace.grow_pool(graph, limits, pool, pages)?;
        }
        workspace.grow_states(graph, limits, 1)?;
        Ok(workspace)
    }

    /// Grows what is too small for a step, and returns whether anything was, so that launches must be bound again.
    pub fn make_room(&mut self, graph: &Graph, limits: &Limits, step: &Step, input_bytes: usize) -> Result<bool> {
        let mut has_grown = input_bytes > self.inputs.bytes();
        if has_grown {
            self.inputs = self.gpu.buffer(Usage::Storage, input_bytes.next_power_of_two())?;
        }
        for pool in graph.pool_ids() {
            let leased = step.spans.iter().flat_map(|span| &span.leases[pool.0].pages);
            let pages = leased.map(|page| page.index() + 1).max().unwrap_or(0);
            if pages > self.pages[pool.0] {
                self.grow_pool(graph, limits, pool, pages)?;
                has_grown = true;
            }
        }
        // A slot is written before it is read.
        let written = step.spans.iter().flat_map(|span| &span.state.writes);
        let slots = written.map(|(_, slot)| slot.index() + 1).max().unwrap_or(0);
        if slots > self.slots {
            self.grow_states(graph, limits, slots)?;
            has_grown = true;
        }
        Ok(has_grown)
    }

    fn grow_states(&mut self, graph: &Graph, limits: &Limits, slots: usize) -> Result<()> {
        let slots = slots.next_multiple_of(GROWTH_SLOTS).min(limits.slots);
        for (state, shape) in self.states.iter_mut().zip(&graph.states) {
            grow(&self.gpu, state, slots * states::slot_bytes(shape), self.slots > 0)?;
        }
        self.slots = slots;
        Ok(())
    }

    fn grow_pool(&mut self, graph: &Graph, limits: &Limits, pool: PoolId, pages: usize) -> Result<()> {
        let spare = (pages / 16).max(MIN_GROWTH_BYTES / graph.caches_of(pool).map(page_bytes).sum::<usize>());
        let pages = (pages + spare).min(limits.pages[pool.0]).max(1);
        for (cache, shape) in self.caches.iter_mut().zip(&graph.caches).filter(|(_, shape)| shape.pool == pool) {
            grow(&self.gpu, cache, pages * page_bytes(shape), self.pages[pool.0] > 0)?;
        }
        self.pages[pool.0] = pages;
        Ok(())
    }
}

fn grow(gpu: &Rc<Gpu>, buffer: &mut Buffer, bytes: usize, keeps_contents: bool) -> Result<()> {
    let smaller = std::mem::replace(buffer, gpu.buffer(Usage::Storage, bytes)?);
    if keeps_contents {
        gpu.copy(&smaller, buffer);
        drop(smaller);
        // Waiting frees the old buffer, so only one layer is ever in memory twice.
        gpu.block()?;
    }
    Ok(())
}
