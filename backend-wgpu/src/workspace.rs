//! A program's buffers. The cache grows as its pages are first used, and the rest is taken at compile time.

use std::collections::HashMap;
use std::rc::Rc;

use halfbyte_core::backend::{Limits, MemoryNeeds, PoolNeeds};
use halfbyte_core::gpu::{StepEncoder, first_heads};
use halfbyte_core::graph::{CacheShape, Graph, PoolId, Rows};
use halfbyte_core::kv::KvFormat;
use halfbyte_core::step::{PAGE_TOKENS, Step};
use halfbyte_core::{Error, Result};
use halfbyte_shaders::wgsl::K_BLOCK;

use crate::gpu::{Buffer, Gpu, Usage};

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

/// The sizes of the buffers that never grow.
struct Sizes {
    values: Vec<usize>,
    attention_parts: usize,
    logits: usize,
    lists: usize,
}

impl Sizes {
    fn new(graph: &Graph, limits: &Limits, vocabulary: usize) -> Result<Self> {
        let head_dim = graph.caches.iter().map(|shape| shape.head_dim).max().unwrap_or(0);
        if head_dim > MAX_HEAD_DIM {
            return Err(Error::Backend(format!(
                "the WebGPU kernels take heads of up to {MAX_HEAD_DIM} numbers, not {head_dim}; use --backend cpu"
            )));
        }
        let height = |rows| if rows == Rows::Tokens { limits.rows } else { limits.output_rows };
        let heads = graph.attentions().map(|op| op.kv_head_of.len()).max().unwrap_or(0);
        let max_parts = StepEncoder::new(graph, limits, ENOUGH_TASKS).max_parts();
        Ok(Self {
            values: graph.values.iter().map(|value| height(value.rows) * row_bytes(value.width)).collect(),
            attention_parts: max_parts * heads * (head_dim + 2) * size_of::<f32>(),
            logits: limits.output_rows * row_bytes(vocabulary),
            lists: limits.output_rows * (row_bytes(vocabulary) + LIST_HEADER_WORDS * size_of::<u32>()),
        })
    }
}

/// `vocabulary` is the widest head's.
pub fn memory_needs(gpu: &Gpu, graph: &Graph, limits: &Limits, vocabulary: usize) -> Result<MemoryNeeds> {
    let Sizes { values, attention_parts, logits, lists } = Sizes::new(graph, limits, vocabulary)?;
    let working = values.into_iter().chain([attention_parts, logits, lists, DRIVER_BYTES]);
    // A layer's cache is one binding.
    let pools = PoolNeeds::of_graph(graph, |cache| Ok(token_bytes(cache) as u64), Some(gpu.binding_bytes() as u64))?;
    Ok(MemoryNeeds { working_bytes: working.map(|bytes| bytes as u64).sum(), pools })
}

pub struct Workspace {
    gpu: Rc<Gpu>,
    pub encoder: StepEncoder,
    pub inputs: Buffer,
    pub values: Vec<Buffer>,
    pub attention_parts: Buffer,
    pub logits: Buffer,
    pub lists: Buffer,
    /// The ring of sampled tokens.
    pub tokens: Buffer,
    pub first_heads: HashMap<Vec<usize>, Buffer>,
    /// Stands in for a bias or gains that an op lacks.
    pub nothing: Buffer,
    pub caches: Vec<Buffer>,
    /// How many pages each pool's caches hold so far.
    pages: Vec<usize>,
}

impl Workspace {
    pub fn new(gpu: &Rc<Gpu>, graph: &Graph, limits: &Limits, vocabulary: usize) -> Result<Self> {
        let sizes = Sizes::new(graph, limits, vocabulary)?;
        let buffer = |bytes| gpu.buffer(Usage::Storage, bytes);
        let mut head_tables = HashMap::new();
        for op in graph.attentions() {
            if !head_tables.contains_key(&op.kv_head_of) {
                let firsts = first_heads(&op.kv_head_of);
                let table = buffer(size_of_val(&firsts[..]))?;
                table.write(0, &firsts);
                head_tables.insert(op.kv_head_of.clone(), table);
            }
        }
        let encoder = StepEncoder::new(graph, limits, ENOUGH_TASKS);
        let mut workspace = Self {
            gpu: Rc::clone(gpu),
            inputs: buffer(USUAL_INPUT_BYTES.min(gpu.binding_bytes()))?,
            values: sizes.values.into_iter().map(buffer).collect::<Result<_>>()?,
            attention_parts: buffer(sizes.attention_parts)?,
            logits: buffer(sizes.logits)?,
            lists: buffer(sizes.lists)?,
            tokens: buffer(encoder.token_slots() * size_of::<u32>())?,
            encoder,
            first_heads: head_tables,
            nothing: buffer(0)?,
            caches: graph.caches.iter().map(|_| buffer(0)).collect::<Result<_>>()?,
            pages: vec![0; graph.pools.len()],
        };
        for pool in graph.pool_ids() {
            workspace.grow_pool(graph, limits, pool, 1)?;
        }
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
        Ok(has_grown)
    }

    fn grow_pool(&mut self, graph: &Graph, limits: &Limits, pool: PoolId, pages: usize) -> Result<()> {
        let spare = (pages / 16).max(MIN_GROWTH_BYTES / graph.caches_of(pool).map(page_bytes).sum::<usize>());
        let pages = (pages + spare).min(limits.pages[pool.0]).max(1);
        for (cache, shape) in self.caches.iter_mut().zip(&graph.caches).filter(|(_, shape)| shape.pool == pool) {
            let larger = self.gpu.buffer(Usage::Storage, pages * page_bytes(shape))?;
            let smaller = std::mem::replace(cache, larger);
            if self.pages[pool.0] > 0 {
                self.gpu.copy(&smaller, cache);
                drop(smaller);
                // Waiting frees the old buffer, so only one layer is ever in memory twice.
                self.gpu.block()?;
            }
        }
        self.pages[pool.0] = pages;
        Ok(())
    }
}
