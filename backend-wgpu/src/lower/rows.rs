//! Launches of the kernels whose workgroups take a row each.

use halfbyte_core::Result;
use halfbyte_core::gpu::MapOperands;
use halfbyte_core::graph::{self, Function, Rows, ValueId};
use halfbyte_core::weights::WeightId;
use halfbyte_shaders::wgsl::{Module, Shader};

use super::{Command, Lowering};
use crate::kernels::Kernel;
use crate::schedule::{Grid, When};
use crate::weight::Layout;

halfbyte_core::plain_structs! {
    Embed { table: Layout; scale: f32 }
    Map { glu: [f32; 2]; function, input_width, output_width, gathers, skip, column: u32; epsilon: f32 }
}

impl Lowering<'_> {
    pub(super) fn embed(&mut self, table: WeightId, scale: f32, output: ValueId) -> Result<()> {
        let (table, _) = self.matrix(table)?;
        for (layout, weights) in &table.pieces {
            let parameters = Embed { table: *layout, scale };
            let launch = self.launch(Kernel::new(table.shader(Module::Embed), "embed"), &parameters).reads(weights);
            self.push(launch.reads(&self.workspace.tokens).writes(self.value(output)), Grid::per_row(Rows::Tokens, 1));
        }
        Ok(())
    }

    pub(super) fn gather(&mut self, input: ValueId, output: ValueId) {
        let launch =
            self.launch(Kernel::new(Shader::new(Module::Gather), "gather"), &(self.graph.values[input.0].width as u32));
        self.push(launch.reads(self.value(input)).writes(self.value(output)), Grid::per_row(Rows::Outputs, 1));
    }

    pub(super) fn add_feed(&mut self, port: usize, scratch: ValueId, output: ValueId) -> Result<()> {
        self.command(Command::Clear(scratch));
        self.command(Command::Feed(port, scratch));
        let add = graph::Map { input: scratch, function: Function::Add { gains: None }, output };
        self.only(When::Fed, |lowering| lowering.map(&add))
    }

    pub(super) fn map(&mut self, op: &graph::Map) -> Result<()> {
        let MapOperands { function, vectors: [gains, bias], epsilon, glu, skip, column } = op.function.into();
        let input = self.graph.values[op.input.0];
        let output = self.graph.values[op.output.0];
        let parameters = Map {
            glu,
            function,
            input_width: input.width as u32,
            output_width: output.width as u32,
            gathers: (input.rows != output.rows).into(),
            skip,
            column,
            epsilon,
        };
        let launch = self
            .launch(Kernel::new(Shader::new(Module::Map), "map"), &parameters)
            .reads(self.value(op.input))
            .reads(self.vector(gains)?)
            .reads(self.vector(bias)?)
            .writes(self.value(op.output));
        self.push(launch, Grid::per_row(output.rows, 1));
        Ok(())
    }
}
