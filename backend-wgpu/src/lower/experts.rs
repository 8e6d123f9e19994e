//! Launches of `experts.wgsl`, and of the matmuls between them.

use halfbyte_core::Result;
use halfbyte_core::graph::{self, Rows, Value};
use halfbyte_shaders::wgsl::{Module, Shader};

use super::Lowering;
use super::matmul::{Matmul, Stack};
use crate::kernels::Kernel;
use crate::routes::{MIN_GEMV_ROWS, Routes};
use crate::schedule::Grid;

/// The numbers of a row that a workgroup of `mix_results` owns.
const MIXED_COLUMNS: usize = 1024;

halfbyte_core::plain_structs! {
    Experts { height, experts, top_k, renormalizes, has_shared, residual, quads, max_gemv_pairs, gemm_list: u32 }
}

impl Lowering<'_> {
    pub(super) fn experts(&mut self, op: &graph::Experts) -> Result<()> {
        let workspace = self.workspace;
        let [results, channels, choices, routes] = &workspace.scratch;
        let Value { rows, width } = self.graph.values[op.input.0];
        let [gemv_routes, _] = Routes::of(op);
        let gemm_list = gemv_routes.words(self.limits.height(rows));
        let parameters = Experts {
            height: (rows == Rows::Outputs).into(),
            experts: op.experts as u32,
            top_k: op.top_k as u32,
            renormalizes: op.renormalizes.into(),
            has_shared: op.shared.is_some().into(),
            residual: op.residual.into(),
            quads: width as u32 / 4,
            max_gemv_pairs: MIN_GEMV_ROWS as u32,
            gemm_list: gemm_list as u32,
        };
        let [route, group, mix] = ["route", "group", "mix_results"].map(|entry| {
            self.launch(Kernel::new(Shader::new(Module::Experts), entry), &parameters)
                .reads(self.value(op.router_logits))
                .reads(results)
                .writes(choices)
                .writes(routes)
                .reads(op.shared.map_or(&workspace.nothing, |shared| self.value(shared)))
                .writes(self.value(op.output))
        });
        let stack = |pairs_per_input| Some(Stack { op, routes, gemm_list, pairs_per_input });
        let gate_up =
            Matmul { stack: stack(op.top_k), ..Matmul::new(rows, self.value(op.input), Some(op.norm), channels) };
        let down = Matmul { stack: stack(1), ..Matmul::new(rows, channels, None, results) };

        self.push(route, Grid::per_row(rows, 1));
        self.push(group, Grid::Rows { rows, each: usize::MAX, heights: 2..=usize::MAX, across: 1 });
        self.matmul(self.matrix(op.gate_up)?.0, &gate_up)?;
        self.matmul(self.matrix(op.down)?.0, &down)?;
        self.push(mix, Grid::per_row(rows, width.div_ceil(MIXED_COLUMNS)));
        Ok(())
    }
}
