//! A program's buffers. The cache grows as its pages are first used, and the rest is taken at compile time.

use std::collections::HashMap;
use std::rc::Rc;

use halfbyte_core::backend::{Limits, MemoryNeeds};
use halfbyte_core::gpu::{Planner, first_heads, head_maps};
use halfbyte_core::graph::{CacheShape, Graph, Rows};
use halfbyte_core::step::PAGE_TOKENS;
use halfbyte_core::{Error, Result};

use crate::gpu::{Buffer, Gpu, Usage};
use crate::weight::K_BLOCK;

const MAX_HEAD_DIM: usize = 128;
/// Attention's workgroups, when decoding has pages enough. WebGPU does not say how large a GPU is.
const ENOUGH_TASKS: usize = 256;
/// Enough for a step's inputs, but for huge batches of long sequences.
const USUAL_INPUT_BYTES: usize = 1 << 20;
/// The cache grows by a sixteenth, or by this much if that is more.
const MIN_GROWTH_BYTES: usize = 8 << 20;
/// For staging, pipelines and what the allocator leaves unused.
const DRIVER_BYTES: usize = 64 << 20;

fn page_bytes(shape: &CacheShape) -> usize {
    2 * PAGE_TOKENS * shape.kv_heads * shape.head_dim.next_multiple_of(8) * size_of::<half::f16>()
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
    fn new(graph: &Graph, limits: Limits, vocabulary: usize) -> Result<Self> {
        let head_dim = graph.caches.iter().map(|shape| shape.head_dim).max().unwrap_or(0);
        if head_dim > MAX_HEAD_DIM {
            return Err(Error::Backend(format!(
                "the WebGPU kernels take heads of up to {MAX_HEAD_DIM} numbers, not {head_dim}; use --backend cpu"
            )));
        }
        let height = |rows| if rows == Rows::Tokens { limits.rows } else { limits.output_rows };
        let heads = head_maps(graph).map(<[usize]>::len).max().unwrap_or(0);
        Ok(Self {
            values: graph.values.iter().map(|value| height(value.rows) * row_bytes(value.width)).collect(),
            attention_parts: Planner::new(graph, ENOUGH_TASKS).max_parts() * heads * (head_dim + 2) * size_of::<f32>(),
            logits: limits.output_rows * row_bytes(vocabulary),
            lists: limits.output_rows * (row_bytes(vocabulary) + 2 * size_of::<u32>()),
        })
    }
}

/// `vocabulary` is the widest head's.
pub fn memory_needs(gpu: &Gpu, graph: &Graph, limits: Limits, vocabulary: usize) -> Result<MemoryNeeds> {
    let Sizes { values, attention_parts, logits, lists } = Sizes::new(graph, limits, vocabulary)?;
    let working = values.into_iter().chain([attention_parts, logits, lists, DRIVER_BYTES]);
    Ok(MemoryNeeds {
        working_bytes: working.map(|bytes| bytes as u64).sum(),
        kv_bytes_per_token: graph.caches.iter().map(|shape| (page_bytes(shape) / PAGE_TOKENS) as u64).sum(),
        // A layer's cache is one binding.
        max_kv_tokens: graph.caches.iter().map(|shape| gpu.binding_bytes() / page_bytes(shape) * PAGE_TOKENS).min(),
    })
}

pub struct Workspace {
    gpu: Rc<Gpu>,
    pub planner: Planner,
    pub inputs: Buffer,
    pub values: Vec<Buffer>,
    pub attention_parts: Buffer,
    pub logits: Buffer,
    pub lists: Buffer,
    pub tokens: Buffer,
    pub first_heads: HashMap<Vec<usize>, Buffer>,
    /// Stands in for a bias or gains that an op lacks.
    pub nothing: Buffer,
    pub caches: Vec<Buffer>,
    /// How many pages the caches hold so far.
    pages: usize,
}

impl Workspace {
    pub fn new(gpu: &Rc<Gpu>, graph: &Graph, limits: Limits, vocabulary: usize) -> Result<Self> {
        let (sizes, buffer) = (Sizes::new(graph, limits, vocabulary)?, |bytes| gpu.buffer(Usage::Storage, bytes));
        let mut tables = HashMap::new();
        for map in head_maps(graph) {
            if !tables.contains_key(map) {
                let firsts = first_heads(map);
                tables.entry(map.to_vec()).or_insert(buffer(size_of_val(&firsts[..]))?).write(0, &firsts);
            }
        }
        let mut workspace = Self {
            gpu: Rc::clone(gpu),
            planner: Planner::new(graph, ENOUGH_TASKS),
            inputs: buffer(USUAL_INPUT_BYTES.min(gpu.binding_bytes()))?,
            values: sizes.values.into_iter().map(buffer).collect::<Result<_>>()?,
            attention_parts: buffer(sizes.attention_parts)?,
            logits: buffer(sizes.logits)?,
            lists: buffer(sizes.lists)?,
            tokens: buffer(limits.output_rows * size_of::<u32>())?,
            first_heads: tables,
            nothing: buffer(0)?,
            caches: graph.caches.iter().map(|_| buffer(0)).collect::<Result<_>>()?,
            pages: 0,
        };
        workspace.make_room(graph, limits, 1, 0)?;
        Ok(workspace)
    }

    /// Grows what is too small, and returns whether anything was, so that launches must be bound again.
    pub fn make_room(&mut self, graph: &Graph, limits: Limits, pages: usize, input_bytes: usize) -> Result<bool> {
        let (more_inputs, more_pages) =
            (input_bytes > self.inputs.bytes(), pages > self.pages && !self.caches.is_empty());
        if more_inputs {
            self.inputs = self.gpu.buffer(Usage::Storage, input_bytes.next_power_of_two())?;
        }
        if more_pages {
            let spare = (pages / 16).max(MIN_GROWTH_BYTES / graph.caches.iter().map(page_bytes).sum::<usize>());
            self.pages = (pages + spare).min(limits.pages).max(1);
            for (cache, shape) in self.caches.iter_mut().zip(&graph.caches) {
                let larger = self.gpu.buffer(Usage::Storage, self.pages * page_bytes(shape))?;
                self.gpu.copy(cache, &larger);
                *cache = larger;
                // So that only one layer is ever in memory twice.
                self.gpu.block()?;
            }
        }
        Ok(more_inputs || more_pages)
    }
}
