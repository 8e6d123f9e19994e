//! Small graphs with made-up weights, for what the op suite cannot see: CUDA graphs, and the driver's trace.

use std::ops::Range;

use halfbyte_core::TokenId;
use halfbyte_core::backend::{Backend, Limits};
use halfbyte_core::conformance::row_error;
use halfbyte_core::graph::{Graph, Norm, Op, Rows, ValueId};
use halfbyte_core::random::Random;
use halfbyte_core::reference::Reference;
use halfbyte_core::step::{OutputRow, Span, Step};
use halfbyte_core::weights::{Float, Floats, Format, Role, Slab, SlabData, WeightId, WeightSpec};
use serde_json::Value;

use crate::process::in_own_processes;

/// The rows of each input's table.
pub const TOKENS: usize = 16;
pub const F16: Format = Format::Dense(Float::F16);
/// The op suite's, for f16 operands.
const TOLERANCE: f64 = 2e-3;
const TRACE: &str = "HALFBYTE_SIM_TRACE";

pub struct MadeUp {
    pub graph: Graph,
    /// What no slab covers stays zeros.
    pub weights: Vec<(WeightSpec, Vec<Slab>)>,
    random: Random,
}

/// What one step gave.
pub struct Ran {
    pub tap: Vec<f32>,
    /// The trace of each kernel, if there is one.
    pub launches: Vec<Value>,
}

impl MadeUp {
    pub fn new() -> Self {
        Self { graph: Graph::default(), weights: Vec::new(), random: Random::new(0) }
    }

    pub fn numbers(&mut self, count: usize, bound: f32) -> Vec<f32> {
        (0..count).map(|_| self.random.between(-bound, bound)).collect()
    }

    pub fn zeros(&mut self, role: Role, format: Format, outputs: usize, inputs: usize) -> WeightId {
        self.weights.push((WeightSpec { role, format, outputs, inputs }, Vec::new()));
        WeightId(self.weights.len() - 1)
    }

    pub fn holding(&mut self, role: Role, float: Float, inputs: usize, numbers: &[f32]) -> WeightId {
        let outputs = numbers.len() / inputs;
        let id = self.zeros(role, Format::Dense(float), outputs, inputs);
        let data = SlabData::Dense(Floats::from_f32(float, numbers));
        self.weights[id.0].1.push(Slab { outputs: 0..outputs, inputs: 0..inputs, data });
        id
    }

    pub fn matrix(&mut self, role: Role, outputs: usize, inputs: usize) -> WeightId {
        let numbers = self.numbers(outputs * inputs, (inputs as f32).sqrt().recip());
        self.holding(role, Float::F16, inputs, &numbers)
    }

    pub fn vector(&mut self, length: usize) -> WeightId {
        let numbers = self.numbers(length, 1.0);
        self.holding(Role::Vector, Float::F32, 1, &numbers)
    }

    pub fn norm(&mut self, width: usize) -> Norm {
        Norm { gains: self.vector(width), epsilon: 1e-6 }
    }

    /// A value whose rows are those of `table`, by token.
    pub fn input(&mut self, table: &[f32]) -> ValueId {
        let width = table.len() / TOKENS;
        let table = self.holding(Role::Table, Float::F32, width, table);
        let output = self.graph.value(Rows::Tokens, width);
        self.graph.ops.push(Op::Embed { table, scale: 1.0, output });
        output
    }

    pub fn any_input(&mut self, width: usize, bound: f32) -> ValueId {
        let table = self.numbers(TOKENS * width, bound);
        self.input(&table)
    }

    pub fn run(&self, backend: &mut dyn Backend, steps: &[Step]) -> Vec<Ran> {
        for (index, (spec, slabs)) in self.weights.iter().enumerate() {
            backend.allocate(WeightId(index), spec).unwrap();
            for slab in slabs {
                pollster::block_on(backend.upload(WeightId(index), slab.clone())).unwrap();
            }
        }
        let limits = Limits { rows: 64, output_rows: 32, pages: Vec::new(), slots: 4, steps_in_flight: 1 };
        let program = pollster::block_on(backend.compile(&self.graph, limits, None)).unwrap().id;
        let trace = || std::env::var(TRACE).map(|file| std::fs::read_to_string(file).unwrap()).unwrap_or_default();
        let run = |step| {
            let before = trace().len();
            let ticket = backend.submit(program, step).unwrap();
            let tap = pollster::block_on(backend.read(ticket)).unwrap().taps.remove(0);
            let lines = trace().split_off(before);
            assert!(!lines.contains("cuModule") && !lines.contains("cuMemAlloc"), "{lines}");
            let events = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
            Ran { tap, launches: events.filter(|event| event["kernel"].is_string()).collect() }
        };
        steps.iter().map(run).collect()
    }

    pub fn on_cuda(&self, steps: &[Step]) -> Vec<Ran> {
        self.run(&mut *halfbyte_cuda::open().unwrap(), steps)
    }

    /// Runs on CUDA, and holds each row to the reference's.
    pub fn checked(&self, steps: &[Step]) -> Vec<Ran> {
        let found = self.on_cuda(steps);
        assert_agrees(steps, &found, &self.run(&mut Reference::default(), steps));
        found
    }
}

impl Ran {
    /// The kernels but those that look up inputs, and whether a CUDA graph launched them.
    pub fn kernels(&self) -> (Vec<&str>, bool) {
        let names = self.launches.iter().filter_map(|launch| launch["kernel"].as_str());
        (names.filter(|&name| name != "embed").collect(), self.launches.iter().all(|launch| launch["in_graph"] == true))
    }

    /// What its kernels fetch from allocations of at least `min_bytes`, repeats included.
    pub fn bytes_fetched(&self, min_bytes: u64) -> u64 {
        let reads = self.launches.iter().flat_map(|launch| launch["reads"].as_array().unwrap());
        let large = reads.filter(|read| read["allocation_bytes"].as_u64().unwrap() >= min_bytes);
        large.map(|read| 32 * read["sectors"].as_u64().unwrap()).sum()
    }
}

/// A row with a NaN agrees only with another such.
pub fn assert_agrees(steps: &[Step], found: &[Ran], expected: &[Ran]) {
    let has_nan = |row: &[f32]| row.iter().any(|number| number.is_nan());
    for (index, step) in steps.iter().enumerate() {
        let [found, expected] = [found, expected].map(|ran| &ran[index].tap);
        assert_eq!(found.len(), expected.len());
        let width = expected.len() / step.tokens.len();
        for (row, (found, expected)) in found.chunks(width).zip(expected.chunks(width)).enumerate() {
            let error = row_error(found, expected);
            let agrees = if has_nan(expected) { has_nan(found) } else { error <= TOLERANCE };
            assert!(agrees, "step {index}, row {row}: {error}");
        }
    }
}

/// A step that a CUDA graph may serve: every row is an output row.
pub fn decode(tokens: impl IntoIterator<Item = u32>, spans: impl IntoIterator<Item = Span>) -> Step {
    let tokens = Vec::from_iter(tokens.into_iter().map(TokenId));
    let output_rows = (0..tokens.len()).map(OutputRow::greedy).collect();
    Step { tokens, spans: spans.into_iter().collect(), output_rows, ..Step::default() }
}

pub fn span(positions: Range<usize>) -> Span {
    Span::new(positions, Vec::new())
}

/// Runs `body` where the driver leaves a trace. The card is an H100, since its shared memory decides some kernels.
pub fn traced(body: impl FnOnce()) {
    let file = tempfile::NamedTempFile::new().unwrap();
    in_own_processes(&[&[("HALFBYTE_SIM_SM", "90"), (TRACE, file.path().to_str().unwrap())]], body);
}
