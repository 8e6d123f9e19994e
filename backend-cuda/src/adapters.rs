//! A `Lora` op's updates, as `lora.cu` looks them up.

use halfbyte_core::graph::{self, LowRank};

halfbyte_core::plain_structs! {
    pub Update { first_rank, ranks, first_column, columns: u32; scale: f32 }
    pub Adapter { first_rank, ranks: u32; updates: [Update; graph::Lora::MAX_UPDATES] }
}

pub fn table(op: &graph::Lora) -> Vec<Adapter> {
    let adapter = |updates: &Vec<LowRank>| {
        let first_rank = updates.first().map_or(0, |update| update.ranks.start);
        let entry = |LowRank { ranks, columns, scale }: &LowRank| Update {
            first_rank: (ranks.start - first_rank) as u32,
            ranks: ranks.len() as u32,
            first_column: columns.start as u32,
            columns: columns.len() as u32,
            scale: *scale,
        };
        Adapter {
            first_rank: first_rank as u32,
            ranks: updates.iter().map(|update| update.ranks.len() as u32).sum(),
            updates: std::array::from_fn(|index| updates.get(index).map(entry).unwrap_or_default()),
        }
    };
    op.updates.iter().map(adapter).collect()
}
