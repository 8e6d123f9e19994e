//! Cases for `DeltaNet`.

use std::ops::Range;

use super::case::{Case, Tolerance};
use super::rig::{Rig, TOKENS};
use crate::graph::{DeltaNet, Norm, Op, StateShape};
use crate::step::{SlotId, StateLease};
use crate::weights::Role;

/// A span's positions, the slot that it reads, and the slot that it writes after each of some positions.
type Visit = (Range<usize>, Option<u32>, &'static [(usize, u32)]);

/// Every slot that a step writes is read by a later one.
const STEPS: &[&[Visit]] = &[
    // Prompts from nothing: one with snapshots at odd places, one shorter than the convolution, and one that keeps none.
    &[(0..75, None, &[(0, 0), (31, 1), (40, 2), (74, 3)]), (0..2, None, &[(1, 4)]), (0..9, None, &[])],
    // Decoding in place, beside two that go on from one snapshot.
    &[(75..76, Some(3), &[(75, 3)]), (32..33, Some(1), &[(32, 5)]), (32..82, Some(1), &[(81, 6)])],
    // A draft saves every row, the first in place.
    &[(76..80, Some(3), &[(76, 3), (77, 7), (78, 8), (79, 9)]), (2..3, Some(4), &[(2, 4)]), (1..4, Some(0), &[])],
    // A chunk goes on in place, and so does one whose snapshot takes the slot that it read.
    &[(78..79, Some(7), &[(78, 7)]), (82..122, Some(6), &[(121, 6)]), (41..61, Some(2), &[(42, 2), (60, 10)])],
    &[(77..78, Some(3), &[]), (79..80, Some(8), &[]), (80..81, Some(9), &[])],
    &[(3..4, Some(4), &[]), (33..34, Some(5), &[]), (122..123, Some(6), &[])],
    // A slot that was in use starts a new sequence.
    &[(43..44, Some(2), &[]), (61..62, Some(10), &[]), (0..1, None, &[(0, 3)])],
    &[(79..80, Some(7), &[]), (1..2, Some(3), &[])],
];

/// Its heads range from one that hardly forgets to one that forgets all within a token.
pub fn recurrence(mut rig: Rig, shape: StateShape) -> Case {
    let StateShape { key_heads, value_heads, key_dim, value_dim } = shape;
    let width = shape.value_width();
    let qkvz = rig.any_input(shape.channels() + width);
    let gates = rig.numbers(TOKENS * 2 * value_heads, -4.0, 4.0);
    let gates = rig.input(2 * value_heads, &gates);
    let vectors = [
        rig.numbers(shape.channels() * StateShape::TAPS, -1.0, 1.0),
        (0..value_heads).map(|head| 9.0 * head as f32 / (value_heads - 1) as f32 - 6.0).collect(),
        rig.numbers(value_heads, -1.0, 1.0),
    ];
    let [convolution, a_log, dt_bias] = vectors.map(|numbers| rig.weight_of(Role::Vector, 1, &numbers));
    let norm = Norm { epsilon: 1e-4, ..rig.norm(value_dim).0 };
    // The layer before it must keep to its own memory.
    for _ in 0..2 {
        let state = rig.graph.state(shape);
        let output = rig.any_input(width);
        rig.test(Op::DeltaNet(DeltaNet { qkvz, gates, convolution, a_log, dt_bias, norm, state, output }));
        rig.graph.ops.push(Op::Tap(output));
    }
    for visits in STEPS {
        let step = rig.step(&Vec::from_iter(visits.iter().map(|(positions, ..)| positions.clone())));
        for (span, (_, read, writes)) in step.spans.iter_mut().zip(*visits) {
            let writes = writes.iter().map(|&(position, slot)| (position, SlotId(slot))).collect();
            span.state = StateLease { read: read.map(SlotId), writes };
        }
    }
    let name = format!("gated DeltaNet, {key_heads} key heads of {key_dim}, {value_heads} value heads of {value_dim}");
    Case { name, rig, width, tolerance: Tolerance::DELTA_NET }
}
