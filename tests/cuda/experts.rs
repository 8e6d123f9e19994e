//! What a mixture of experts reads and launches, and what it makes of bad logits and huge matrices.

use halfbyte_core::graph::{Experts, Op};
use halfbyte_core::reference::Reference;
use halfbyte_core::step::Step;
use halfbyte_core::weights::{Bits, Floats, Format, Grouping, Role, Slab, SlabData, WeightId, WeightSpec};

use crate::made_up::{F16, MadeUp, TOKENS, assert_agrees, decode, span, traced};

const BY_GEMV: &[&str] = &["experts_up", "experts_down"];
const BY_GEMM: &[&str] = &["experts_route", "experts_gemm_32", "experts_gemm_32", "experts_combine"];

#[derive(Clone, Copy)]
struct Sizes {
    hidden: usize,
    channels: usize,
    experts: usize,
    top_k: usize,
}

/// `weight` makes the two stacked matrices, which are the last weights. `logit` is by token and expert.
fn layer(
    Sizes { hidden, channels, experts, top_k }: Sizes,
    logit: impl Fn(usize, usize) -> f32,
    weight: impl Fn(&mut MadeUp, Role, usize, usize) -> WeightId,
) -> MadeUp {
    let mut layer = MadeUp::new();
    let input = layer.any_input(hidden, 2.0);
    let router_logits = layer.input(&Vec::from_iter((0..TOKENS * experts).map(|at| logit(at / experts, at % experts))));
    let op = Experts {
        input,
        norm: layer.norm(hidden),
        router_logits,
        experts,
        top_k,
        renormalizes: true,
        gate_up: weight(&mut layer, Role::Gated, 2 * experts * channels, hidden),
        down: weight(&mut layer, Role::Projection, experts * hidden, channels),
        shared: None,
        residual: false,
        output: input,
    };
    layer.graph.ops.extend([Op::Experts(op), Op::Tap(input)]);
    layer
}

fn step_of(tokens: &[u32]) -> Step {
    decode(tokens.iter().copied(), tokens.iter().map(|_| span(0..1)))
}

/// At the shapes of Qwen3-30B-A3B in AWQ. Rows that pad a CUDA graph's batch embed token 0, whose experts no other has.
#[test]
fn a_replayed_step_reads_its_own_experts_once_and_no_others() {
    traced(|| {
        let sizes = Sizes { hidden: 2048, channels: 768, experts: 128, top_k: 8 };
        let format = Format::Quantized(Grouping { bits: Bits::Four, group: 128 });
        // Token t takes the experts from 8t on, but token 2 has half of token 1's.
        let first = |token| if token == 2 { 12 } else { 8 * token };
        let logit = |token, expert| f32::from((first(token)..first(token) + 8).contains(&expert));
        let layer = layer(sizes, logit, |layer, role, outputs, inputs| layer.zeros(role, format, outputs, inputs));
        let weights = (3 * sizes.channels * sizes.hidden) as f64;
        // As a checkpoint has them: the levels, and for each group an f16 scale and a zero point.
        let expert_bytes = weights / 2.0 + weights / 128.0 * 2.5;

        let cases: [(&[u32], _, _); 3] = [(&[15], 8.0, BY_GEMV), (&[1, 2, 1], 12.0, BY_GEMV), (&[15; 9], 8.0, BY_GEMM)];
        let steps = cases.map(|(tokens, ..)| step_of(tokens));
        for (ran, (tokens, active, kernels)) in layer.on_cuda(&steps).iter().zip(cases) {
            assert_eq!(ran.kernels(), (kernels.into(), true));
            // Only the stacked matrices are as large as 32 experts.
            let ratio = ran.bytes_fetched(32 * expert_bytes as u64) as f64 / (active * expert_bytes);
            println!("{} rows fetch {ratio:.3} of their experts", tokens.len());
            assert!((1.0..=1.1).contains(&ratio), "{tokens:?}: {ratio}");
        }
    });
}

#[test]
fn a_logit_that_is_not_finite_spoils_its_own_row_alone() {
    let sizes = Sizes { hidden: 64, channels: 32, experts: 40, top_k: 4 };
    let logit = |token, expert| match (token, expert) {
        (1, _) => f32::NAN,
        (2, _) => f32::from_bits(u32::MAX),
        (3, 33) => f32::INFINITY,
        (4, 5) => f32::NEG_INFINITY,
        // Zeros of either sign tie.
        (5, _) => [-0.0, 0.0][expert % 2],
        _ => (token * expert % 7) as f32,
    };
    // The last two steps find the others' NaN in the scratch buffers, and in the rows that pad them.
    let tokens: [&[u32]; 4] = [&[6, 1, 2, 3, 4, 5], &[6, 1, 2, 3, 4, 5, 7, 8, 9, 1], &[7, 8, 9], &[9; 9]];
    let ran = layer(sizes, logit, MadeUp::matrix).checked(&tokens.map(step_of));
    let spoilt = ran.iter().map(|ran| ran.tap.chunks(sizes.hidden).filter(|row| row[0].is_nan()).count());
    assert_eq!(Vec::from_iter(spoilt), [4, 5, 0, 0]);
}

/// The reference gets that expert alone.
#[test]
fn the_last_expert_of_a_matrix_of_over_4_gib_is_found() {
    let one = Sizes { hidden: 2048, channels: 1056, experts: 1, top_k: 1 };
    let all = Sizes { experts: Experts::MAX_EXPERTS, ..one };
    let alone = layer(one, |_, _| 0.0, MadeUp::matrix);
    let zeros = |layer: &mut MadeUp, role, outputs, inputs| layer.zeros(role, F16, outputs, inputs);
    let mut stacked = layer(all, |_, expert| expert as f32, zeros);
    for ((spec, slabs), (_, own)) in stacked.weights.iter_mut().zip(&alone.weights).rev().take(2) {
        let &mut WeightSpec { role, outputs, .. } = spec;
        let halves = if role == Role::Gated { 2 } else { 1 };
        let rows = own[0].outputs.len() / halves;
        let SlabData::Dense(floats) = &own[0].data else { unreachable!() };
        for (half, bytes) in floats.bytes.chunks(floats.bytes.len() / halves).enumerate() {
            let end = (half + 1) * outputs / halves;
            let data = SlabData::Dense(Floats { float: floats.float, bytes: bytes.into() });
            slabs.push(Slab { outputs: end - rows..end, inputs: own[0].inputs.clone(), data });
        }
    }
    let steps = [step_of(&[1]), step_of(&[1, 2, 3, 4, 5, 6, 7, 8, 9])];
    assert_agrees(&steps, &stacked.on_cuda(&steps), &alone.run(&mut Reference::default(), &steps));
}
