//! Launches of `gemv.cu` and `gemm.cu`.

use halfbyte_core::graph;
use halfbyte_core::{Error, Result};

use super::rows::Move;
use super::stream_k::{MAX_PART_BYTES, Schedule, Tile};
use super::{Command, Lowering};
use crate::driver::Card;
use crate::parameters::{K_BLOCK, Matrix, N_TILE, Norm, Rows};

// These follow `gemv.cuh`.
const GEMV_WARPS: usize = 8;
const GEMV_RING_BYTES: usize = 64 << 10;

halfbyte_core::plain_structs! {
    pub(super) Linear { matrix: Matrix; input, output: Rows; bias: u64; rows, residual: u32; glu: [f32; 2] }
    Gemv { linear: Linear; norm: Norm }
    Gemm { linear: Linear; parts, arrivals: u64; tiles_across, whole_tiles, streamed_k_blocks, unused: u32 }
}

/// What split-k needs: two parts and a count for each block.
pub fn scratch_bytes(card: &Card) -> usize {
    card.multiprocessors * (2 * MAX_PART_BYTES + size_of::<u32>())
}

/// The build of `source` for the matrix's format.
pub(super) fn module(source: &str, matrix: &Matrix) -> String {
    format!("{source}_{}", matrix.format().replace(' ', "_"))
}

fn gemv_shared_bytes(&Linear { matrix, input, rows, .. }: &Linear, card: &Card) -> usize {
    let stage_bytes = GEMV_WARPS * matrix.k_block_bytes();
    let stages = if card.target < 80 { 1 } else { GEMV_RING_BYTES / stage_bytes };
    let floats = GEMV_WARPS * N_TILE + input.padded() / K_BLOCK * matrix.groups as usize;
    stages * stage_bytes + rows as usize * (2 * input.padded() + 64 + floats * size_of::<f32>())
}

impl Lowering<'_> {
    pub(super) fn linear(&self, op: &graph::Linear) -> Result<Vec<Command>> {
        let linear = Linear {
            matrix: self.weight(op.weight)?.matrix(),
            input: self.rows(op.input),
            output: self.rows(op.output),
            bias: self.vector(op.bias)?,
            rows: self.height(op.input) as u32,
            residual: op.residual.into(),
            glu: op.glu.coefficients(),
        };
        self.matmul(linear, self.norm(op.norm)?)
    }

    pub(super) fn matmul(&self, linear: Linear, norm: Norm) -> Result<Vec<Command>> {
        let module = module("gemv", &linear.matrix);
        let n_tiles = linear.matrix.n_tiles as usize;
        if let Some(gemv) = self.gemv((&module, "gemv"), &linear, n_tiles, &Gemv { linear, norm })? {
            return Ok(vec![gemv]);
        }
        if linear.input.is_half != 0 {
            return Ok(vec![self.gemm(linear)?]);
        }
        let input = Rows { data: self.workspace.scratch.f16_input.address(), is_half: 1, ..linear.input };
        let rounding = Move { input: linear.input, output: input, norm, places: 0 };
        Ok(vec![self.per_row("to_f16", [linear.rows as usize, 1], &rounding)?, self.gemm(Linear { input, ..linear })?])
    }

    /// Launches a kernel of `gemv.cuh` that has at least `n_tiles` to share out, unless the rows are too many or too wide.
    pub(super) fn gemv(
        &self,
        kernel: (&str, &'static str),
        linear: &Linear,
        n_tiles: usize,
        parameters: &impl bytemuck::Pod,
    ) -> Result<Option<Command>> {
        let card = &self.gpu.card;
        let shared_bytes = gemv_shared_bytes(linear, card);
        if linear.rows as usize > self.gpu.tuning.gemv_rows || shared_bytes > self.gpu.shared_room(kernel)? {
            return Ok(None);
        }
        let grid = [card.multiprocessors.min(n_tiles), 1, 1];
        self.launch_matmul(kernel, grid, (32 * GEMV_WARPS, shared_bytes), linear, parameters).map(Some)
    }

    fn gemm(&self, linear: Linear) -> Result<Command> {
        let card = &self.gpu.card;
        let module = module("gemm", &linear.matrix);
        let mut tiles = Vec::new();
        for tile in Tile::all(&linear.matrix, card.target) {
            let fits = tile.shared_bytes <= self.gpu.shared_room((&module, tile.kernel))?;
            if fits && tile.rows <= self.gpu.tuning.gemm_rows {
                tiles.push(tile);
            }
        }
        let no_room = || Error::Backend(format!("the {} has too little shared memory for a GEMM", card.name));
        let schedule = Schedule::choose(&linear.matrix, linear.rows as usize, &tiles, card.multiprocessors);
        let Schedule { tile, blocks, tiles_across, whole_tiles, streamed_k_blocks, .. } =
            schedule.ok_or_else(no_room)?;
        let parts = self.workspace.scratch.split_k.address();
        let parameters = Gemm {
            linear,
            parts,
            arrivals: parts + (card.multiprocessors * 2 * MAX_PART_BYTES) as u64,
            tiles_across: tiles_across as u32,
            whole_tiles: whole_tiles as u32,
            streamed_k_blocks: streamed_k_blocks as u32,
            unused: 0,
        };
        self.launch_matmul(
            (&module, tile.kernel),
            [blocks, 1, 1],
            (tile.threads, tile.shared_bytes),
            &linear,
            &parameters,
        )
    }

    pub(super) fn launch_matmul(
        &self,
        kernel: (&str, &'static str),
        grid: [usize; 3],
        resources: (usize, usize),
        Linear { matrix, input, rows, .. }: &Linear,
        parameters: &impl bytemuck::Pod,
    ) -> Result<Command> {
        let subject = format!("{}, {rows} × {} → {}", matrix.format(), input.width, matrix.width);
        Ok(Command::Launch(self.gpu.prepare(kernel, grid, resources, parameters)?, subject))
    }
}
