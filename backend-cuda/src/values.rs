//! What a graph's values need on the card: which are f16, and which may share memory.

use halfbyte_core::graph::{Function, Graph, Op, ValueId};
use halfbyte_core::step::Step;

/// A value that only goes into matmuls as it is would be rounded to f16 there anyway. Writing it so saves a kernel.
pub fn half_values(graph: &Graph) -> Vec<bool> {
    let mut is_half = vec![true; graph.values.len()];
    for value in graph.ops.iter().flat_map(f32_operands).chain(graph.carried.iter().copied()) {
        is_half[value.0] = false;
    }
    is_half
}

/// The values that an op's kernels take only in f32. They take its others in either type.
fn f32_operands(op: &Op) -> Vec<ValueId> {
    let operands = match op {
        Op::Linear(op) => [op.norm.and(Some(op.input)), op.residual.then_some(op.output)],
        Op::Lora(op) => [op.norm.and(Some(op.input)), Some(op.output)],
        Op::Map(op) => {
            let adds = matches!(op.function, Function::Add { .. } | Function::AddNormed(_));
            [Some(op.input), adds.then_some(op.output)]
        }
        Op::Attention(op) => [Some(op.queries), None],
        Op::DeltaNet(op) => [Some(op.qkvz), Some(op.gates)],
        Op::Gather { output, .. } => [Some(*output), None],
        Op::Embed { .. }
        | Op::Feed { .. }
        | Op::AddFeed { .. }
        | Op::Experts(_)
        | Op::Rope(_)
        | Op::Sample(_)
        | Op::AllReduce(_)
        | Op::Tap(_) => return op.values(),
    };
    operands.into_iter().flatten().collect()
}

/// Whether each row is the output row of the same number.
pub fn outputs_every_row(step: &Step) -> bool {
    step.output_rows.iter().map(|output_row| output_row.row).eq(0..step.tokens.len())
}

/// In such a step a gather changes nothing, so its output can be its input, which saves a launch. This gives each value
/// the one whose memory it then uses.
pub fn aliases(graph: &Graph, is_half: &[bool]) -> Vec<ValueId> {
    let mut aliases = Vec::from_iter((0..graph.values.len()).map(ValueId));
    for (index, op) in graph.ops.iter().enumerate() {
        let &Op::Gather { input, output } = op else { continue };
        let before = &graph.ops[..index];
        let after = &graph.ops[index + 1..];
        let lives_overlap = before.iter().any(|op| uses(op, output)) || after.iter().any(|op| uses(op, input));
        let takes_alias = |op: &Op| match op {
            // A feed names its buffer, not its address.
            Op::Feed { .. } | Op::AddFeed { .. } => false,
            _ => !is_half[input.0] || !f32_operands(op).contains(&output),
        };
        if !lives_overlap && after.iter().filter(|op| uses(op, output)).all(takes_alias) {
            aliases[output.0] = aliases[input.0];
        }
    }
    aliases
}

fn uses(op: &Op, value: ValueId) -> bool {
    op.values().contains(&value)
}

#[cfg(test)]
mod tests {
    use halfbyte_core::graph::Rows;

    use super::*;

    #[test]
    fn a_gather_is_kept_if_its_input_lives_on_or_its_output_must_be_widened() {
        let mut graph = Graph::default();
        let input = graph.value(Rows::Tokens, 8);
        let output = graph.value(Rows::Outputs, 8);
        let cases = [(output, false, input), (output, true, output), (input, false, output)];
        for (tapped, is_half, expected) in cases {
            graph.ops = vec![Op::Gather { input, output }, Op::Tap(tapped)];
            assert_eq!(aliases(&graph, &[is_half, false]), [input, expected]);
        }
    }
}
