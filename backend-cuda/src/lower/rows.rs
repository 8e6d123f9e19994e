//! Launches of `rows.cu`, whose blocks take a row each.

use halfbyte_core::gpu::MapOperands;
use halfbyte_core::graph::{self, ValueId};
use halfbyte_core::weights::{Format, Role};
use halfbyte_core::{Error, Result};

use super::{Command, Lowering};
use crate::parameters::{Matrix, Norm, Rows, float_kind};
use crate::weight::{Weight, table_stride};

const ROW_THREADS: usize = 256;

halfbyte_core::plain_structs! {
    Embed { table: Matrix; output: Rows; places, tokens: u64; kind, is_head: u32; scale: f32; stride: u32 }
    pub(super) Move { input, output: Rows; norm: Norm; places: u64 }
    Map { input, output: Rows; norm: Norm; bias, places: u64; function, skip, column, unused: u32; glu: [f32; 2] }
}

impl Lowering<'_> {
    pub(super) fn per_row(
        &self,
        kernel: &'static str,
        [rows, slices]: [usize; 2],
        op: &impl bytemuck::Pod,
    ) -> Result<Command> {
        self.launch(("rows", kernel), [rows, slices, 1], (ROW_THREADS, 0), op)
    }

    pub(super) fn embed(&self, table: &Weight, scale: f32, output: ValueId) -> Result<Command> {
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
            scale,
            stride: table_stride(&table.spec) as u32,
        };
        self.per_row("embed", [self.shape.rows, op.output.padded().div_ceil(ROW_THREADS)], &op)
    }

    pub(super) fn gather(&self, input: ValueId, output: ValueId) -> Result<Command> {
        let op =
            Move { input: self.rows(input), output: self.rows(output), norm: Norm::default(), places: self.places() };
        self.per_row("gather", [self.shape.output_rows, 1], &op)
    }

    pub(super) fn map(&self, op: &graph::Map) -> Result<Command> {
        let MapOperands { function, vectors: [gains, bias], epsilon, glu, skip, column } = op.function.into();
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
            glu,
        };
        let rows = self.height(op.output);
        let to_fill_card = self.gpu.card.multiprocessors.div_ceil(rows);
        self.per_row("map", [rows, parameters.output.padded().div_ceil(ROW_THREADS).min(to_fill_card)], &parameters)
    }
}
