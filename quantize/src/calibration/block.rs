//! A layer's two blocks, the mixer and the MLP, as the quantizer sees any family's.

use std::ops::Range;

use halfbyte_core::graph::{Function, Graph, Linear, Map, Norm, Op};
use halfbyte_core::weights::WeightId;

/// Matrices read the residual stream through a norm, and a last one maps what comes of that back to the stream's width.
pub struct Block {
    pub ops: Range<usize>,
    /// Each reader with its own copy of the norm.
    pub readers: Vec<(Norm, WeightId)>,
    /// The out or down projection. Experts have one only if there is a shared expert.
    pub writer: Option<Linear>,
}

impl Block {
    /// The mixer and the MLP of a layer's graph.
    pub fn both(graph: &Graph) -> [Self; 2] {
        let ops = &graph.ops;
        let is_writer = |op: &Op| matches!(op, Op::Linear(Linear { norm: None, .. }));
        let is_post_norm = |op: &&Op| matches!(op, Op::Map(Map { function: Function::AddNormed(_), .. }));
        let after_writer = ops.iter().position(is_writer).map_or(0, |writer| writer + 1);
        let border = after_writer + ops[after_writer..].iter().take_while(is_post_norm).count();
        [0..border, border..ops.len()].map(|range| {
            let mut block = Self { ops: range.clone(), readers: Vec::new(), writer: None };
            for op in &ops[range] {
                match op {
                    Op::Linear(Linear { norm: Some(norm), weight, .. }) => block.readers.push((*norm, *weight)),
                    Op::Linear(writer) => block.writer = Some(writer.clone()),
                    Op::Experts(experts) => block.readers.push((experts.norm, experts.gate_up)),
                    _ => {}
                }
            }
            block
        })
    }

    pub fn norm(&self) -> Norm {
        self.readers[0].0
    }
}
