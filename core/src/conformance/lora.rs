//! Cases for `Lora`.

use super::case::{Case, Tolerance};
use super::rig::Rig;
use crate::graph::{AdapterId, Lora, LowRank, Op, Rows};
use crate::step::OutputRow;
use crate::weights::{Float, Format, Role};

/// Three adapters of a fused matmul: one of all its modules, one of none, and one of the last alone, at a high rank.
pub fn adapters(mut rig: Rig, rows: Rows, is_normed: bool) -> Case {
    let inputs = 200;
    let width = 430;
    let mut values = [inputs, width].map(|width| rig.any_input(width));
    if rows == Rows::Outputs {
        values = values.map(|value| rig.gather(value));
    }
    let [input, output] = values;
    let norm = is_normed.then(|| rig.norm(inputs).0);
    let update = |ranks, columns, scale| LowRank { ranks, columns, scale };
    let updates = vec![
        vec![update(0..8, 0..290, 2.0), update(8..11, 290..357, 0.5), update(11..27, 357..430, 1.0)],
        Vec::new(),
        vec![update(27..97, 357..430, 0.25)],
    ];
    let [a, b] = [inputs, 290].map(|width| rig.weight(Role::Table, Format::Dense(Float::F16), 97, width));
    rig.test(Op::Lora(Lora { input, norm, a, b, updates, output }));
    rig.graph.ops.push(Op::Tap(output));

    let steps = [
        ([0..1, 0..1, 0..1], [Some(2), None, Some(0)]),
        ([0..21, 0..3, 0..38], [Some(0), Some(1), Some(2)]),
        ([0..2, 0..1, 0..1], [None; 3]),
        ([0..5, 0..9, 0..1], [None, Some(0), Some(0)]),
    ];
    for (spans, adapters) in steps {
        let step = rig.step(&spans);
        let stride = step.tokens.len().div_ceil(8);
        step.output_rows = (0..step.tokens.len()).step_by(stride).map(OutputRow::greedy).collect();
        for (span, adapter) in step.spans.iter_mut().zip(adapters) {
            span.adapter = adapter.map(AdapterId);
        }
    }
    let name = format!("LoRA on {rows:?}{}", if is_normed { ", with a norm" } else { "" });
    Case { name, rig, width, tolerance: Tolerance::MATMUL }
}
