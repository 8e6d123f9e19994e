//! Lowers a graph to kernel launches, for steps of one shape.

use std::collections::HashMap;

use halfbyte_core::backend::unallocated;
use halfbyte_core::gpu::{MapOperands, Shape};
use halfbyte_core::graph::{self, CacheId, Graph, Op, ValueId};
use halfbyte_core::weights::{Format, Role, WeightId};
use halfbyte_core::{Error, Result};

use crate::driver::{Gpu, Launch};
use crate::parameters::{Attention, Cache, Embed, Linear, Map, Matrix, Move, Norm, Rope, Rows, Sample, float_kind};
use crate::weight::Weight;
use crate::workspace::{MAX_RESIDENT_TILES, Workspace, padded_head_dim};

// These follow the kernels' own constants.
const ROW_THREADS: usize = 256;
const WARP_GROUP: (usize, usize) = (4, 128);
const SELECT_THREADS: usize = 512;
const MAX_GEMV_ROWS: usize = 4;
const GEMV_THREADS: usize = 256;
/// What `gemv` declares itself, rounded up.
const GEMV_STATIC_BYTES: usize = 4352;

/// A tiled product's kernel, rows, threads (and as many outputs), and how many such tiles an SM holds.
const TILES: [(&str, usize, usize, usize); 3] =
    [("gemm_16", 16, 128, MAX_RESIDENT_TILES), ("gemm_32", 32, 128, 2), ("gemm_64", 64, 256, 1)];
/// A part of a split product takes at least this many blocks of inputs, or joining the parts would cost more.
const MIN_BLOCKS_IN_PART: usize = 2;

pub enum Command {
    /// With what it works on, for profiles.
    Launch(Launch, String),
    /// The logits are ready, and `select` has not yet put penalties into them.
    Logits(Rows),
    Tap(Rows, usize),
    /// An address, and how many numbers.
    AllReduce(u64, usize),
    /// With its port.
    Feed(usize, ValueId, Rows),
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
                    let op = Move {
                        input: self.rows(*input),
                        output: self.rows(*output),
                        norm: Norm::default(),
                        places: self.places(),
                    };
                    commands.push(self.per_row("gather", self.shape.output_rows, &op)?);
                }
                Op::Sample(op) if self.shape.output_rows > 0 => commands.extend(self.select(op)?),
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

    fn height(&self, value: ValueId) -> usize {
        if self.graph.values[value.0].rows == graph::Rows::Tokens { self.shape.rows } else { self.shape.output_rows }
    }

    fn rows(&self, ValueId(index): ValueId) -> Rows {
        let (data, width) = (self.workspace.scratch.values[index].address(), self.graph.values[index].width as u32);
        Rows { data, width, is_half: self.workspace.is_half[index].into() }
    }

    fn norm(&self, norm: Option<graph::Norm>) -> Result<Norm> {
        let Some(graph::Norm { gains, epsilon }) = norm else { return Ok(Norm::default()) };
        Ok(Norm { gains: self.weight(gains)?.address(), epsilon, unused: 0 })
    }

    /// The cache, and its padded head size.
    fn cache(&self, CacheId(index): CacheId) -> Result<(Cache, usize)> {
        let (shape, data) = (&self.graph.caches[index], self.workspace.caches[index].address());
        Ok((Cache { data, kv_heads: shape.kv_heads as u32, head_dim: shape.head_dim as u32 }, padded_head_dim(shape)?))
    }

    fn table(&self, offset: usize) -> u64 {
        self.step + (offset * size_of::<u32>()) as u64
    }

    fn places(&self) -> u64 {
        self.table(self.shape.offsets().places)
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
            kind: float_kind(float),
            is_head,
        };
        self.per_row("embed", self.shape.rows, &op)
    }

    fn linear(&self, op: &graph::Linear) -> Result<Vec<Command>> {
        self.matmul(Linear {
            matrix: self.weight(op.weight)?.matrix(),
            input: self.rows(op.input),
            output: self.rows(op.output),
            norm: self.norm(op.norm)?,
            bias: op.bias.map_or(Ok(0), |bias| self.weight(bias).map(Weight::address))?,
            rows: self.height(op.input) as u32,
            residual: op.residual.into(),
            ..Linear::default()
        })
    }

    fn matmul(&self, mut op: Linear) -> Result<Vec<Command>> {
        let (card, scratch, module) = (&self.gpu.card, &self.workspace.scratch, op.matrix.module());
        let Matrix { n_tiles, k_blocks, .. } = op.matrix;
        let (rows, n_tiles, k_blocks) = (op.rows as usize, n_tiles as usize, k_blocks as usize);
        let launch = |kernel, grid, resources, op: &Linear| {
            let subject = format!("{module}, {rows} × {} → {}", op.input.width, op.matrix.width);
            Ok(Command::Launch(self.gpu.prepare((&module, kernel), grid, resources, op)?, subject))
        };

        // Two blocks should share an SM, but one alone still beats a tile that is mostly empty.
        let (staged_bytes, shared_bytes) = (rows * (2 * op.input.padded() + 64), (card.shared_bytes / 2).max(64 << 10));
        if rows <= MAX_GEMV_ROWS && staged_bytes + GEMV_STATIC_BYTES <= shared_bytes.min(card.shared_bytes) {
            // Every block takes the same number of strips, so none is left working alone.
            let n_tiles_each = n_tiles.div_ceil(2 * card.multiprocessors);
            return Ok(vec![launch(
                "gemv",
                [n_tiles.div_ceil(n_tiles_each), 1, 1],
                (GEMV_THREADS, staged_bytes),
                &op,
            )?]);
        }

        let mut commands = Vec::new();
        if op.input.is_half == 0 {
            let narrowed = Rows { data: scratch.narrowed.address(), is_half: 1, ..op.input };
            commands.push(self.per_row(
                "narrow",
                rows,
                &Move { input: op.input, output: narrowed, norm: op.norm, places: 0 },
            )?);
            op.input = narrowed;
        }
        let (kernel, tile_rows, threads, resident) = TILES.into_iter().find(|tile| rows <= tile.1).unwrap_or(TILES[2]);
        let (row_tiles, output_tiles) = (rows.div_ceil(tile_rows), (16 * n_tiles).div_ceil(threads));
        let parts =
            (resident * card.multiprocessors / (row_tiles * output_tiles)).min(k_blocks / MIN_BLOCKS_IN_PART).max(1);
        (op.partial_sums, op.arrivals) = (scratch.partial_sums.address(), scratch.arrivals.address());
        commands.push(launch(kernel, [row_tiles, output_tiles, parts], (threads, 0), &op)?);
        Ok(commands)
    }

    fn map(&self, op: &graph::Map) -> Result<Command> {
        let MapOperands { function, vectors, epsilon, skip, column } = op.function.into();
        let [gains, bias] = vectors.map(|id| id.map_or(Ok(0), |id| self.weight(id).map(Weight::address)));
        let is_picking = self.graph.values[op.input.0].rows != self.graph.values[op.output.0].rows;
        let (input, output, places) =
            (self.rows(op.input), self.rows(op.output), if is_picking { self.places() } else { 0 });
        let norm = Norm { gains: gains?, epsilon, unused: 0 };
        self.per_row(
            "map",
            self.height(op.output),
            &Map { input, output, norm, bias: bias?, places, function, skip, column, unused: 0 },
        )
    }

    fn rope(&self, op: &graph::Rope) -> Result<Command> {
        let ((cache, padded_dim), qkv, (warps, threads)) = (self.cache(op.cache)?, self.rows(op.qkv), WARP_GROUP);
        let op = Rope {
            qkv,
            queries: self.rows(op.queries),
            query_norm: self.norm(op.query_norm)?,
            key_norm: self.norm(op.key_norm)?,
            cache,
            places: self.places(),
            frequencies: self.workspace.frequencies.address(),
            gain: self.graph.rotary.gain,
            log_gain: self.graph.rotary.log_gain,
            padded_dim: padded_dim as u32,
            unused: 0,
        };
        let grid = [self.shape.rows, ((qkv.width / cache.head_dim) as usize).div_ceil(warps), 1];
        Ok(Command::Launch(self.gpu.prepare(("rope", "rope"), grid, (threads, 0), &op)?, String::new()))
    }

    fn attention(&self, op: &graph::Attention) -> Result<Vec<Command>> {
        let ((cache, padded_dim), offsets, (warps, threads)) =
            (self.cache(op.cache)?, self.shape.offsets(), WARP_GROUP);
        let parameters = Attention {
            queries: self.rows(op.queries),
            output: self.rows(op.output),
            cache,
            step: self.step,
            tasks: self.table(offsets.tasks),
            splits: self.table(offsets.splits),
            first_heads: self.workspace.first_heads[&op.kv_head_of].address(),
            parts: self.workspace.scratch.attention_parts.address(),
            task_count: self.shape.tasks as u32,
            group: self.workspace.planner.group as u32,
        };
        let attend = ("attend", [self.shape.tasks.div_ceil(warps), cache.kv_heads as usize, 1], threads);
        let join = (self.shape.splits > 0).then_some(("join", [self.shape.splits, op.kv_head_of.len(), 1], padded_dim));
        let module = format!("attention_{padded_dim}");
        let launch = |(kernel, grid, threads)| self.gpu.prepare((&module, kernel), grid, (threads, 0), &parameters);
        [attend].into_iter().chain(join).map(|kernel| Ok(Command::Launch(launch(kernel)?, String::new()))).collect()
    }

    /// One pick that needs the full head makes all use it: its bytes are read either way.
    fn select(&self, op: &graph::Sample) -> Result<Vec<Command>> {
        let (head, scratch, output_rows) = (self.weight(op.head)?, &self.workspace.scratch, self.shape.output_rows);
        let screen = head.screen().filter(|_| self.shape.shortlisted);
        let (matrix, steps) = screen.unwrap_or((head.matrix(), 0));
        let (input, norm) = (self.rows(op.input), self.norm(Some(op.norm))?);
        let logits = Rows { data: scratch.logits.address(), width: matrix.width, is_half: 0 };
        let mut commands =
            self.matmul(Linear { matrix, input, output: logits, norm, rows: output_rows as u32, ..Linear::default() })?;
        let select = Sample {
            logits,
            input,
            norm,
            head: head.matrix(),
            steps,
            step: self.step,
            choices: self.table(self.shape.offsets().choices),
            lists: scratch.candidates.address(),
            tokens: scratch.tokens.address(),
        };
        let resources = (SELECT_THREADS, screen.map_or(0, |_| 2 * input.padded()));
        let launch = self.gpu.prepare(("select", "select_token"), [output_rows, 1, 1], resources, &select)?;
        commands.extend([Command::Logits(logits), Command::Launch(launch, String::new())]);
        Ok(commands)
    }
}
