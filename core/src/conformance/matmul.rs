//! Cases for `Linear`, alone and in the chains that models have.

use super::case::{Case, Tolerance};
use super::rig::Rig;
use crate::graph::{Function, Glu, Linear, Map, Op, Rows};
use crate::weights::{Float, Format, Role};

/// One for each height at which some backend changes kernels.
pub const AWKWARD_ROWS: &[usize] = &[1, 2, 3, 4, 5, 6, 23, 40];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fusion {
    None,
    BiasAndResidual,
    NormAndSwiGlu,
    NormAndGeGlu,
}

pub fn linear(mut rig: Rig, format: Format, [inputs, outputs]: [usize; 2], fusion: Fusion, heights: &[usize]) -> Case {
    let is_gated = matches!(fusion, Fusion::NormAndSwiGlu | Fusion::NormAndGeGlu);
    let glu = if fusion == Fusion::NormAndGeGlu { Glu::GeGlu } else { Glu::SwiGlu };
    let (norm, gains) = is_gated.then(|| rig.norm(inputs)).unzip();
    let input = rig.int8_input(&gains.unwrap_or_else(|| vec![1.0; inputs]), format);
    let weight = rig.weight(if is_gated { Role::Gated } else { Role::Projection }, format, outputs, inputs);
    let bias = (fusion != Fusion::None).then(|| rig.weight(Role::Vector, Format::Dense(Float::F16), outputs, 1));
    let width = if is_gated { outputs / 2 } else { outputs };
    let output = rig.any_input(width);
    let residual = fusion == Fusion::BiasAndResidual;
    rig.test(Op::Linear(Linear { input, norm, weight, bias, glu, residual, output }));
    rig.graph.ops.push(Op::Tap(output));
    rig.steps_of(heights);
    let name = format!("linear {format}, {inputs} → {outputs}, fused: {fusion:?}");
    Case { name, rig, width, tolerance: Tolerance::MATMUL }
}

/// Activations that int8 cannot hold, so that their rounding is tested too.
pub fn rounded_linear(mut rig: Rig, format: Format) -> Case {
    let width = 768;
    let input = rig.any_input(width);
    let (op, output) = rig.projection(input, format, width);
    rig.test(op);
    rig.graph.ops.push(Op::Tap(output));
    rig.steps_of(&[1, 7]);
    Case { name: format!("linear {format}, inexact activations"), rig, width, tolerance: Tolerance::ROUNDED_MATMUL }
}

/// SwiGLU into a matmul, and GELU into another. Nothing taps the values between, so a backend may keep them in f16.
pub fn mlp_chain(mut rig: Rig) -> Case {
    let dense = Format::Dense(Float::F16);
    let width = 100;
    let input = rig.any_input(width);
    let norm = Some(rig.norm(width).0);
    let weight = rig.weight(Role::Gated, dense, 2 * 150, width);
    let mlp_hidden = rig.graph.value(Rows::Tokens, 150);
    rig.graph.ops.push(Op::Linear(Linear { norm, ..Linear::new(input, weight, mlp_hidden) }));
    let (down, raised) = rig.projection(mlp_hidden, dense, 170);
    let activated = rig.graph.value(Rows::Tokens, 170);
    rig.graph.ops.extend([down, Op::Map(Map { input: raised, function: Function::Gelu, output: activated })]);
    let (last, output) = rig.projection(activated, dense, width);
    rig.test(last);
    rig.graph.ops.push(Op::Tap(output));
    rig.steps_of(AWKWARD_ROWS);
    Case { name: "SwiGLU and GELU chained into matmuls".into(), rig, width, tolerance: Tolerance::MATMUL }
}
