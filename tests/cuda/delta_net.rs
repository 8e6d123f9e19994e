//! DeltaNet in a CUDA graph, and what it moves of its state.

use halfbyte_core::graph::{DeltaNet, Op, Rows, StateShape};
use halfbyte_core::random::Random;
use halfbyte_core::step::{SlotId, Span, StateLease, Step};
use halfbyte_core::weights::{Float, Role};

use crate::made_up::{MadeUp, TOKENS, decode, span, traced};

const SHAPE: StateShape = StateShape { key_heads: 1, value_heads: 2, key_dim: 128, value_dim: 128 };
/// Its queries, keys and values are NaN.
const BAD_TOKEN: u32 = TOKENS as u32 - 1;

/// `a_log` is every head's.
fn layer(a_log: f32) -> MadeUp {
    let mut layer = MadeUp::new();
    let width = SHAPE.channels() + SHAPE.value_width();
    let mut table = layer.numbers(TOKENS * width, 2.0);
    table[BAD_TOKEN as usize * width..].fill(f32::NAN);
    let op = DeltaNet {
        qkvz: layer.input(&table),
        gates: layer.any_input(2 * SHAPE.value_heads, 4.0),
        convolution: layer.vector(SHAPE.channels() * StateShape::TAPS),
        a_log: layer.holding(Role::Vector, Float::F32, 1, &[a_log; SHAPE.value_heads]),
        dt_bias: layer.vector(SHAPE.value_heads),
        norm: layer.norm(SHAPE.value_dim),
        state: layer.graph.state(SHAPE),
        output: layer.graph.value(Rows::Tokens, SHAPE.value_width()),
    };
    layer.graph.ops.extend([Op::DeltaNet(op.clone()), Op::Tap(op.output)]);
    layer
}

/// It goes on from `slot`, unless it starts the sequence, and leaves its last state there.
fn in_place(positions: std::ops::Range<usize>, slot: u32) -> Span {
    let read = (positions.start > 0).then_some(SlotId(slot));
    Span { state: StateLease { read, writes: vec![(positions.end - 1, SlotId(slot))] }, ..span(positions) }
}

fn any_tokens(count: u32) -> impl Iterator<Item = u32> {
    (0..count).map(|index| index * 7 % BAD_TOKEN)
}

#[test]
fn replayed_steps_go_on_from_a_prefill_and_move_each_state_once() {
    traced(|| {
        let prompts = decode(any_tokens(45), [in_place(0..40, 0), in_place(0..5, 1)]);
        let steps = [
            Step { output_rows: Vec::new(), ..prompts },
            // A span that is too long for the recurrent kernel elsewhere, and three rows of padding.
            decode(any_tokens(13), [in_place(5..17, 1), in_place(40..41, 0)]),
            decode(any_tokens(3), [in_place(41..42, 0), in_place(0..1, 2), in_place(17..18, 1)]),
            decode([3], [in_place(42..43, 0)]),
        ];
        let ran = layer(-2.0).checked(&steps);
        assert_eq!(ran[0].kernels(), (vec!["delta_prepare", "delta_scan", "delta_recurrent"], false));
        assert!(ran[1..].iter().all(|ran| ran.kernels() == (vec!["delta_recurrent"], true)));

        // Both value heads read the past queries and keys, and the step's result is stored too.
        let read = ran[3].bytes_fetched(4 * SHAPE.bytes());
        let written = ran[3].launches.last().unwrap()["stores"]["bytes"].as_u64().unwrap();
        for bytes in [read, written] {
            assert!((1.0..1.03).contains(&(bytes as f64 / SHAPE.bytes() as f64)), "{read}, {written}");
        }
    });
}

/// Such a head's result is its value times `q · k`, and the norm magnifies that however nearly it cancels.
#[test]
fn chunks_are_precise_for_heads_that_forget_everything() {
    let mut random = Random::new(1);
    let prompt = |_| {
        let tokens = (0..64).map(|_| random.below(BAD_TOKEN as usize) as u32);
        Step { output_rows: Vec::new(), ..decode(tokens, [span(0..64)]) }
    };
    layer(9.0).checked(&[(); 4].map(prompt));
}

#[test]
fn a_nan_stays_in_its_own_sequence_and_leaves_its_slot_usable() {
    let tokens = any_tokens(10).chain([BAD_TOKEN; 10]).chain(any_tokens(10));
    let prompts = decode(tokens, [0, 1, 2].map(|slot| in_place(0..10, slot)));
    let steps = [
        Step { output_rows: Vec::new(), ..prompts },
        decode(any_tokens(3), [0, 1, 2].map(|slot| in_place(10..11, slot))),
        decode([1], [in_place(0..1, 1)]),
    ];
    let ran = layer(-2.0).checked(&steps);
    let spoilt = ran.iter().map(|ran| ran.tap.chunks(SHAPE.value_width()).filter(|row| row[0].is_nan()).count());
    assert_eq!(Vec::from_iter(spoilt), [10, 1, 0]);
}
