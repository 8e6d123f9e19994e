//! Launches of `delta_recurrent.wgsl` and `delta_chunked.wgsl`.

use halfbyte_core::Result;
use halfbyte_core::graph::{DeltaNet, Rows, StateShape};
use halfbyte_shaders::wgsl::{Module, Shader};

use super::Lowering;
use crate::kernels::{Kernel, Launch};
use crate::schedule::{Grid, When};
use crate::states::BAND_ROWS;

/// The values of a head that a workgroup of `delta_scan` owns.
const SLICE_VALUES: usize = 16;

impl Lowering<'_> {
    pub(super) fn delta_net(&mut self, op: &DeltaNet) -> Result<()> {
        let shape = self.graph.states[op.state.0];
        let heads = shape.value_heads;
        self.push(self.of_delta_net(op, Module::DeltaRecurrent, "delta_recurrent")?, Grid::RecurrentSpans(heads));

        let [prepared, ..] = &self.workspace.scratch;
        let bands = || Grid::Rows { rows: Rows::Tokens, each: BAND_ROWS, heights: 1..=usize::MAX, across: heads };
        // Each number of the state is multiplied by a key, by a query, and in its update.
        let scan_work = 3 * shape.key_dim * shape.value_width();
        let stages = [
            ("delta_prepare", bands(), 0),
            ("delta_scan", Grid::ChunkedSpans(shape.value_width() / SLICE_VALUES), scan_work),
            ("delta_norm", bands(), 0),
        ];
        self.only(When::Chunked, |lowering| {
            for (entry, grid, work) in stages {
                let launch = lowering.of_delta_net(op, Module::DeltaChunked, entry)?.writes(prepared);
                lowering.push_costly(launch, grid, work as u64, String::new());
            }
            Ok(())
        })
    }

    /// A launch with the bindings of `delta_net.wgsl`.
    fn of_delta_net(&self, op: &DeltaNet, module: Module, entry: &'static str) -> Result<Launch> {
        let StateShape { key_heads, value_heads, key_dim, value_dim } = self.graph.states[op.state.0];
        let shader = Shader::new(module)
            .with("KEY_HEADS", key_heads)
            .with("VALUE_HEADS", value_heads)
            .with("KEY_DIM", key_dim)
            .with("VALUE_DIM", value_dim);
        Ok(self
            .launch(Kernel::new(shader, entry), &op.norm.epsilon)
            .reads_uniform(self.vector(Some(op.a_log))?)
            .reads_uniform(self.vector(Some(op.dt_bias))?)
            .reads(self.value(op.qkvz))
            .reads(self.value(op.gates))
            .reads(self.vector(Some(op.convolution))?)
            .reads(self.gains(Some(op.norm))?)
            .writes(&self.workspace.states[op.state.0])
            .writes(self.value(op.output)))
    }
}
