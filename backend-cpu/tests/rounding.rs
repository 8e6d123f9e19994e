//! A graph that allows rounding stays close to the reference, and a row's bits depend on nothing but its sequence.

use std::ops::Range;

use halfbyte_core::TokenId;
use halfbyte_core::backend::{Backend, Limits};
use halfbyte_core::conformance::row_error;
use halfbyte_core::graph::{Attention, Graph, Linear, Mask, Norm, Op, Rope, Rotary, Rows, ValueId};
use halfbyte_core::random::Random;
use halfbyte_core::reference::Reference;
use halfbyte_core::step::{Feed, Lease, PAGE_TOKENS, PageId, Span, Step};
use halfbyte_core::weights::{Bits, Float, Floats, Format, Grouping, Role, Slab, SlabData, WeightId, WeightSpec};
use halfbyte_cpu::Kernels;
use pollster::block_on;

/// A quarter of what the op suite allows a backend that multiplies in f16.
const INT16_TOLERANCE: f64 = 5e-4;
/// Rounding each of attention's four operands to int8 costs about 5e-3.
const INT8_TOLERANCE: f64 = 2e-2;
/// Sequences that end inside a word, a page and a block, and that fill them.
const LENGTHS: [usize; 5] = [1, 7, 128, 33, 270];
const SEQUENCE_PAGES: usize = 9;
const KV_HEAD_OF: [usize; 3] = [0, 0, 1];
const INT8: Format = Format::Quantized(Grouping { bits: Bits::Eight, group: 2 });

#[derive(Clone, Copy, Debug)]
enum Subject {
    Linear { float: Float, role: Role, inputs: usize, outputs: usize },
    Attention { head_dim: usize, is_quantized: bool },
}

fn subjects() -> impl Iterator<Item = Subject> {
    let linears = [
        (Float::Bf16, Role::Projection, 1030, 107),
        (Float::F16, Role::Gated, 100, 150),
        (Float::F32, Role::Projection, 15, 300),
    ];
    let linears = linears.map(|(float, role, inputs, outputs)| Subject::Linear { float, role, inputs, outputs });
    let both = |head_dim| [false, true].map(|is_quantized| Subject::Attention { head_dim, is_quantized });
    linears.into_iter().chain([6, 64, 72, 160].into_iter().flat_map(both))
}

impl Subject {
    fn input_width(self) -> usize {
        match self {
            Self::Linear { inputs, .. } => inputs,
            Self::Attention { head_dim, .. } => (KV_HEAD_OF.len() + 4) * head_dim,
        }
    }

    /// A sequence's rows. Each column is off center.
    fn rows(self, length: usize) -> Vec<f32> {
        let mut random = Random::new(length as u64);
        let centers = Vec::from_iter((0..self.input_width()).map(|_| random.between(-1.0, 1.0)));
        centers.repeat(length).into_iter().map(|center| center + random.between(-2.0, 2.0)).collect()
    }
}

/// A graph of one subject, on a backend.
struct Model {
    backend: Box<dyn Backend>,
    subject: Subject,
    graph: Graph,
    weights: usize,
    /// The length of the sequence, if spans are chunks of one.
    chunk_of: Option<usize>,
}

impl Model {
    fn new(backend: Box<dyn Backend>, subject: Subject) -> Self {
        let graph = Graph { allows_rounding: true, ..Graph::default() };
        let mut model = Self { backend, subject, graph, weights: 0, chunk_of: None };
        let input = model.graph.value(Rows::Tokens, subject.input_width());
        model.graph.ops.push(Op::Feed { port: 0, output: input });
        let output = match subject {
            Subject::Linear { float, role, outputs, .. } => model.linear(input, Format::Dense(float), role, outputs),
            Subject::Attention { head_dim, is_quantized } => {
                if is_quantized {
                    model.linear(input, INT8, Role::Projection, 2);
                }
                model.attention(input, head_dim)
            }
        };
        model.graph.ops.push(Op::Tap(output));
        model
    }

    fn on_cpu(kernels: Kernels, threads: usize, subject: Subject) -> Self {
        Self::new(halfbyte_cpu::open(Some(kernels), threads.try_into().unwrap()).unwrap(), subject)
    }

    fn weight(&mut self, role: Role, format: Format, outputs: usize, inputs: usize) -> WeightId {
        let id = WeightId(self.weights);
        self.weights += 1;
        let mut random = Random::new(self.weights as u64);
        let numbers = Vec::from_iter((0..outputs * inputs).map(|_| random.between(-0.2, 0.2)));
        let data = SlabData::Dense(Floats::from_f32(Float::F32, &numbers));
        self.backend.allocate(id, &WeightSpec { role, format, outputs, inputs }).unwrap();
        block_on(self.backend.upload(id, Slab { outputs: 0..outputs, inputs: 0..inputs, data }.convert(format)))
            .unwrap();
        id
    }

    fn linear(&mut self, input: ValueId, format: Format, role: Role, outputs: usize) -> ValueId {
        let inputs = self.subject.input_width();
        let is_gated = role == Role::Gated;
        let weight = self.weight(role, format, outputs, inputs);
        let [gains, bias] =
            [inputs, outputs].map(|width| self.weight(Role::Vector, Format::Dense(Float::F32), width, 1));
        let norm = is_gated.then_some(Norm { gains, epsilon: 1e-6 });
        let output = self.graph.value(Rows::Tokens, if is_gated { outputs / 2 } else { outputs });
        self.graph.ops.push(Op::Linear(Linear { norm, bias: Some(bias), ..Linear::new(input, weight, output) }));
        output
    }

    fn attention(&mut self, qkv: ValueId, head_dim: usize) -> ValueId {
        let [queries, output] = [KV_HEAD_OF.len() * head_dim; 2].map(|width| self.graph.value(Rows::Tokens, width));
        let cache = self.graph.cache(Mask::Full, 2, head_dim);
        let rotary = self.graph.rotary(Rotary::identity(head_dim));
        let scale = Attention::usual_scale(head_dim);
        self.graph.ops.extend([
            Op::Rope(Rope { qkv, query_norm: None, key_norm: None, rotary, cache, queries }),
            Op::Attention(Attention { queries, cache, kv_head_of: KV_HEAD_OF.into(), mask: Mask::Full, scale, output }),
        ]);
        output
    }

    /// The result of each step, whose spans are given by their positions and their rows.
    fn run(&mut self, steps: &[Vec<(Range<usize>, Vec<f32>)>]) -> Vec<Vec<f32>> {
        let pages = vec![LENGTHS.len() * SEQUENCE_PAGES; self.graph.pools.len()];
        let limits = Limits { pages, ..Limits::alone(LENGTHS.iter().sum(), 0, 0) };
        let program = block_on(self.backend.compile(&self.graph, limits, None)).unwrap();
        let run = |spans: &Vec<(Range<usize>, Vec<f32>)>| {
            let mut step = Step::default();
            for (index, (positions, numbers)) in spans.iter().cloned().enumerate() {
                let pages = (0..self.chunk_of.unwrap_or(positions.end).div_ceil(PAGE_TOKENS)).rev();
                let lease = Lease {
                    first: 0,
                    pages: pages.map(|page| PageId((index * SEQUENCE_PAGES + page) as u32)).collect(),
                };
                step.feeds.push(Feed { port: 0, first_row: step.tokens.len(), numbers });
                step.tokens.extend(positions.clone().map(|_| TokenId(0)));
                step.spans.push(Span {
                    chunk_of: self.chunk_of,
                    ..Span::new(positions, vec![lease; self.graph.pools.len()])
                });
            }
            let ticket = self.backend.submit(program.id, &step).unwrap();
            block_on(self.backend.read(ticket)).unwrap().taps.remove(0)
        };
        steps.iter().map(run).collect()
    }

    /// The results for sequences of all [`LENGTHS`], from steps of `batch` of them.
    fn run_all(&mut self, batch: usize) -> Vec<f32> {
        let spans = LENGTHS.map(|length| (0..length, self.subject.rows(length)));
        self.run(&Vec::from_iter(spans.chunks(batch).map(<[_]>::to_vec))).concat()
    }
}

#[test]
fn rows_are_close_to_the_reference_and_equal_in_any_batch_on_any_number_of_threads() {
    for subject in subjects() {
        let expected = Model::new(Box::new(Reference::default()), subject).run_all(1);
        let width = expected.len() / LENGTHS.iter().sum::<usize>();
        for kernels in Kernels::available() {
            let alone = Model::on_cpu(kernels, 1, subject).run_all(1);
            let errors = alone.chunks(width).zip(expected.chunks(width)).map(|(ours, theirs)| row_error(ours, theirs));
            let error = errors.fold(0.0, f64::max);
            let is_int8 =
                kernels == Kernels::Avx512Vnni && matches!(subject, Subject::Attention { is_quantized: true, .. });
            assert!(
                error <= if is_int8 { INT8_TOLERANCE } else { INT16_TOLERANCE },
                "{subject:?} on {kernels:?}: {error}"
            );
            assert!(Model::on_cpu(kernels, 3, subject).run_all(LENGTHS.len()) == alone, "{subject:?} on {kernels:?}");
        }
    }
}

#[test]
fn a_chunk_of_a_sequence_gets_the_bits_that_the_whole_does() {
    const LENGTH: usize = 270;
    for (subject, kernels) in subjects().flat_map(|subject| Kernels::available().map(move |it| (subject, it))) {
        let rows = subject.rows(LENGTH);
        let width = subject.input_width();
        // The first step fills the cache.
        let steps = [0..LENGTH, 0..1, 1..100, 100..LENGTH]
            .map(|chunk| vec![(chunk.clone(), rows[chunk.start * width..chunk.end * width].to_vec())]);
        let found = Model { chunk_of: Some(LENGTH), ..Model::on_cpu(kernels, 2, subject) }.run(&steps);
        assert!(found[1..].concat() == found[0], "{subject:?} on {kernels:?}");
    }
}

#[test]
fn sums_do_not_overflow_when_probs_and_values_peak_together() {
    const HEAD_DIM: usize = 8;
    for is_quantized in [false, true] {
        let subject = Subject::Attention { head_dim: HEAD_DIM, is_quantized };
        // Every other token has all the attention, and the greater value.
        let pair = [1.0, -1.0].map(|sign| [[9.0; 3 * HEAD_DIM].to_vec(), vec![sign; 4 * HEAD_DIM]].concat());
        for kernels in Kernels::available() {
            let found = Model::on_cpu(kernels, 1, subject).run(&[vec![(0..256, pair.concat().repeat(128))]]);
            assert!(found[0].iter().all(|number| (number - 1.0).abs() < 1e-3), "{kernels:?}: {}", found[0][0]);
        }
    }
}

#[test]
fn a_nan_reaches_the_result_and_leaves_nothing_behind() {
    for subject in subjects() {
        let width = subject.input_width();
        // For attention: in a query, a key and a value.
        for (kernels, column) in
            Kernels::available().flat_map(|kernels| [0, width / 2, width - 1].map(|at| (kernels, at)))
        {
            let mut spoilt = subject.rows(40);
            spoilt[35 * width + column] = f32::NAN;
            let clean = vec![(0..35, subject.rows(35))];
            let found = Model::on_cpu(kernels, 1, subject).run(&[clean.clone(), vec![(0..40, spoilt)], clean]);
            let row = found[1].chunks(found[1].len() / 40).nth(35).unwrap();
            assert!(row.iter().any(|number| number.is_nan()), "{subject:?} on {kernels:?}, column {column}");
            assert!(found[2] == found[0], "{subject:?} on {kernels:?}, column {column}");
        }
    }
}
