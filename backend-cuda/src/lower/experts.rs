//! Launches of `experts_gemv.cu` for a few rows, and of `experts.cu` and `experts_gemm.cu` for more.

use halfbyte_core::Result;
use halfbyte_core::graph::{self, Glu};

use super::matmul::{Linear, module};
use super::stream_k::Tile;
use super::{Command, Lowering};
use crate::encoder::height_offset;
use crate::mixture::{LARGE_GROUPS, Mixture, Parts, SMALL_GROUPS};
use crate::parameters::{Matrix, N_TILE, Norm, Rows};

// These follow the kernels.
const THREADS: usize = 256;
/// With more rows than this for the average expert, many would need two small groups.
const MAX_MEAN_ROWS_OF_SMALL_GROUPS: usize = 24;

halfbyte_core::plain_structs! {
    Router { logits: Rows; live_rows: u64; experts, top_k, renormalizes, unused: u32 }
    Experts { linear: Linear; router: Router; norm: Norm; shared: Rows }
    Routes { assignments, starts: u64 }
    Route { router: Router; routes: Routes; input, normed: Rows; norm: Norm; counts, lists, groups: u64; max_groups, group_rows: u32 }
    Grouped { linear: Linear; groups, lists: u64 }
    Combine { router: Router; routes: Routes; results, shared, output: Rows; residual, unused: u32 }
}

/// The first expert's part of a stacked matrix.
fn first_expert(stacked: Matrix, experts: usize) -> Matrix {
    Matrix { width: stacked.width / experts as u32, n_tiles: stacked.n_tiles / experts as u32, ..stacked }
}

/// One op, as either way of running it takes it.
struct Operands {
    mixture: Mixture,
    parts: Parts,
    /// From the op's input to the activations.
    up: Linear,
    /// From those to the op's output.
    down: Linear,
    router: Router,
    norm: Norm,
    shared: Rows,
}

impl Lowering<'_> {
    pub(super) fn experts(&self, op: &graph::Experts) -> Result<Vec<Command>> {
        let operands = self.expert_operands(op)?;
        self.experts_by_gemv(&operands)?.map_or_else(|| self.experts_by_gemm(&operands), Ok)
    }

    fn expert_operands(&self, op: &graph::Experts) -> Result<Operands> {
        let down = self.weight(op.down)?;
        let mixture = Mixture::of(self.graph, op, &down.spec);
        let parts = mixture.parts(self.workspace.scratch.experts[&mixture].address(), self.workspace.max_rows);
        let activations = Rows { data: parts.activations, width: mixture.channels as u32, is_half: 1 };
        let blank = Linear { rows: self.height(op.input) as u32, glu: Glu::SwiGlu.coefficients(), ..Linear::default() };
        Ok(Operands {
            mixture,
            parts,
            up: Linear {
                matrix: first_expert(self.weight(op.gate_up)?.matrix(), op.experts),
                input: self.rows(op.input),
                output: activations,
                ..blank
            },
            down: Linear {
                matrix: first_expert(down.matrix(), op.experts),
                input: activations,
                output: self.rows(op.output),
                residual: op.residual.into(),
                ..blank
            },
            router: Router {
                logits: self.rows(op.router_logits),
                live_rows: self.table(height_offset(self.shape, self.graph.values[op.input.0].rows)),
                experts: op.experts as u32,
                top_k: op.top_k as u32,
                renormalizes: op.renormalizes.into(),
                unused: 0,
            },
            norm: self.norm(Some(op.norm))?,
            shared: op.shared.map(|shared| self.rows(shared)).unwrap_or_default(),
        })
    }

    /// `None` if there are too many rows, for the kernels or for their shared memory.
    fn experts_by_gemv(&self, operands: &Operands) -> Result<Option<Vec<Command>>> {
        let &Operands { mixture, up, down, router, norm, shared, .. } = operands;
        let side_by_side = Rows { width: (mixture.top_k * down.input.padded()) as u32, ..down.input };
        let launches = [
            ("experts_up", up, mixture.top_k * up.matrix.n_tiles as usize),
            ("experts_down", Linear { input: side_by_side, ..down }, mixture.hidden / N_TILE),
        ];
        let launches = launches.into_iter().map(|(kernel, linear, n_tiles)| {
            let module = module("experts_gemv", &linear.matrix);
            self.gemv((&module, kernel), &linear, n_tiles, &Experts { linear, router, norm, shared })
        });
        launches.collect()
    }

    fn experts_by_gemm(&self, operands: &Operands) -> Result<Vec<Command>> {
        let &Operands { mixture, ref parts, up, down, router, norm, shared } = operands;
        let rows = up.rows as usize;
        let is_crowded = rows * mixture.top_k > MAX_MEAN_ROWS_OF_SMALL_GROUPS * mixture.experts;
        let (kernel, group_rows) =
            if is_crowded && LARGE_GROUPS.1 <= self.gpu.tuning.gemm_rows { LARGE_GROUPS } else { SMALL_GROUPS };
        let max_groups = mixture.max_groups(rows, group_rows);
        let routes = Routes { assignments: parts.assignments, starts: parts.starts };
        let normed = Rows { data: self.workspace.scratch.f16_input.address(), is_half: 1, ..up.input };
        let results = Rows { data: parts.results, ..down.output };

        let route = Route {
            router,
            routes,
            input: up.input,
            normed,
            norm,
            counts: parts.counts,
            lists: parts.lists,
            groups: parts.groups,
            max_groups: max_groups as u32,
            group_rows: group_rows as u32,
        };
        let gemm = |linear: Linear, lists| {
            let tile = Tile::widest(&linear.matrix, self.gpu.card.target, kernel, group_rows);
            self.launch_matmul(
                (&module("experts_gemm", &linear.matrix), kernel),
                [tile.across(&linear.matrix), max_groups, 1],
                (tile.threads, tile.shared_bytes),
                &linear,
                &Grouped { linear, groups: parts.groups, lists },
            )
        };
        let combine =
            Combine { router, routes, results, shared, output: down.output, residual: down.residual, unused: 0 };
        let slices = mixture.hidden.div_ceil(4 * THREADS);
        Ok(vec![
            self.launch(("experts", "experts_route"), [rows, 1, 1], (THREADS, 0), &route)?,
            gemm(Linear { input: normed, ..up }, parts.lists)?,
            gemm(Linear { output: results, ..down }, 0)?,
            self.launch(("experts", "experts_combine"), [rows, slices, 1], (THREADS, 0), &combine)?,
        ])
    }
}
