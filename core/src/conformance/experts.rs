//! Cases for `Experts`.

use super::case::{Case, Tolerance};
use super::rig::{Rig, TOKENS};
use crate::graph::{Experts, Op};
use crate::weights::{Format, Grouping, Role};

/// A layer's sizes, and what it has beside its routed experts.
#[derive(Clone, Copy)]
pub struct Mixture {
    pub hidden: usize,
    pub channels: usize,
    pub experts: usize,
    pub top_k: usize,
    pub renormalizes: bool,
    pub has_shared: bool,
    /// Whether it adds to its input, as in a whole model. Otherwise it replaces it, as on a later rank.
    pub residual: bool,
}

/// The router's logits are few distinct numbers, so that ties occur. One expert takes every row, and one takes none.
pub fn mixture(mut rig: Rig, format: Format, layer: Mixture, heights: &[usize]) -> Case {
    let Mixture { hidden, channels, experts, top_k, renormalizes, has_shared, residual } = layer;
    let (norm, gains) = rig.norm(hidden);
    let input = rig.int8_input(&gains, format);
    let scores = experts + usize::from(has_shared);
    let logits = Vec::from_iter((0..TOKENS * scores).map(|at| match at % scores {
        1 => 2.0,
        2 => -9.0,
        _ => rig.random.below(12) as f32 / 4.0 - 1.0,
    }));
    let router_logits = rig.input(scores, &logits);
    let shared = has_shared.then(|| rig.any_input(hidden));
    let gate_up = rig.weight(Role::Gated, format, 2 * experts * channels, hidden);
    let down = rig.weight(Role::Projection, format, experts * hidden, channels);
    let output = input;
    let op =
        Experts { input, norm, router_logits, experts, top_k, renormalizes, gate_up, down, shared, residual, output };
    rig.test(Op::Experts(op));
    rig.graph.ops.push(Op::Tap(output));
    rig.steps_of(heights);
    let name = format!("{top_k} of {experts} experts in {format}, {hidden} → {channels}");
    let tolerance = match format {
        Format::Dense(_) => Tolerance::MATMUL,
        Format::Quantized(Grouping { group: ..128, .. }) => Tolerance::EXPERTS,
        Format::Quantized(_) => Tolerance::EXPERTS_IN_LONG_BLOCKS,
    };
    Case { name, rig, width: hidden, tolerance }
}
