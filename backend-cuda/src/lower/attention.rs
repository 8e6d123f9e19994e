//! Launches of `attention.cu`. A `Rope` op and the `Attention` op after it are lowered together.

use halfbyte_core::gpu::window_operand;
use halfbyte_core::graph::{self, Graph, Mask, Op};
use halfbyte_core::kv::KvFormat;
use halfbyte_core::step::PAGE_TOKENS;
use halfbyte_core::{Error, Result};

use super::{Command, Lowering};
use crate::encoder::{angles_offset, decode_offset, prefill_offset, row_angles};
use crate::kv_cache::padded_head_dim;
use crate::parameters::{Norm, Rows};
use crate::plan::{DECODE_QUERIES, MAX_DECODE_ROWS, PREFILL_QUERIES, Planner};

/// In a block of `rope` or `attention_decode`.
const THREADS: usize = 128;
/// In a block of `rope`.
const ROPE_ROWS: usize = 16;
const F16_BYTES: usize = size_of::<half::f16>();

halfbyte_core::plain_structs! {
    Cache { slices: u64; kv_heads, head_dim: u32 }
    Rope {
        qkv, queries: Rows; query_norm, key_norm: Norm; cache: Cache; packed_queries, frequencies: u64;
        gain, log_gain: f32; query_heads, row_angles: u32
    }
    RopeRows { rope: Rope; places, pages: u64; rows, unused: u32 }
    Attention {
        rope: Rope; output: Rows; step, tasks, first_heads, parts, arrivals: u64;
        group, lookahead, window: u32; softmax_scale: f32
    }
}

/// What runs an attention op, in words.
pub fn kernel(graph: &Graph, op: &graph::Attention) -> String {
    format!("paged {} attention with mma", graph.caches[op.cache.0].format.name())
}

/// The sizes of attention's scratch buffers, in bytes.
#[derive(Default)]
pub struct ScratchBytes {
    pub packed_queries: usize,
    pub parts: usize,
    pub arrivals: usize,
}

impl ScratchBytes {
    /// For steps of up to `rows` rows. A head that is too large needs none, since its cache is refused.
    pub fn new(graph: &Graph, planner: Planner, rows: usize) -> Self {
        let mut bytes = Self::default();
        for op in graph.attentions() {
            let shape = &graph.caches[op.cache.0];
            let query_bytes = padded_head_dim(shape).unwrap_or(0) * F16_BYTES;
            let parts = planner.max_parts() * shape.kv_heads;
            bytes.packed_queries = bytes.packed_queries.max(rows * op.kv_head_of.len() * query_bytes);
            // A `Part` ends in an f32, padded to 16 bytes.
            bytes.parts = bytes.parts.max(parts * DECODE_QUERIES * (query_bytes + 16));
            bytes.arrivals = bytes.arrivals.max(parts * size_of::<u32>());
        }
        bytes
    }
}

/// One build of `attention.cu`. Each kernel's header explains its `Shared`.
struct Module {
    dim: usize,
    format: KvFormat,
    is_turing: bool,
}

impl Module {
    fn name(&self) -> String {
        format!("attention_{}_{}", self.dim, self.format.name())
    }

    fn bytes_of(&self, tokens: usize, format: KvFormat) -> usize {
        2 * tokens * format.head_bytes(self.dim)
    }

    /// A block's threads and shared bytes.
    fn decode_block(&self) -> (usize, usize) {
        let page = self.bytes_of(PAGE_TOKENS, self.format);
        let stages = match page {
            _ if self.is_turing => 1,
            ..12_288 => 4,
            _ => 2,
        };
        let rotated = DECODE_QUERIES * self.dim * F16_BYTES + self.bytes_of(MAX_DECODE_ROWS, self.format);
        let warp_results = THREADS / 32 * DECODE_QUERIES / 2 * (self.dim + 8) * size_of::<f32>();
        (THREADS, warp_results.max(stages * page + rotated))
    }

    /// A block's threads and shared bytes.
    fn prefill_block(&self) -> (usize, usize) {
        let page = self.bytes_of(PAGE_TOKENS, KvFormat::F16);
        let next_page =
            if self.is_turing && self.format == KvFormat::F16 { 0 } else { self.bytes_of(PAGE_TOKENS, self.format) };
        let threads = if self.dim <= 128 { 128 } else { 256 };
        let parked_steps = match (self.dim, self.is_turing && self.format == KvFormat::Int8) {
            (..128, _) => 0,
            (128, false) => 4,
            (256, true) => 3,
            _ => 6,
        };
        let of_queries = |numbers: usize| PREFILL_QUERIES * numbers * F16_BYTES;
        (threads, of_queries(self.dim).max(page + next_page + of_queries(16 * parked_steps)))
    }
}

impl Lowering<'_> {
    /// The launches for the graph's op number `index`, which is a `Rope` or an `Attention`.
    pub(super) fn attention(&self, index: usize) -> Result<Vec<Command>> {
        match self.graph.ops.split_at(index) {
            (_, [Op::Rope(rope), Op::Attention(op), ..]) if rope.feeds(op) => {
                self.rope_and_attention(rope, op, self.ops.contains(&(index + 1)))
            }
            ([.., Op::Rope(rope)], [Op::Attention(op), ..]) if rope.feeds(op) => Ok(Vec::new()),
            _ => Err(Error::Backend(
                "the CUDA kernels need each rope op right before the attention op that it feeds".into(),
            )),
        }
    }

    fn rope_and_attention(&self, rope_op: &graph::Rope, op: &graph::Attention, attends: bool) -> Result<Vec<Command>> {
        let cache = &self.graph.caches[op.cache.0];
        let module =
            Module { dim: padded_head_dim(cache)?, format: cache.format, is_turing: self.gpu.card.target < 80 };
        let name = module.name();
        let scratch = &self.workspace.scratch;
        let rope = self.rope(rope_op, op.kv_head_of.len())?;
        let attend = |kernel, offset, tasks, block| {
            let parameters = Attention {
                rope,
                output: self.rows(op.output),
                step: self.step,
                tasks: self.table(offset),
                first_heads: self.workspace.first_heads[&op.kv_head_of].address(),
                parts: scratch.attention_parts.address(),
                arrivals: scratch.attention_arrivals.address(),
                group: self.workspace.encoder.planner.group as u32,
                lookahead: if op.mask == Mask::Full { self.shape.rows as u32 } else { 0 },
                window: window_operand(op.mask),
                softmax_scale: op.scale,
            };
            self.gpu.prepare((&name, kernel), [cache.kv_heads, tasks, 1], block, &parameters)
        };

        let shape = self.shape;
        let plan = self.workspace.encoder.plan_of(self.graph, op);
        let mut launches = Vec::new();
        if shape.prefill_tasks > 0 {
            let pages = self.table(shape.pages_offset(cache.pool));
            let parameters = RopeRows { rope, places: self.places(), pages, rows: shape.rows as u32, unused: 0 };
            let grid = [shape.rows.div_ceil(ROPE_ROWS), op.kv_head_of.len() + 2 * cache.kv_heads, 1];
            launches.push(self.gpu.prepare((&name, "rope"), grid, (THREADS, 0), &parameters)?);
        }
        if shape.prefill_tasks > 0 && attends {
            launches.push(attend(
                "attention_prefill",
                prefill_offset(shape, plan),
                shape.prefill_tasks,
                module.prefill_block(),
            )?);
        }
        if shape.decode_tasks > 0 {
            launches.push(attend(
                "attention_decode",
                decode_offset(shape, plan),
                shape.decode_tasks,
                module.decode_block(),
            )?);
        }
        Ok(Vec::from_iter(launches.into_iter().map(|launch| Command::Launch(launch, String::new()))))
    }

    fn rope(&self, op: &graph::Rope, query_heads: usize) -> Result<Rope> {
        let shape = &self.graph.caches[op.cache.0];
        let slices = self.workspace.caches[op.cache.0].address();
        let rotary = &self.graph.rotaries[op.rotary.0];
        Ok(Rope {
            qkv: self.rows(op.qkv),
            queries: if self.workspace.is_stored[op.queries.0] { self.rows(op.queries) } else { Rows::default() },
            query_norm: self.norm(op.query_norm)?,
            key_norm: self.norm(op.key_norm)?,
            cache: Cache { slices, kv_heads: shape.kv_heads as u32, head_dim: shape.head_dim as u32 },
            packed_queries: self.workspace.scratch.packed_queries.address(),
            frequencies: match row_angles(rotary) {
                0 => self.workspace.frequencies[op.rotary.0].address(),
                _ => self.table(angles_offset(self.shape, &self.graph.rotaries[..op.rotary.0])),
            },
            gain: rotary.gain,
            log_gain: rotary.log_gain,
            query_heads: query_heads as u32,
            row_angles: row_angles(rotary) as u32,
        })
    }
}
