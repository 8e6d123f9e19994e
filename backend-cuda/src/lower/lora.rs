//! Launches of `lora.cu`.

use halfbyte_core::graph::{self, Graph, LowRank};
use halfbyte_core::weights::{Float, Format, Role, WeightId};
use halfbyte_core::{Error, Result};

use super::{Command, Lowering};
use crate::parameters::{K_BLOCK, Norm, Rows};
use crate::weight::table_stride;

// These follow `lora.cu`.
const THREADS: usize = 256;
const TILE_ROWS: usize = 16;
const TILE_RANKS: usize = 16;
/// A k-block for each warp.
const SLICE_INPUTS: usize = THREADS / 32 * K_BLOCK;

halfbyte_core::plain_structs! {
    Table { numbers, stride: u64 }
    Lora {
        input, output: Rows; norm: Norm; a, b: Table; adapters, leases, places, parts: u64;
        adapter_count, rows, slices, ranks: u32
    }
}

/// The largest sum over one adapter's updates.
fn most(op: &graph::Lora, of_update: impl Fn(&LowRank) -> usize) -> usize {
    op.updates.iter().map(|updates| updates.iter().map(&of_update).sum()).max().unwrap_or(0)
}

fn most_ranks(op: &graph::Lora) -> usize {
    most(op, |update| update.ranks.len())
}

fn slices(graph: &Graph, op: &graph::Lora) -> usize {
    graph.values[op.input.0].width.div_ceil(SLICE_INPUTS)
}

/// What the first kernel passes on to the second, for `rows` rows.
pub fn scratch_bytes(graph: &Graph, op: &graph::Lora, rows: usize) -> usize {
    rows * slices(graph, op) * (most_ranks(op) + 1) * size_of::<f32>()
}

impl Lowering<'_> {
    /// The launches for `op`, which is the graph's number `index`.
    pub(super) fn lora(&self, index: usize, op: &graph::Lora) -> Result<Vec<Command>> {
        let ranks = most_ranks(op);
        let column_blocks = most(op, |update| update.columns.len().div_ceil(THREADS));
        if ranks == 0 || column_blocks == 0 {
            return Ok(Vec::new());
        }
        let rows = self.height(op.input);
        let slices = slices(self.graph, op);
        let lora = Lora {
            input: self.rows(op.input),
            output: self.rows(op.output),
            norm: self.norm(op.norm)?,
            a: self.lora_table(op.a)?,
            b: self.lora_table(op.b)?,
            adapters: self.workspace.adapters[&index].address(),
            leases: self.table(self.shape.leases_offset()),
            places: if self.graph.values[op.input.0].rows == graph::Rows::Outputs { self.places() } else { 0 },
            parts: self.workspace.scratch.lora_parts.address(),
            adapter_count: op.updates.len() as u32,
            rows: rows as u32,
            slices: slices as u32,
            ranks: ranks as u32,
        };
        let launch = |kernel, blocks| {
            let grid = [rows.div_ceil(TILE_ROWS), blocks, op.updates.len().min(rows).min(TILE_ROWS)];
            self.launch(("lora", kernel), grid, (THREADS, 0), &lora)
        };
        Ok(vec![launch("lora_shrink", slices * ranks.div_ceil(TILE_RANKS))?, launch("lora_expand", column_blocks)?])
    }

    fn lora_table(&self, id: WeightId) -> Result<Table> {
        let table = self.weight(id)?;
        if table.spec.role != Role::Table || table.spec.format != Format::Dense(Float::F16) {
            return Err(Error::Backend("an adapter's weights must be f16 tables".into()));
        }
        Ok(Table { numbers: table.address(), stride: table_stride(&table.spec) as u64 })
    }
}
