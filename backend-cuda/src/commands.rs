//! Lowers a graph to kernel launches, for steps of one shape.

use std::collections::HashMap;
use std::ops::Range;

use halfbyte_core::backend::unallocated;
use halfbyte_core::gpu::{MapOperands, ResultLayout, Shape, window_operand};
use halfbyte_core::graph::{self, CacheId, Graph, Op, ValueId};
use halfbyte_core::step::Step;
use halfbyte_core::weights::{Format, Role, WeightId};
use halfbyte_core::{Error, Result};

use crate::driver::{Gpu, Launch};
use crate::parameters::{Attention, Cache, Embed, Linear, Map, Move, Norm, Rope, Rows, Sample, float_kind};
use crate::weight::Weight;
use crate::workspace::{MAX_RESIDENT_TILES, Workspace, padded_head_dim};

// These follow the kernels' own constants.
const ROW_THREADS: usize = 256;
/// In a block of `rope` or `attention`, where each warp works alone.
const WARPS: usize = 4;
const SAMPLE_THREADS: usize = 512;
const MAX_GEMV_ROWS: usize = 4;
const GEMV_THREADS: usize = 256;
/// What `gemv` declares itself, rounded up.
const GEMV_STATIC_BYTES: usize = 4352;
/// Outputs in an N tile.
const N_TILE: usize = 16;

/// A GEMM kernel's tile.
struct Gemm {
    kernel: &'static str,
    rows: usize,
    /// And as many outputs.
    threads: usize,
    /// How many such tiles an SM holds.
    resident: usize,
}

const GEMMS: [Gemm; 3] = [
    Gemm { kernel: "gemm_16", rows: 16, threads: 128, resident: MAX_RESIDENT_TILES },
    Gemm { kernel: "gemm_32", rows: 32, threads: 128, resident: 2 },
    Gemm { kernel: "gemm_64", rows: 64, threads: 256, resident: 1 },
];
/// A part of a split-k GEMM takes at least this many K blocks, or reducing the parts would cost more.
const MIN_K_BLOCKS_IN_PART: usize = 2;

pub enum Command {
    /// With what it works on, for profiles.
    Launch(Launch, String),
    /// The logits are ready, and `sample_token` has not yet put penalties into them.
    Logits(Rows),
    /// With its height.
    Tap(Rows, usize),
    /// An address, and how many numbers.
    AllReduce(u64, usize),
    /// With its port.
    Feed(usize, ValueId, Rows),
}

impl Command {
    /// Makes room in `layout` for what it sends to the host. Returns where each copy goes, and the address it comes from.
    pub fn copies_down(&self, step: &Step, layout: &mut ResultLayout) -> Vec<(Range<usize>, u64)> {
        let mut copies = Vec::new();
        match *self {
            Self::Logits(logits) => {
                for (index, _) in step.output_rows.iter().enumerate().filter(|(_, output_row)| output_row.wants_logits)
                {
                    let address = logits.data + (index * logits.padded() * size_of::<f32>()) as u64;
                    copies.push((layout.reserve_logits(index, logits.width as usize), address));
                }
            }
            Self::Tap(rows, height) => {
                let words = layout.reserve_tap(height, rows.width as usize, rows.padded());
                if height > 0 {
                    copies.push((words, rows.data));
                }
            }
            Self::Launch(..) | Self::Feed(..) | Self::AllReduce(..) => {}
        }
        copies
    }
}

pub struct Lowering<'a> {
    pub gpu: &'a Gpu,
    pub graph: &'a Graph,
    pub weights: &'a HashMap<WeightId, Weight>,
    pub workspace: &'a Workspace,
    /// The address of the step's inputs.
    pub step: u64,
    pub shape: Shape,
}

impl Lowering<'_> {
    pub fn commands(&self) -> Result<Vec<Command>> {
        let mut commands = Vec::new();
        for op in &self.graph.ops {
            match op {
                Op::Embed { table, output } => commands.push(self.embed(self.weight(*table)?, *output)?),
                Op::Feed { port, output } => commands.push(Command::Feed(*port, *output, self.rows(*output))),
                Op::Linear(op) if self.height(op.input) > 0 => commands.extend(self.linear(op)?),
                Op::Map(op) if self.height(op.output) > 0 => commands.push(self.map(op)?),
                Op::Rope(op) => commands.push(self.rope(op)?),
                Op::Attention(op) => commands.extend(self.attention(op)?),
                Op::Gather { input, output } if self.shape.output_rows > 0 => {
                    commands.push(self.gather(*input, *output)?)
                }
                Op::Sample(op) if self.shape.output_rows > 0 => commands.extend(self.sample(op)?),
                Op::Tap(value) => commands.push(Command::Tap(self.rows(*value), self.height(*value))),
                Op::AllReduce(value) if self.height(*value) > 0 => {
                    let rows = self.rows(*value);
                    commands.push(Command::AllReduce(rows.data, self.height(*value) * rows.padded()));
                }
                Op::AllReduce(_) | Op::Linear(_) | Op::Map(_) | Op::Gather { .. } | Op::Sample(_) => {}
            }
        }
        Ok(commands)
    }

    fn weight(&self, id: WeightId) -> Result<&Weight> {
        self.weights.get(&id).ok_or_else(|| unallocated(id))
    }

    /// An optional vector's address, or null.
    fn vector(&self, id: Option<WeightId>) -> Result<u64> {
        id.map_or(Ok(0), |id| self.weight(id).map(Weight::address))
    }

    fn height(&self, value: ValueId) -> usize {
        if self.graph.values[value.0].rows == graph::Rows::Tokens { self.shape.rows } else { self.shape.output_rows }
    }

    fn rows(&self, ValueId(index): ValueId) -> Rows {
        let data = self.workspace.scratch.values[index].address();
        let width = self.graph.values[index].width as u32;
        Rows { data, width, is_half: self.workspace.is_half[index].into() }
    }

    fn norm(&self, norm: Option<graph::Norm>) -> Result<Norm> {
        let Some(graph::Norm { gains, epsilon }) = norm else { return Ok(Norm::default()) };
        Ok(Norm { gains: self.weight(gains)?.address(), epsilon, unused: 0 })
    }

    /// The cache, and its padded head size.
    fn cache(&self, CacheId(index): CacheId) -> Result<(Cache, usize)> {
        let shape = &self.graph.caches[index];
        let data = self.workspace.caches[index].address();
        Ok((Cache { data, kv_heads: shape.kv_heads as u32, head_dim: shape.head_dim as u32 }, padded_head_dim(shape)?))
    }

    fn table(&self, offset: usize) -> u64 {
        self.step + (offset * size_of::<u32>()) as u64
    }

    fn places(&self) -> u64 {
        self.table(self.shape.places_offset())
    }

    fn per_row(&self, kernel: &'static str, rows: usize, op: &impl bytemuck::Pod) -> Result<Command> {
        Ok(Command::Launch(self.gpu.prepare(("rows", kernel), [rows, 1, 1], (ROW_THREADS, 0), op)?, String::new()))
    }

    fn embed(&self, table: &Weight, output: ValueId) -> Result<Command> {
        let Format::Dense(float) = table.spec.format else {
            return Err(Error::Backend("an embedding table must be dense".into()));
        };
        let is_head = (table.spec.role != Role::Table).into();
        let op = Embed {
            table: table.matrix(),
            output: self.rows(output),
            places: self.places(),
            tokens: self.workspace.scratch.tokens.address(),
            kind: float_kind(float),
            is_head,
        };
        self.per_row("embed", self.shape.rows, &op)
    }

    fn gather(&self, input: ValueId, output: ValueId) -> Result<Command> {
        let op =
            Move { input: self.rows(input), output: self.rows(output), norm: Norm::default(), places: self.places() };
        self.per_row("gather", self.shape.output_rows, &op)
    }

    fn linear(&self, op: &graph::Linear) -> Result<Vec<Command>> {
        self.matmul(Linear {
            matrix: self.weight(op.weight)?.matrix(),
            input: self.rows(op.input),
            output: self.rows(op.output),
            norm: self.norm(op.norm)?,
            bias: self.vector(op.bias)?,
            rows: self.height(op.input) as u32,
            residual: op.residual.into(),
            ..Linear::default()
        })
    }

    fn matmul(&self, op: Linear) -> Result<Vec<Command>> {
        let card = &self.gpu.card;
        let staged_bytes = op.rows as usize * (2 * op.input.padded() + 64);
        // Two GEMV blocks should share an SM, but one alone still beats a GEMM tile that is mostly empty.
        let shared_bytes = (card.shared_bytes / 2).max(64 << 10).min(card.shared_bytes);
        if op.rows as usize <= MAX_GEMV_ROWS && staged_bytes + GEMV_STATIC_BYTES <= shared_bytes {
            return Ok(vec![self.gemv(&op, staged_bytes)?]);
        }
        if op.input.is_half != 0 {
            return Ok(vec![self.gemm(op)?]);
        }
        let input = Rows { data: self.workspace.scratch.f16_input.address(), is_half: 1, ..op.input };
        let rounding = Move { input: op.input, output: input, norm: op.norm, places: 0 };
        Ok(vec![self.per_row("to_f16", op.rows as usize, &rounding)?, self.gemm(Linear { input, ..op })?])
    }

    fn gemv(&self, op: &Linear, staged_bytes: usize) -> Result<Command> {
        let n_tiles = op.matrix.n_tiles as usize;
        // Every block takes the same number of N tiles, so none is left working alone.
        let n_tiles_each = n_tiles.div_ceil(2 * self.gpu.card.multiprocessors);
        self.launch_matmul("gemv", [n_tiles.div_ceil(n_tiles_each), 1, 1], (GEMV_THREADS, staged_bytes), op)
    }

    fn gemm(&self, op: Linear) -> Result<Command> {
        let rows = op.rows as usize;
        let tile = GEMMS.iter().find(|tile| rows <= tile.rows).unwrap_or(&GEMMS[2]);
        let row_tiles = rows.div_ceil(tile.rows);
        let output_tiles = (N_TILE * op.matrix.n_tiles as usize).div_ceil(tile.threads);
        // Split-k fills the SMs that the tiles alone would leave idle.
        let to_fill_card = tile.resident * self.gpu.card.multiprocessors / (row_tiles * output_tiles);
        let split_k = to_fill_card.min(op.matrix.k_blocks as usize / MIN_K_BLOCKS_IN_PART).max(1);
        let scratch = &self.workspace.scratch;
        let op = Linear { partial_sums: scratch.partial_sums.address(), arrivals: scratch.arrivals.address(), ..op };
        self.launch_matmul(tile.kernel, [row_tiles, output_tiles, split_k], (tile.threads, 0), &op)
    }

    fn launch_matmul(
        &self,
        kernel: &'static str,
        grid: [usize; 3],
        resources: (usize, usize),
        op: &Linear,
    ) -> Result<Command> {
        let module = op.matrix.module();
        let subject = format!("{module}, {} × {} → {}", op.rows, op.input.width, op.matrix.width);
        Ok(Command::Launch(self.gpu.prepare((&module, kernel), grid, resources, op)?, subject))
    }

    fn map(&self, op: &graph::Map) -> Result<Command> {
        let MapOperands { function, vectors: [gains, bias], epsilon, skip, column } = op.function.into();
        let gathers = self.graph.values[op.input.0].rows != self.graph.values[op.output.0].rows;
        let parameters = Map {
            input: self.rows(op.input),
            output: self.rows(op.output),
            norm: Norm { gains: self.vector(gains)?, epsilon, unused: 0 },
            bias: self.vector(bias)?,
            places: if gathers { self.places() } else { 0 },
            function,
            skip,
            column,
            unused: 0,
        };
        self.per_row("map", self.height(op.output), &parameters)
    }

    fn rope(&self, op: &graph::Rope) -> Result<Command> {
        let (cache, padded_dim) = self.cache(op.cache)?;
        let rotary = &self.graph.rotaries[op.rotary.0];
        let parameters = Rope {
            qkv: self.rows(op.qkv),
            queries: self.rows(op.queries),
            query_norm: self.norm(op.query_norm)?,
            key_norm: self.norm(op.key_norm)?,
            cache,
            places: self.places(),
            pages: self.table(self.shape.pages_offset(self.graph.caches[op.cache.0].pool)),
            frequencies: self.workspace.frequencies[op.rotary.0].address(),
            gain: rotary.gain,
            log_gain: rotary.log_gain,
            padded_dim: padded_dim as u32,
            unused: 0,
        };
        let heads = (parameters.qkv.width / cache.head_dim) as usize;
        let grid = [self.shape.rows, heads.div_ceil(WARPS), 1];
        Ok(Command::Launch(self.gpu.prepare(("rope", "rope"), grid, (32 * WARPS, 0), &parameters)?, String::new()))
    }

    fn attention(&self, op: &graph::Attention) -> Result<Vec<Command>> {
        let (cache, padded_dim) = self.cache(op.cache)?;
        let plan = self.workspace.encoder.plan_of(self.graph, op);
        let parameters = Attention {
            queries: self.rows(op.queries),
            output: self.rows(op.output),
            cache,
            step: self.step,
            tasks: self.table(self.shape.tasks_offset(plan)),
            splits: self.table(self.shape.splits_offset(plan)),
            first_heads: self.workspace.first_heads[&op.kv_head_of].address(),
            parts: self.workspace.scratch.attention_parts.address(),
            task_count: self.shape.tasks as u32,
            group: self.workspace.encoder.group() as u32,
            window: window_operand(op.mask),
            softmax_scale: op.scale,
        };
        let module = format!("attention_{padded_dim}");
        let launch = |kernel, grid, threads| {
            Ok(Command::Launch(self.gpu.prepare((&module, kernel), grid, (threads, 0), &parameters)?, String::new()))
        };
        let grid = [self.shape.tasks.div_ceil(WARPS), cache.kv_heads as usize, 1];
        let mut commands = vec![launch("attention", grid, 32 * WARPS)?];
        if self.shape.splits > 0 {
            commands.push(launch("combine", [self.shape.splits, op.kv_head_of.len(), 1], padded_dim)?);
        }
        Ok(commands)
    }

    /// One output row that needs the full head makes all use it: its bytes are read either way.
    fn sample(&self, op: &graph::Sample) -> Result<Vec<Command>> {
        let head = self.weight(op.head)?;
        let scratch = &self.workspace.scratch;
        let screen = head.screen().filter(|_| self.shape.shortlisted);
        let (matrix, steps) = screen.unwrap_or((head.matrix(), 0));
        let input = self.rows(op.input);
        let norm = self.norm(Some(op.norm))?;
        let logits = Rows { data: scratch.logits.address(), width: matrix.width, is_half: 0 };
        let rows = self.shape.output_rows as u32;
        let mut commands = self.matmul(Linear { matrix, input, output: logits, norm, rows, ..Linear::default() })?;

        let parameters = Sample {
            logits,
            input,
            norm,
            head: head.matrix(),
            steps,
            step: self.step,
            samplings: self.table(0),
            lists: scratch.candidates.address(),
            tokens: scratch.tokens.address(),
        };
        // Rescoring keeps the row's f16 input in shared memory.
        let shared_bytes = if screen.is_some() { 2 * input.padded() } else { 0 };
        let grid = [self.shape.output_rows, 1, 1];
        let launch = self.gpu.prepare(("sample", "sample_token"), grid, (SAMPLE_THREADS, shared_bytes), &parameters)?;
        commands.extend([Command::Logits(logits), Command::Launch(launch, String::new())]);
        Ok(commands)
    }
}
