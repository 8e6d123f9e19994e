//! Every `Lora` op's updates, as the one table that `lora.wgsl` reads.

use halfbyte_core::graph::{Graph, Lora, LowRank, Op};

/// The rows of a run, which share an adapter.
const RUN_ROWS: usize = 4;
/// The ranks that a workgroup of `lora_shrink` owns.
pub const WORKGROUP_RANKS: usize = 4;

halfbyte_core::plain_structs! {
    pub Update { first_rank, end_rank, first_column, columns: u32; scale: f32 }
    pub Adapter { first_rank, end_rank: u32; updates: [Update; Lora::MAX_UPDATES] }
}

/// By op, and then by adapter.
pub fn table(graph: &Graph) -> Vec<Adapter> {
    let mut table = Vec::new();
    for op in &graph.ops {
        if let Op::Lora(op) = op {
            table.extend(op.updates.iter().map(|updates| adapter(updates)));
        }
    }
    table
}

fn adapter(updates: &[LowRank]) -> Adapter {
    let first_rank = updates.iter().map(|update| update.ranks.start as u32).min().unwrap_or(0);
    let mut adapter = Adapter { first_rank, end_rank: first_rank, ..Adapter::default() };
    for (entry, LowRank { ranks, columns, scale }) in adapter.updates.iter_mut().zip(updates) {
        adapter.end_rank += ranks.len() as u32;
        *entry = Update {
            first_rank: ranks.start as u32,
            end_rank: ranks.end as u32,
            first_column: columns.start as u32,
            columns: columns.len() as u32,
            scale: *scale,
        };
    }
    adapter
}

/// The most ranks that one adapter has in an op, in whole workgroups.
pub fn max_ranks(op: &Lora) -> usize {
    let ranks = op.updates.iter().map(|updates| updates.iter().map(|update| update.ranks.len()).sum::<usize>());
    ranks.max().unwrap_or(0).next_multiple_of(WORKGROUP_RANKS)
}

/// What `lora_shrink` leaves for `lora_expand`. Any row may start a run.
pub fn shrunk_bytes(op: &Lora, height: usize) -> usize {
    height * max_ranks(op) * RUN_ROWS * size_of::<f32>()
}
