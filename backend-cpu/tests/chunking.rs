//! Experts, LoRA and DeltaNet give each row the same bits, however steps are cut and threads are shared out.

use std::ops::Range;

use halfbyte_core::TokenId;
use halfbyte_core::backend::{Backend, Limits};
use halfbyte_core::graph::{AdapterId, DeltaNet, Experts, Graph, Lora, LowRank, Norm, Op, Rows, StateShape, ValueId};
use halfbyte_core::random::Random;
use halfbyte_core::step::{SlotId, Span, StateLease, Step};
use halfbyte_core::weights::{Bits, Float, Floats, Format, Grouping, Role, Slab, SlabData, WeightId, WeightSpec};
use halfbyte_cpu::Kernels;
use pollster::block_on;

const SEQUENCES: usize = 3;
const LENGTH: usize = 29;
const SHAPE: StateShape = StateShape { key_heads: 2, value_heads: 4, key_dim: 32, value_dim: 64 };
const WIDTH: usize = SHAPE.value_heads * SHAPE.value_dim;
const F16: Format = Format::Dense(Float::F16);
const INT4: Format = Format::Quantized(Grouping { bits: Bits::Four, group: 32 });

/// A graph with random weights, in the making.
struct Model {
    backend: Box<dyn Backend>,
    graph: Graph,
    weights: usize,
    random: Random,
}

impl Model {
    fn weight(&mut self, role: Role, format: Format, outputs: usize, inputs: usize) -> WeightId {
        let id = WeightId(self.weights);
        self.weights += 1;
        let numbers = Vec::from_iter((0..outputs * inputs).map(|_| self.random.between(-1.0, 1.0)));
        let data = SlabData::Dense(Floats::from_f32(Float::F16, &numbers));
        self.backend.allocate(id, &WeightSpec { role, format, outputs, inputs }).unwrap();
        let slab = Slab { outputs: 0..outputs, inputs: 0..inputs, data };
        block_on(self.backend.upload(id, slab.convert(format))).unwrap();
        id
    }

    fn vector(&mut self, length: usize) -> WeightId {
        self.weight(Role::Vector, F16, length, 1)
    }

    fn norm(&mut self, width: usize) -> Norm {
        Norm { gains: self.vector(width), epsilon: 1e-6 }
    }

    fn input(&mut self, width: usize) -> ValueId {
        let table = self.weight(Role::Table, F16, SEQUENCES * LENGTH, width);
        let output = self.graph.value(Rows::Tokens, width);
        self.graph.ops.push(Op::Embed { table, scale: 1.0, output });
        output
    }

    /// DeltaNet, then adapters, and then dense and quantized experts, all into one value.
    fn add_ops(&mut self) {
        let output = self.input(WIDTH);
        let delta_net = DeltaNet {
            qkvz: self.input(SHAPE.channels() + WIDTH),
            gates: self.input(2 * SHAPE.value_heads),
            convolution: self.vector(SHAPE.channels() * StateShape::TAPS),
            a_log: self.vector(SHAPE.value_heads),
            dt_bias: self.vector(SHAPE.value_heads),
            norm: self.norm(SHAPE.value_dim),
            state: self.graph.state(SHAPE),
            output,
        };
        let [a, b] = [100, WIDTH].map(|width| self.weight(Role::Table, F16, 14, width));
        let updates = [0..5, 5..14].map(|ranks| vec![LowRank { ranks, columns: 3..WIDTH, scale: 0.1 }]).into();
        let lora = Lora { input: self.input(100), norm: None, a, b, updates, output };
        self.graph.ops.extend([Op::DeltaNet(delta_net), Op::Lora(lora)]);
        for format in [F16, INT4] {
            let experts = Experts {
                input: output,
                norm: self.norm(WIDTH),
                router_logits: self.input(6),
                experts: 6,
                top_k: 3,
                renormalizes: false,
                gate_up: self.weight(Role::Gated, format, 2 * 6 * 32, WIDTH),
                down: self.weight(Role::Projection, format, 6 * WIDTH, 32),
                shared: None,
                residual: true,
                output,
            };
            self.graph.ops.push(Op::Experts(experts));
        }
        self.graph.ops.push(Op::Tap(output));
    }
}

/// Each sequence's results, from steps that take `chunk` positions of `batch` sequences. The first has no adapter.
fn results(kernels: Kernels, threads: usize, batch: usize, chunk: usize) -> Vec<Vec<f32>> {
    let backend = halfbyte_cpu::open(Some(kernels), threads.try_into().unwrap()).unwrap();
    let mut model = Model { backend, graph: Graph::default(), weights: 0, random: Random::new(1) };
    model.add_ops();
    let Model { mut backend, graph, .. } = model;
    let limits = Limits { slots: SEQUENCES, ..Limits::alone(batch * chunk, 0, 0) };
    let program = block_on(backend.compile(&graph, limits, None)).unwrap();

    let mut results = vec![Vec::new(); SEQUENCES];
    for positions in cut(LENGTH, chunk) {
        for sequences in cut(SEQUENCES, batch) {
            let mut step = Step::default();
            for sequence in sequences.clone() {
                let slot = SlotId(sequence as u32);
                let read = (positions.start > 0).then_some(slot);
                let state = StateLease { read, writes: vec![(positions.end - 1, slot)] };
                let adapter = (sequence as u32).checked_sub(1).map(AdapterId);
                step.spans.push(Span { state, adapter, ..Span::new(positions.clone(), Vec::new()) });
                step.tokens.extend(positions.clone().map(|position| TokenId((sequence * LENGTH + position) as u32)));
            }
            let ticket = backend.submit(program.id, &step).unwrap();
            let output = block_on(backend.read(ticket)).unwrap();
            for (all, rows) in results[sequences].iter_mut().zip(output.taps[0].chunks(positions.len() * WIDTH)) {
                all.extend(rows);
            }
        }
    }
    results
}

fn cut(length: usize, piece: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(piece).map(move |start| start..length.min(start + piece))
}

#[test]
fn rows_are_equal_in_any_batch_and_chunking_on_any_number_of_threads() {
    for kernels in Kernels::available() {
        let alone = results(kernels, 1, 1, 1);
        assert!(alone.iter().all(|rows| rows.len() == LENGTH * WIDTH && rows.iter().all(|number| number.is_normal())));
        for (threads, batch, chunk) in [(3, 3, LENGTH), (2, 2, 7), (2, 3, 1), (1, 1, 2)] {
            let found = results(kernels, threads, batch, chunk);
            assert!(found == alone, "{kernels:?}: {threads} threads, {batch} sequences of {chunk}");
        }
    }
}
