//! Builds a small graph with made-up weights around the op under test, and runs it.

use std::collections::VecDeque;
use std::ops::Range;

use crate::backend::{Backend, Limits};
use crate::graph::{Graph, Linear, Norm, Op, Rows, Value, ValueId};
use crate::random::Random;
use crate::step::{Lease, Output, PageId, Span, Step, pages_of};
use crate::weights::{Float, Floats, Format, Quantized, Role, Slab, SlabData, WeightId, WeightSpec};
use crate::{Result, TokenId};

/// Rows in each input table.
pub const TOKENS: usize = 61;
pub const STEPS_IN_FLIGHT: usize = 4;
const SLOTS: usize = 12;

pub struct Rig {
    pub random: Random,
    pub graph: Graph,
    pub steps: Vec<Step>,
    /// In each pool.
    pub pages: usize,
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
            pages: 64,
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
        let table = self.weight_of(Role::Table, width, table);
        let output = self.graph.value(Rows::Tokens, width);
        self.graph.ops.push(Op::Embed { table, scale: 1.0, output });
        output
    }

    pub fn any_input(&mut self, width: usize) -> ValueId {
        let table = self.numbers(TOKENS * width, -2.0, 2.0);
        self.input(width, &table)
    }

    /// An input that, times `gains`, is whole multiples of a step, with 127 steps in every four numbers.
    /// The step differs from row to row, and from one of `format`'s groups to the next.
    pub fn int8_input(&mut self, gains: &[f32], format: Format) -> ValueId {
        let group = if let Format::Quantized(grouping) = format { grouping.group } else { gains.len() };
        let steps = self.numbers(TOKENS * gains.len() / group, 0.002, 0.02);
        let table = gains.iter().cycle().take(TOKENS * gains.len()).enumerate().map(|(at, gain)| {
            let level = if at % 4 == 0 { 254 * self.random.below(2) } else { self.random.below(255) };
            (level as f32 - 127.0) * steps[at / group] / gain
        });
        let table: Vec<f32> = table.collect();
        self.input(gains.len(), &table)
    }

    /// Adds the op whose kernel the verdict names.
    pub fn test(&mut self, op: Op) {
        self.subject = self.graph.ops.len();
        self.graph.ops.push(op);
    }

    /// A value with the output rows of `input`.
    pub fn gather(&mut self, input: ValueId) -> ValueId {
        let output = self.graph.value(Rows::Outputs, self.graph.values[input.0].width);
        self.graph.ops.push(Op::Gather { input, output });
        output
    }

    /// A bare matmul, which the caller adds to the graph, and the value that it writes.
    pub fn projection(&mut self, input: ValueId, format: Format, outputs: usize) -> (Op, ValueId) {
        let Value { rows, width } = self.graph.values[input.0];
        let weight = self.weight(Role::Projection, format, outputs, width);
        let output = self.graph.value(rows, outputs);
        (Op::Linear(Linear::new(input, weight, output)), output)
    }

    /// Adds a step with a span for each of up to three sequences. Their pages are interleaved, run backwards, and differ
    /// from pool to pool. Those that a window has passed are left out.
    pub fn step(&mut self, spans: &[Range<usize>]) -> &mut Step {
        let mut step = Step::default();
        for (sequence, positions) in spans.iter().enumerate().filter(|(_, positions)| !positions.is_empty()) {
            step.tokens.extend(positions.clone().map(|_| TokenId(self.random.below(TOKENS) as u32)));
            let leases = self.graph.pools.iter().enumerate().map(|(index, pool)| {
                let needed = pages_of(pool.first_needed(positions.start)..positions.end);
                let id = |page: usize| PageId((self.pages - 1 - 3 * page - sequence - index) as u32);
                Lease { first: needed.start, pages: needed.map(id).collect() }
            });
            step.spans.push(Span::new(positions.clone(), leases.collect()));
        }
        self.steps.push_mut(step)
    }

    /// Adds a step of each height.
    pub fn steps_of(&mut self, heights: &[usize]) {
        for rows in heights {
            self.step(&[0..rows / 2, 0..rows - rows / 2]);
        }
    }

    /// The kernel of the op under test, and each step's output. As many steps as allowed are in flight all along.
    pub async fn run(&self, backend: &mut dyn Backend) -> Result<(String, Vec<Output>)> {
        for (index, (spec, slabs)) in self.weights.iter().enumerate() {
            backend.allocate(WeightId(index), spec)?;
            for slab in slabs {
                backend.upload(WeightId(index), slab.clone()).await?;
            }
        }
        let pages = vec![self.pages; self.graph.pools.len()];
        let limits = Limits { rows: 256, output_rows: 16, pages, slots: SLOTS, steps_in_flight: STEPS_IN_FLIGHT };
        let mut program = backend.compile(&self.graph, limits, None).await?;

        let mut steps = self.steps.iter();
        let mut in_flight = VecDeque::new();
        let mut outputs = Vec::new();
        loop {
            for step in steps.by_ref().take(STEPS_IN_FLIGHT - in_flight.len()) {
                in_flight.push_back(backend.submit(program.id, step)?);
            }
            let Some(ticket) = in_flight.pop_front() else { break };
            outputs.push(backend.read(ticket).await?);
        }
        backend.release_program(program.id);
        for index in 0..self.weights.len() {
            backend.release_weight(WeightId(index));
        }
        Ok((program.kernels.swap_remove(self.subject), outputs))
    }
}
