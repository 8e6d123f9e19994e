//! Which values a graph's ops name.

use crate::graph::{Graph, Op, ValueId};

/// For each value, whether an op needs it in memory. Rotated queries may reach attention by another way.
pub fn stored_values(graph: &Graph) -> Vec<bool> {
    let mut is_stored = vec![false; graph.values.len()];
    for op in &graph.ops {
        let named = match op {
            Op::Rope(op) => [op.qkv; 2],
            Op::Attention(op) => [op.output; 2],
            _ => values_of(op),
        };
        for value in named {
            is_stored[value.0] = true;
        }
    }
    is_stored
}

/// The value that an op reads and the one that it writes, or the same one twice.
pub fn values_of(op: &Op) -> [ValueId; 2] {
    match *op {
        Op::Embed { output, .. } | Op::Feed { output, .. } | Op::AllReduce(output) | Op::Tap(output) => [output; 2],
        Op::Linear(ref op) => [op.input, op.output],
        Op::Map(ref op) => [op.input, op.output],
        Op::Rope(ref op) => [op.qkv, op.queries],
        Op::Attention(ref op) => [op.queries, op.output],
        Op::Gather { input, output } => [input, output],
        Op::Sample(ref op) => [op.input; 2],
    }
}
