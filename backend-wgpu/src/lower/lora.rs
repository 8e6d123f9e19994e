//! Launches of `lora.wgsl`.

use halfbyte_core::graph::{self, Rows};
use halfbyte_core::weights::WeightId;
use halfbyte_core::{Error, Result};
use halfbyte_shaders::wgsl::Module;

use super::Lowering;
use crate::gpu::Buffer;
use crate::kernels::Kernel;
use crate::schedule::{Grid, When};
use crate::updates::{WORKGROUP_RANKS, max_ranks};
use crate::weight::Layout;

/// The columns that a workgroup of `lora_expand` owns.
const WORKGROUP_COLUMNS: usize = 512;

halfbyte_core::plain_structs! {
    Lora { table: Layout; height, normed: u32; epsilon: f32; first_adapter, adapter_count, max_ranks, output_width: u32 }
}

impl Lowering<'_> {
    pub(super) fn lora(&mut self, op: &graph::Lora) -> Result<()> {
        let [shrunk, ..] = &self.workspace.scratch;
        let columns = op.updates.iter().flatten().map(|update| update.columns.len()).max().unwrap_or(0);
        let shrinking = max_ranks(op) / WORKGROUP_RANKS;
        let expanding = graph::Lora::MAX_UPDATES * columns.div_ceil(WORKGROUP_COLUMNS);
        self.only(When::Adapted, |lowering| {
            lowering.low_rank(op, "lora_shrink", op.a, [lowering.value(op.input), shrunk], shrinking)?;
            lowering.low_rank(op, "lora_expand", op.b, [shrunk, lowering.value(op.output)], expanding)
        })?;
        self.first_adapter += op.updates.len();
        Ok(())
    }

    fn low_rank(
        &mut self,
        op: &graph::Lora,
        entry: &'static str,
        table: WeightId,
        [input, output]: [&Buffer; 2],
        across: usize,
    ) -> Result<()> {
        let (table, _) = self.matrix(table)?;
        let [(layout, factors)] = &table.pieces[..] else {
            return Err(Error::Memory(
                "the adapters of one matrix exceed the GPU's largest buffer; load fewer adapters".into(),
            ));
        };
        let graph::Value { rows, width } = self.graph.values[op.output.0];
        let parameters = Lora {
            table: *layout,
            height: (rows == Rows::Outputs).into(),
            normed: op.norm.is_some().into(),
            epsilon: op.norm.map_or(0.0, |norm| norm.epsilon),
            first_adapter: self.first_adapter as u32,
            adapter_count: op.updates.len() as u32,
            max_ranks: max_ranks(op) as u32,
            output_width: width as u32,
        };
        let launch = self
            .launch(Kernel::new(table.shader(Module::Lora), entry), &parameters)
            .reads(factors)
            .reads(&self.workspace.updates)
            .reads(self.gains(op.norm)?)
            .reads(input)
            .writes(output);
        self.push_costly(
            launch,
            Grid::per_row(rows, across),
            max_ranks(op) as u64 * u64::from(layout.inputs),
            String::new(),
        );
        Ok(())
    }
}
