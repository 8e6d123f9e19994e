//! Launches of `gemv.wgsl` and `gemm.wgsl`.

use std::ops::RangeInclusive;

use halfbyte_core::Result;
use halfbyte_core::graph::{self, Glu, Norm, Rows, ValueId};
use halfbyte_core::weights::{Format, WeightId};
use halfbyte_shaders::wgsl::{Module, Variant};

use super::Lowering;
use crate::gpu::Buffer;
use crate::kernels::Kernel;
use crate::schedule::Grid;
use crate::weight::{Layout, Matrix};

const GEMV_N_TILES: usize = 2;
const GEMM_ROWS: usize = 64;
const GEMM_N_TILES: usize = 4;
/// `gemv` reads the weights from the cache again for each four rows. Up to here, that beats a tile which is mostly empty.
const MIN_GEMV_ROWS: usize = 16;
/// Beyond this it is too many times, however few tiles a narrow matrix has.
const MAX_GEMV_ROWS: usize = 3 * GEMM_ROWS;

halfbyte_core::plain_structs! {
    Linear { matrix: Layout; height: u32; epsilon: f32; biased, residual: u32; glu: [f32; 2] }
}

/// A matmul's operands, apart from its matrix.
pub(super) struct Matmul<'a> {
    pub input: ValueId,
    pub norm: Option<Norm>,
    pub bias: Option<WeightId>,
    pub glu: Glu,
    pub residual: bool,
    pub output: &'a Buffer,
}

impl<'a> Matmul<'a> {
    /// With no bias and no residual add, and SwiGLU if the matrix is gated.
    pub fn new(input: ValueId, norm: Option<Norm>, output: &'a Buffer) -> Self {
        Self { input, norm, bias: None, glu: Glu::SwiGlu, residual: false, output }
    }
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
        self.matmul(self.matrix(weight)?.0, &Matmul { input, norm, bias, glu, residual, output: self.value(output) })
    }

    fn regimes(&self, matrix: &Matrix, is_normed: bool) -> [Regime; 3] {
        let variant = self.target.variant;
        let variant = Variant { dot4: variant.dot4 && matches!(matrix.format, Format::Quantized(_)), ..variant };
        let shader = |module| matrix.shader(module).in_variant(variant).with("NORMED", is_normed);
        let gemv = |rows: usize, heights| Regime {
            kernel: Kernel::new(shader(Module::Gemv).with("ROWS", rows), "gemv"),
            heights,
            rows,
            n_tiles: GEMV_N_TILES,
        };
        let tiles_across = (matrix.pieces[0].0.n_tiles as usize).div_ceil(GEMM_N_TILES);
        let too_few_rows = (self.target.enough_tiles.div_ceil(tiles_across) - 1) * GEMM_ROWS;
        let gemv_rows = too_few_rows.clamp(MIN_GEMV_ROWS, MAX_GEMV_ROWS);
        let kernel = Kernel::new(shader(Module::Gemm), "gemm");
        let gemm = Regime { kernel, heights: gemv_rows + 1..=usize::MAX, rows: GEMM_ROWS, n_tiles: GEMM_N_TILES };
        [gemv(1, 1..=1), gemv(4, 2..=gemv_rows), gemm]
    }

    pub(super) fn matmul(&mut self, matrix: &Matrix, op: &Matmul<'_>) -> Result<()> {
        let rows = self.graph.values[op.input.0].rows;
        let tallest = if rows == Rows::Tokens { self.limits.rows } else { self.limits.output_rows };
        let regimes = self.regimes(matrix, op.norm.is_some());
        for regime in regimes.iter().filter(|regime| *regime.heights.start() <= tallest) {
            for (layout, weights) in &matrix.pieces {
                let parameters = Linear {
                    matrix: *layout,
                    height: (rows == Rows::Outputs).into(),
                    epsilon: op.norm.map_or(0.0, |norm| norm.epsilon),
                    biased: op.bias.is_some().into(),
                    residual: op.residual.into(),
                    glu: op.glu.coefficients(),
                };
                let launch = self
                    .launch(regime.kernel.clone(), &parameters)
                    .reads(weights)
                    .reads(self.value(op.input))
                    .reads(self.gains(op.norm)?)
                    .reads(self.vector(op.bias)?)
                    .writes(op.output);
                let across = (layout.n_tiles as usize).div_ceil(regime.n_tiles);
                let grid = Grid::Rows { rows, each: regime.rows, heights: regime.heights.clone(), across };
                let subject = format!("{}, {} → {}", matrix.format, layout.inputs, layout.width);
                let work = 16 * u64::from(layout.n_tiles) * u64::from(layout.inputs);
                self.push_costly(launch, grid, work, subject);
            }
        }
        Ok(())
    }
}
