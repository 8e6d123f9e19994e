//! What the op suite cannot ask of experts, DeltaNet and LoRA: split buffers, NaN in one row, and dispatches.

use std::ops::Range;

use halfbyte_core::backend::{Backend, Limits};
use halfbyte_core::conformance::row_error;
use halfbyte_core::graph::{AdapterId, DeltaNet, Experts, Graph, Lora, LowRank, Norm, Op, Rows, StateShape, ValueId};
use halfbyte_core::random::Random;
use halfbyte_core::reference::Reference;
use halfbyte_core::step::{Feed, Span, Step};
use halfbyte_core::weights::{Float, Floats, Format, Role, Slab, SlabData, WeightId, WeightSpec};
use halfbyte_core::{Result, TokenId};
use halfbyte_wgpu::{Options, Variant, WebGpu};

use crate::lavapipe;

const ROWS: usize = 40;

/// One op with random weights, and one step whose rows are fed to it.
struct Trial {
    random: Random,
    graph: Graph,
    weights: Vec<(WeightSpec, Vec<f32>)>,
    step: Step,
    slots: usize,
    /// Of the op's output.
    width: usize,
}

impl Trial {
    fn new(spans: &[Range<usize>]) -> Self {
        let spans = spans.iter().map(|positions| Span::new(positions.clone(), Vec::new())).collect();
        let step = Step { tokens: vec![TokenId(0); ROWS], spans, ..Step::default() };
        Self { random: Random::new(0), graph: Graph::default(), weights: Vec::new(), step, slots: 1, width: 0 }
    }

    fn numbers(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.random.between(-1.0, 1.0)).collect()
    }

    /// Its numbers are those of the step's feed with the same index.
    fn input(&mut self, width: usize) -> ValueId {
        let output = self.graph.value(Rows::Tokens, width);
        let numbers = self.numbers(ROWS * width);
        self.graph.ops.push(Op::Feed { port: output.0, output });
        self.step.feeds.push(Feed { port: output.0, first_row: 0, numbers });
        output
    }

    fn spoil(&mut self, input: ValueId, row: usize, columns: Range<usize>, number: f32) {
        self.step.feeds[input.0].numbers[row * self.graph.values[input.0].width..][columns].fill(number);
    }

    fn weight(&mut self, role: Role, outputs: usize, inputs: usize) -> WeightId {
        let numbers = self.numbers(outputs * inputs);
        self.weights.push((WeightSpec { role, format: Format::Dense(Float::F16), outputs, inputs }, numbers));
        WeightId(self.weights.len() - 1)
    }

    fn norm(&mut self, width: usize) -> Norm {
        Norm { gains: self.weight(Role::Vector, width, 1), epsilon: 1e-4 }
    }

    fn test(&mut self, op: Op, output: ValueId) {
        self.graph.ops.extend([op, Op::Tap(output)]);
        self.width = self.graph.values[output.0].width;
    }

    /// Weights go up in slabs of 96 outputs.
    async fn run(&self, backend: &mut dyn Backend) -> Result<Vec<f32>> {
        for (index, (spec, numbers)) in self.weights.iter().enumerate() {
            backend.allocate(WeightId(index), spec)?;
            for (first, numbers) in (0..).step_by(96).zip(numbers.chunks(96 * spec.inputs)) {
                let outputs = first..first + numbers.len() / spec.inputs;
                let data = SlabData::Dense(Floats::from_f32(Float::F16, numbers));
                backend.upload(WeightId(index), Slab { outputs, inputs: 0..spec.inputs, data }).await?;
            }
        }
        let program = backend.compile(&self.graph, self.limits(), None).await?;
        let ticket = backend.submit(program.id, &self.step)?;
        Ok(backend.read(ticket).await?.taps.remove(0))
    }

    fn limits(&self) -> Limits {
        Limits { rows: ROWS, output_rows: 1, pages: Vec::new(), slots: self.slots, steps_in_flight: 1 }
    }

    /// The rows that are not finite must be the reference's, and the others must be close to it.
    fn spoiled_rows(&self, backend: &mut WebGpu) -> Vec<usize> {
        let ours = pollster::block_on(self.run(backend)).unwrap();
        let theirs = pollster::block_on(self.run(&mut Reference::default())).unwrap();
        let is_finite = |row: &[f32]| row.iter().all(|number| number.is_finite());
        let mut spoiled = Vec::new();
        for (row, (ours, theirs)) in ours.chunks(self.width).zip(theirs.chunks(self.width)).enumerate() {
            if is_finite(theirs) {
                assert!(row_error(ours, theirs) < 5e-5, "row {row}: {}", row_error(ours, theirs));
            } else {
                assert!(!is_finite(ours), "row {row}");
                spoiled.push(row);
            }
        }
        spoiled
    }
}

fn open(binding_bytes: u64) -> WebGpu {
    lavapipe::open(Options { binding_bytes: Some(binding_bytes), ..Options::strict(Variant::default()) })
}

#[test]
fn stacks_may_be_split_inside_an_expert_and_a_logit_that_is_not_finite_spoils_only_its_row() {
    let [experts, hidden, channels] = [6, 160, 96];
    let mut trial = Trial::new(&[0..ROWS - 1, 0..1]);
    let input = trial.input(hidden);
    let router_logits = trial.input(experts);
    let op = Experts {
        input,
        norm: trial.norm(hidden),
        router_logits,
        experts,
        top_k: 2,
        renormalizes: true,
        gate_up: trial.weight(Role::Gated, 2 * experts * channels, hidden),
        down: trial.weight(Role::Projection, experts * hidden, channels),
        shared: None,
        residual: false,
        output: input,
    };
    trial.test(Op::Experts(op), input);
    // Expert 1 gets rows enough for `gemm`, and most others too few.
    (0..ROWS).step_by(2).for_each(|row| trial.spoil(router_logits, row, 1..2, 2.0));
    trial.spoil(router_logits, 3, 0..experts, f32::NAN);
    trial.spoil(router_logits, 5, 0..experts, f32::from_bits(u32::MAX));
    trial.spoil(router_logits, 8, 4..5, f32::NEG_INFINITY);
    trial.spoil(router_logits, 9, 2..4, f32::INFINITY);

    // That is 15 n-tiles of gates and ups, where an expert has 12, and 25 of the down projection, where it has 10.
    let mut backend = open(15 * 16 * 160 * 2);
    assert_eq!(trial.spoiled_rows(&mut backend), [3, 5, 8, 9]);
    // Of the 12 + 10 slabs, 6 + 2 cross from one buffer to the next. Then `route`, `group`, both kernels for each of the
    // 5 + 3 buffers, and `mix_results`.
    assert_eq!(backend.gpu().counts().dispatches, (22 + 8) + (3 + 2 * 8));
}

fn delta_net(spans: &[Range<usize>]) -> (Trial, DeltaNet) {
    let shape = StateShape { key_heads: 1, value_heads: 2, key_dim: 128, value_dim: 32 };
    let mut trial = Trial::new(spans);
    let op = DeltaNet {
        qkvz: trial.input(shape.channels() + shape.value_width()),
        gates: trial.input(2 * shape.value_heads),
        convolution: trial.weight(Role::Vector, shape.channels() * StateShape::TAPS, 1),
        a_log: trial.weight(Role::Vector, shape.value_heads, 1),
        dt_bias: trial.weight(Role::Vector, shape.value_heads, 1),
        norm: trial.norm(shape.value_dim),
        state: trial.graph.state(shape),
        output: trial.input(shape.value_width()),
    };
    trial.test(Op::DeltaNet(op.clone()), op.output);
    (trial, op)
}

/// The chunked kernels take rows 0 to 15 together, and rows 16 to 31.
#[test]
fn a_nan_in_one_sequences_state_does_not_reach_its_neighbours() {
    let (mut trial, op) = delta_net(&[0..10, 0..2, 0..10, 0..9, 0..9]);
    trial.spoil(op.gates, 10, 2..3, f32::NAN);
    trial.spoil(op.qkvz, 22, 128..129, f32::NAN);
    assert_eq!(trial.spoiled_rows(&mut open(1 << 20)), Vec::from_iter((10..12).chain(22..31)));
}

#[test]
fn more_slots_than_a_buffer_holds_are_refused_before_any_weight() {
    let (mut trial, _) = delta_net(&[]);
    trial.slots = 27;
    let error = pollster::block_on(open(1 << 20).preflight(&trial.graph, &trial.limits())).unwrap_err();
    assert!(error.to_string().contains("holds 26 slots of a layer's recurrent state, not 27"), "{error}");
}

/// The update is wider than one workgroup's columns.
#[test]
fn only_a_step_with_an_adapter_dispatches_for_lora() {
    let mut trial = Trial::new(&[0..3, 0..ROWS - 3]);
    let input = trial.input(600);
    let output = trial.input(1100);
    let [a, b] = [600, 1090].map(|width| trial.weight(Role::Table, 5, width));
    let updates = vec![vec![LowRank { ranks: 0..5, columns: 7..1097, scale: 0.5 }]];
    trial.test(Op::Lora(Lora { input, norm: None, a, b, updates, output }), output);
    let dispatches = [None, Some(AdapterId(0))].map(|adapter| {
        let mut backend = open(1 << 20);
        trial.step.spans[1].adapter = adapter;
        assert!(trial.spoiled_rows(&mut backend).is_empty());
        backend.gpu().counts().dispatches
    });
    // Two of them pack the tables.
    assert_eq!(dispatches, [2, 4]);
}
