//! Which values a graph's ops name.

use crate::graph::{Graph, Op};

/// For each value, whether an op needs it in memory. Rotated queries may reach attention by another way.
pub fn stored_values(graph: &Graph) -> Vec<bool> {
    let mut is_stored = vec![false; graph.values.len()];
    for op in &graph.ops {
        let named = match op {
            Op::Rope(op) => vec![op.qkv],
            Op::Attention(op) => vec![op.output],
            _ => op.values(),
        };
        for value in named {
            is_stored[value.0] = true;
        }
    }
    is_stored
}
