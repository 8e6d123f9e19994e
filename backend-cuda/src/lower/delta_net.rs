//! Launches of `delta_net.cu`.

use halfbyte_core::Result;
use halfbyte_core::graph::{self, Graph, StateShape};

use super::{Command, Lowering};
use crate::chunks::CHUNK_ROWS;
use crate::parameters::{Norm, Rows};

// These follow the kernels.
const THREADS: usize = 256;
const MAX_VALUE_DIM: usize = 128;

halfbyte_core::plain_structs! {
    DeltaNet {
        qkvz, gates, output: Rows; norm: Norm; convolution, a_log, dt_bias, slots, leases: u64;
        key_heads, value_heads, value_dim, group: u32
    }
    Recurrent { op: DeltaNet; spans, arrivals: u64 }
    Chunked { op: DeltaNet; chunks, first_chunks, prepared: u64; rows, unused: u32 }
}

/// Of one row and value head: `Prepared` in `delta_chunked.cuh`.
fn prepared_bytes(shape: &StateShape) -> usize {
    (2 * shape.key_dim + MAX_VALUE_DIM + 2 * CHUNK_ROWS) * size_of::<half::f16>() + 4 * size_of::<f32>()
}

/// For steps of up to `rows` rows: what the chunked kernels pass on, and the recurrent one's counts.
pub fn scratch_bytes(graph: &Graph, rows: usize) -> [usize; 2] {
    let most = |of_row: fn(&StateShape) -> usize| rows * graph.states.iter().map(of_row).max().unwrap_or(0);
    [most(|shape| shape.value_heads * prepared_bytes(shape)), most(|shape| shape.key_heads * size_of::<u32>())]
}

impl Lowering<'_> {
    pub(super) fn delta_net(&self, op: &graph::DeltaNet) -> Result<Vec<Command>> {
        let shape = &self.graph.states[op.state.0];
        let module = format!("delta_net_{}", shape.key_dim);
        let scratch = &self.workspace.scratch;
        let op = DeltaNet {
            qkvz: self.rows(op.qkvz),
            gates: self.rows(op.gates),
            output: self.rows(op.output),
            norm: self.norm(Some(op.norm))?,
            convolution: self.weight(op.convolution)?.address(),
            a_log: self.weight(op.a_log)?.address(),
            dt_bias: self.weight(op.dt_bias)?.address(),
            slots: self.workspace.states[op.state.0].address(),
            leases: self.table(self.shape.leases_offset()),
            key_heads: shape.key_heads as u32,
            value_heads: shape.value_heads as u32,
            value_dim: shape.value_dim as u32,
            group: (shape.value_heads / shape.key_heads) as u32,
        };
        let grid = |for_each_head| [shape.value_heads, for_each_head, 1];

        let mut commands = Vec::new();
        if self.shape.chunked_spans > 0 {
            let chunked = Chunked {
                op,
                chunks: self.table(self.chunks.offset),
                first_chunks: self.table(self.chunks.firsts_offset),
                prepared: scratch.prepared_rows.address(),
                rows: self.shape.rows as u32,
                unused: 0,
            };
            let stages = if self.gpu.card.target < 80 { 1 } else { 2 };
            let scan_bytes = CHUNK_ROWS * (stages * prepared_bytes(shape) + (MAX_VALUE_DIM + 4) * size_of::<f32>());
            commands.extend([
                self.launch((&module, "delta_prepare"), grid(self.chunks.count), (THREADS, 0), &chunked)?,
                self.launch((&module, "delta_scan"), grid(self.shape.chunked_spans), (THREADS, scan_bytes), &chunked)?,
            ]);
        }
        if self.shape.recurrent_spans > 0 {
            let spans = self.table(self.shape.spans_offset());
            let recurrent = Recurrent { op, spans, arrivals: scratch.recurrent_arrivals.address() };
            let grid = grid(self.shape.recurrent_spans);
            commands.push(self.launch((&module, "delta_recurrent"), grid, (THREADS, 0), &recurrent)?);
        }
        Ok(commands)
    }
}
