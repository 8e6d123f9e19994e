//! Builds a small graph with made-up weights around the op under test, and runs it.

use crate::backend::{Backend, Limits};
use crate::graph::{Graph, Norm, Op, Rows, ValueId};
use crate::random::Random;
use crate::step::{Output, PAGE_TOKENS, PageId, Span, Step};
use crate::weights::{Float, Floats, Format, Quantized, Role, Slab, SlabData, WeightId, WeightSpec};
use crate::{Result, TokenId};

/// Rows in each input table.
pub const TOKENS: usize = 61;

pub struct Rig {
    pub random: Random,
    pub graph: Graph,
    pub steps: Vec<Step>,
    pub limits: Limits,
    weights: Vec<(WeightSpec, Vec<Slab>)>,
    /// The index of the op under test.
    subject: usize,
}

impl Rig {
    pub fn new(seed: u64) -> Self {
        Self {
            random: Random::new(seed),
            graph: Graph::default(),
            steps: Vec::new(),
            limits: Limits { rows: 256, output_rows: 16, pages: 64 },
            weights: Vec::new(),
            subject: 0,
        }
    }

    pub fn numbers(&mut self, count: usize, low: f32, high: f32) -> Vec<f32> {
        (0..count).map(|_| self.random.between(low, high)).collect()
    }

    /// A weight that arrives in two slabs whose border is aligned to nothing.
    pub fn weight(&mut self, role: Role, format: Format, outputs: usize, inputs: usize) -> WeightId {
        let slabs = [0..outputs / 3, outputs / 3..outputs].map(|outputs| {
            let data = match format {
                Format::Dense(float) => {
                    SlabData::Dense(Floats::from_f32(float, &self.numbers(outputs.len() * inputs, -0.2, 0.2)))
                }
                Format::Quantized(grouping) => {
                    SlabData::Quantized(Quantized::random(grouping, outputs.len(), inputs, 0.2, &mut self.random))
                }
            };
            Slab { outputs, inputs: 0..inputs, data }
        });
        self.weights.push((WeightSpec { role, format, outputs, inputs }, slabs.into()));
        WeightId(self.weights.len() - 1)
    }

    pub fn weight_of(&mut self, role: Role, inputs: usize, numbers: &[f32]) -> WeightId {
        let outputs = numbers.len() / inputs;
        let slab = Slab {
            outputs: 0..outputs,
            inputs: 0..inputs,
            data: SlabData::Dense(Floats::from_f32(Float::F32, numbers)),
        };
        self.weights.push((WeightSpec { role, format: Format::Dense(Float::F32), outputs, inputs }, vec![slab]));
        WeightId(self.weights.len() - 1)
    }

    pub fn norm(&mut self, width: usize) -> (Norm, Vec<f32>) {
        let gains = self.numbers(width, 0.5, 2.0);
        (Norm { gains: self.weight_of(Role::Vector, 1, &gains), epsilon: 0.01 }, gains)
    }

    /// A value whose rows are those of `table`, by token.
    pub fn input(&mut self, width: usize, table: &[f32]) -> ValueId {
        let (table, output) = (self.weight_of(Role::Table, width, table), self.graph.value(Rows::Tokens, width));
        self.graph.ops.push(Op::Embed { table, output });
        output
    }

    pub fn any_input(&mut self, width: usize) -> ValueId {
        let table = self.numbers(TOKENS * width, -2.0, 2.0);
        self.input(width, &table)
    }

    /// An input that, times `gains`, is whole multiples of a step, with 127 steps in every four numbers.
    /// The step differs from row to row, and from one `group` of numbers to the next.
    pub fn int8_input(&mut self, gains: &[f32], group: usize) -> ValueId {
        let steps = self.numbers(TOKENS * gains.len() / group, 0.002, 0.02);
        let table = gains.iter().cycle().take(TOKENS * gains.len()).enumerate().map(|(at, gain)| {
            let level = if at % 4 == 0 { 254 * self.random.below(2) } else { self.random.below(255) };
            (level as f32 - 127.0) * steps[at / group] / gain
        });
        let table: Vec<f32> = table.collect();
        self.input(gains.len(), &table)
    }

    pub fn test(&mut self, op: Op) {
        self.subject = self.graph.ops.len();
        self.graph.ops.push(op);
    }

    /// Adds a step with a span for each of up to three sequences. Their pages are interleaved and run backwards.
    pub fn step(&mut self, spans: &[std::ops::Range<usize>]) -> &mut Step {
        let mut step = Step::default();
        for (sequence, positions) in spans.iter().enumerate().filter(|(_, positions)| !positions.is_empty()) {
            step.tokens.extend(positions.clone().map(|_| TokenId(self.random.below(TOKENS) as u32)));
            let pages =
                (0..positions.end.div_ceil(PAGE_TOKENS)).map(|page| self.limits.pages - 1 - 3 * page - sequence);
            step.spans
                .push(Span { positions: positions.clone(), pages: pages.map(|page| PageId(page as u32)).collect() });
        }
        self.steps.push_mut(step)
    }

    /// The kernel of the op under test, and each step's output.
    pub async fn run(&self, backend: &mut dyn Backend) -> Result<(String, Vec<Output>)> {
        for (index, (spec, slabs)) in self.weights.iter().enumerate() {
            backend.allocate(WeightId(index), spec)?;
            for slab in slabs {
                backend.upload(WeightId(index), slab.clone()).await?;
            }
        }
        let mut program = backend.compile(&self.graph, self.limits).await?;
        let mut outputs = Vec::new();
        for step in &self.steps {
            let ticket = backend.submit(program.id, step)?;
            outputs.push(backend.read(ticket).await?);
        }
        backend.release_program(program.id);
        (0..self.weights.len()).for_each(|index| backend.release_weight(WeightId(index)));
        Ok((program.kernels.swap_remove(self.subject), outputs))
    }
}
