//! Launches of `gemv.wgsl` and `gemm.wgsl`.

use std::ops::RangeInclusive;

use halfbyte_core::Result;
use halfbyte_core::graph::{self, Glu, Norm, Rows};
use halfbyte_core::weights::{Format, WeightId};
use halfbyte_shaders::wgsl::{Module, Variant};

use super::Lowering;
use crate::gpu::Buffer;
use crate::kernels::{Kernel, Launch};
use crate::routes::{GEMM_ROWS, GEMV_ROWS, MIN_GEMV_ROWS, Routes};
use crate::schedule::Grid;
use crate::weight::{Layout, Matrix};

const GEMV_N_TILES: usize = 2;
const GEMM_N_TILES: usize = 4;
/// Beyond this `gemv` reads the weights too many times, however few tiles a narrow matrix has.
const MAX_GEMV_ROWS: usize = 3 * GEMM_ROWS;

halfbyte_core::plain_structs! {
    Linear {
        matrix: Layout; height: u32; epsilon: f32; biased, residual: u32; glu: [f32; 2];
        expert_n_tiles, list, pairs_per_input: u32
    }
}

/// A matmul's operands, apart from its matrix.
pub(super) struct Matmul<'a> {
    pub rows: Rows,
    pub input: &'a Buffer,
    pub norm: Option<Norm>,
    pub bias: Option<WeightId>,
    pub glu: Glu,
    pub residual: bool,
    pub output: &'a Buffer,
    pub stack: Option<Stack<'a>>,
}

impl<'a> Matmul<'a> {
    /// With no bias and no residual add, and SwiGLU if the matrix is gated.
    pub fn new(rows: Rows, input: &'a Buffer, norm: Option<Norm>, output: &'a Buffer) -> Self {
        Self { rows, input, norm, bias: None, glu: Glu::SwiGlu, residual: false, output, stack: None }
    }
}

/// What a matrix of stacked experts needs as well: see `expert_tiles.wgsl`.
pub(super) struct Stack<'a> {
    pub op: &'a graph::Experts,
    pub routes: &'a Buffer,
    /// Where `gemm`'s routes start.
    pub gemm_list: usize,
    pub pairs_per_input: usize,
}

/// A matmul kernel, and the steps that it serves.
struct Regime {
    kernel: Kernel,
    heights: RangeInclusive<usize>,
    /// A workgroup's tile.
    rows: usize,
    n_tiles: usize,
}

impl Lowering<'_> {
    pub(super) fn linear(&mut self, op: &graph::Linear) -> Result<()> {
        let &graph::Linear { input, norm, weight, bias, glu, residual, output } = op;
        let plain = Matmul::new(self.graph.values[input.0].rows, self.value(input), norm, self.value(output));
        self.matmul(self.matrix(weight)?.0, &Matmul { bias, glu, residual, ..plain })
    }

    fn regimes(&self, matrix: &Matrix, op: &Matmul<'_>) -> [Regime; 3] {
        let variant = self.target.variant;
        let variant = Variant { dot4: variant.dot4 && matches!(matrix.format, Format::Quantized(_)), ..variant };
        let is_routed = op.stack.is_some();
        let shader =
            |module| matrix.shader(module).in_variant(variant).routed(is_routed).with("NORMED", op.norm.is_some());
        let gemv = |rows: usize, heights| Regime {
            kernel: Kernel::new(shader(Module::Gemv).with("ROWS", rows), "gemv"),
            heights,
            rows,
            n_tiles: GEMV_N_TILES,
        };
        let tiles_across = (matrix.pieces[0].0.n_tiles as usize).div_ceil(GEMM_N_TILES);
        let too_few_rows = (self.target.enough_tiles.div_ceil(tiles_across) - 1) * GEMM_ROWS;
        let gemv_rows = too_few_rows.clamp(MIN_GEMV_ROWS, MAX_GEMV_ROWS);
        // In a tall step both kernels run on a stack, and each expert goes to one by how many rows it has.
        let [tallest_gemv, below_gemm] = if is_routed { [usize::MAX, MIN_GEMV_ROWS] } else { [gemv_rows; 2] };
        let kernel = Kernel::new(shader(Module::Gemm), "gemm");
        let gemm = Regime { kernel, heights: below_gemm + 1..=usize::MAX, rows: GEMM_ROWS, n_tiles: GEMM_N_TILES };
        [gemv(1, 1..=1), gemv(GEMV_ROWS, 2..=tallest_gemv), gemm]
    }

    pub(super) fn matmul(&mut self, matrix: &Matrix, op: &Matmul<'_>) -> Result<()> {
        let tallest = self.limits.height(op.rows);
        for regime in self.regimes(matrix, op).iter().filter(|regime| *regime.heights.start() <= tallest) {
            for (layout, weights) in &matrix.pieces {
                self.multiply(regime, matrix.format, *layout, weights, op)?;
            }
        }
        Ok(())
    }

    /// Pushes one kernel's launch for one buffer of a matrix.
    fn multiply(
        &mut self,
        regime: &Regime,
        format: Format,
        matrix: Layout,
        weights: &Buffer,
        op: &Matmul<'_>,
    ) -> Result<()> {
        let mut parameters = Linear {
            matrix,
            height: (op.rows == Rows::Outputs).into(),
            epsilon: op.norm.map_or(0.0, |norm| norm.epsilon),
            biased: op.bias.is_some().into(),
            residual: op.residual.into(),
            glu: op.glu.coefficients(),
            ..Linear::default()
        };
        let rows = op.rows;
        let heights = regime.heights.clone();
        let work = 16 * u64::from(matrix.n_tiles) * u64::from(matrix.inputs);
        let subject = |width| format!("{format}, {} → {width}", matrix.inputs);
        let Some(stack) = &op.stack else {
            let across = (matrix.n_tiles as usize).div_ceil(regime.n_tiles);
            let grid = Grid::Rows { rows, each: regime.rows, heights, across };
            self.push_costly(self.of_matmul(regime, &parameters, weights, op)?, grid, work, subject(matrix.width));
            return Ok(());
        };

        let is_gemm = regime.rows == GEMM_ROWS;
        parameters.matrix.width /= stack.op.experts as u32;
        parameters.expert_n_tiles = parameters.matrix.width / matrix.n_tile_width();
        parameters.list = if is_gemm { stack.gemm_list as u32 } else { 0 };
        parameters.pairs_per_input = stack.pairs_per_input as u32;
        let launch = self.of_matmul(regime, &parameters, weights, op)?.reads(stack.routes);
        let across = (parameters.expert_n_tiles as usize).div_ceil(regime.n_tiles);
        let grid = Grid::Routes { rows, routes: Routes::of(stack.op)[usize::from(is_gemm)], heights, across };
        // `gemv` runs in every step, so it answers for the work of both.
        let work = if is_gemm { 0 } else { work * stack.op.top_k as u64 / stack.op.experts as u64 };
        self.push_costly(launch, grid, work, format!("of experts, {}", subject(parameters.matrix.width)));
        Ok(())
    }

    /// A launch with the bindings of `matmul.wgsl`.
    fn of_matmul(&self, regime: &Regime, parameters: &Linear, weights: &Buffer, op: &Matmul<'_>) -> Result<Launch> {
        Ok(self
            .launch(regime.kernel.clone(), parameters)
            .reads(weights)
            .reads(op.input)
            .reads(self.gains(op.norm)?)
            .reads(self.vector(op.bias)?)
            .writes(op.output))
    }
}
