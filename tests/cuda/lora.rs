//! Adapters in a CUDA graph, and at the edges of their kernels' own tiles.

use halfbyte_core::graph::{AdapterId, Linear, Lora, LowRank, Op, Rows};
use halfbyte_core::step::{Span, Step};
use halfbyte_core::weights::Role;

use crate::made_up::{MadeUp, TOKENS, decode, span, traced};

/// Two ops update one output. The first's input is split along K, and would overflow f16 without its norm. The second's
/// is in f16, since a matmul writes it and nothing else reads it.
fn layer() -> MadeUp {
    const WIDTH: usize = 300;
    const RANKS: usize = Lora::MAX_RANK + 20;
    let mut layer = MadeUp::new();
    let output = layer.any_input(WIDTH, 0.01);
    let wide = layer.any_input(1101, 1e6);
    let narrow = layer.graph.value(Rows::Tokens, 72);
    let norm = Some(layer.norm(1101));
    let weight = layer.matrix(Role::Projection, 72, 1101);
    layer.graph.ops.push(Op::Linear(Linear { norm, ..Linear::new(wide, weight, narrow) }));
    for (input, norm) in [(wide, norm), (narrow, None)] {
        let [a, b] = [layer.graph.values[input.0].width, WIDTH].map(|width| layer.matrix(Role::Table, RANKS, width));
        let updates = vec![
            vec![LowRank { ranks: 0..20, columns: 0..WIDTH, scale: 2.0 }],
            vec![LowRank { ranks: 20..RANKS, columns: 7..40, scale: 1.0 }],
        ];
        layer.graph.ops.push(Op::Lora(Lora { input, norm, a, b, updates, output }));
    }
    layer.graph.ops.push(Op::Tap(output));
    layer
}

fn step_of(adapters: &[Option<u32>]) -> Step {
    let spans = adapters.iter().map(|adapter| Span { adapter: adapter.map(AdapterId), ..span(0..1) });
    decode((0..TOKENS as u32).cycle().take(adapters.len()), spans)
}

#[test]
fn steps_replay_with_any_mix_of_adapters_and_launch_nothing_for_them_without() {
    traced(|| {
        let mix = [Some(1), None, Some(0)];
        let steps = [step_of(&[Some(0)]), step_of(&mix), step_of(&mix.repeat(6)), step_of(&[None; 3])];
        let launches = layer().checked(&steps).into_iter().map(|ran| {
            let (kernels, is_replayed) = ran.kernels();
            assert!(is_replayed);
            kernels.iter().filter(|kernel| kernel.starts_with("lora")).count()
        });
        assert_eq!(Vec::from_iter(launches), [4, 4, 4, 0]);
    });
}
