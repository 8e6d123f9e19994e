//! Walks a graph for one step, handing each op to its kernel.

use std::collections::HashMap;
use std::sync::OnceLock;

use halfbyte_core::backend::{Limits, other_ranks};
use halfbyte_core::communicator::Communicator;
use halfbyte_core::graph::{Function, Graph, Norm, Op, Sample, ValueId};
use halfbyte_core::step::{Output, OutputRow, RecentTokens, RowOutput, Step};
use halfbyte_core::weights::WeightId;
use halfbyte_core::{Error, Result};

use crate::isa::Isa;
use crate::kernels::activations::{ByteRows, FloatRows, grown};
use crate::kernels::attention::Attention;
use crate::kernels::cache::Cache;
use crate::kernels::map;
use crate::kernels::math::RmsNorm;
use crate::kernels::matmul::Epilogue;
use crate::kernels::panels::Panels;
use crate::kernels::rope::{Angles, Rope, slots};
use crate::kernels::screen::MAX_SHORTLIST;
use crate::pool::Pool;
use crate::weight::Weight;

pub struct Program {
    graph: Graph,
    limits: Limits,
    communicator: Option<Communicator>,
    recent_tokens: RecentTokens,
    caches: Vec<Cache>,
    values: Vec<Vec<f32>>,
    floats: FloatRows,
    bytes: ByteRows,
    logits: Vec<f32>,
}

impl Program {
    pub fn new(graph: &Graph, limits: Limits, communicator: Option<Communicator>) -> Result<Self> {
        let caches = graph.caches.iter().map(|&shape| Cache::new(shape, limits.pages[shape.pool.0]));
        Ok(Self {
            graph: graph.clone(),
            caches: caches.collect::<Result<_>>()?,
            limits,
            communicator,
            recent_tokens: RecentTokens::default(),
            values: vec![Vec::new(); graph.values.len()],
            floats: FloatRows::default(),
            bytes: ByteRows::default(),
            logits: Vec::new(),
        })
    }

    pub fn run<I: Isa>(
        &mut self,
        isa: I,
        pool: &mut Pool,
        weights: &HashMap<WeightId, Weight>,
        step: &Step,
    ) -> Result<Output> {
        self.limits.check(&self.graph, step)?;
        let step = &*self.recent_tokens.resolve(step);
        let Self { graph, communicator, caches, values, floats, bytes, logits, .. } = self;
        for (numbers, value) in values.iter_mut().zip(&graph.values) {
            numbers.resize(step.height(value.rows) * value.width, 0.0);
        }
        let angles = Vec::from_iter(graph.rotaries.iter().map(|rotary| Angles::new(rotary, step)));
        let slots = Vec::from_iter(graph.pool_ids().map(|pool| slots(pool, step)));
        let mut run = Run { isa, pool, weights: Weights(weights), floats, bytes };
        let mut result = Output::default();
        let width = |value: ValueId| graph.values[value.0].width;

        for op in &graph.ops {
            match op {
                Op::Embed { table, output } => {
                    let Weight::Dense(table, _) = run.weights.get(*table)? else { return Err(misused(*table)) };
                    for (token, row) in step.tokens.iter().zip(values[output.0].chunks_mut(width(*output))) {
                        table.read_row(isa, token.index(), row);
                    }
                }
                Op::Feed { port, output } => {
                    for feed in step.feeds_of(*port) {
                        values[output.0][feed.first_row * width(*output)..][..feed.numbers.len()]
                            .copy_from_slice(&feed.numbers);
                    }
                }
                Op::Linear(op) => {
                    let (input, output) = operands(values, op.input, op.output)?;
                    let bias = op.bias.map(|bias| run.weights.vector(bias)).transpose()?;
                    let rows: Vec<_> = input.chunks(width(op.input)).collect();
                    run.matmul(&rows, op.norm, op.weight, Epilogue { bias, residual: op.residual, output })?;
                }
                Op::Map(op) => {
                    let (input, output) = operands(values, op.input, op.output)?;
                    let (function, skip) = run.weights.function(op.function)?;
                    let mut rows: Vec<_> = input.chunks(width(op.input)).skip(skip).collect();
                    if graph.values[op.input.0].rows != graph.values[op.output.0].rows {
                        rows = step.output_rows.iter().map(|output_row| rows[output_row.row]).collect();
                    }
                    function.run(isa, run.pool, &rows, output, width(op.output));
                }
                Op::Rope(op) => {
                    let (qkv, queries) = operands(values, op.qkv, op.queries)?;
                    let rope = Rope {
                        angles: &angles[op.rotary.0],
                        slots: &slots[graph.caches[op.cache.0].pool.0],
                        qkv,
                        query_norm: run.weights.norm(op.query_norm)?,
                        key_norm: run.weights.norm(op.key_norm)?,
                    };
                    rope.run(isa, run.pool, &mut caches[op.cache.0], queries, width(op.queries));
                }
                Op::Attention(op) => {
                    let (queries, output) = operands(values, op.queries, op.output)?;
                    let attention = Attention { step, op, cache: &caches[op.cache.0], queries };
                    attention.run(isa, run.pool, output);
                }
                Op::Gather { input, output } => {
                    let width = width(*input);
                    let (input, output) = operands(values, *input, *output)?;
                    for (output_row, row) in step.output_rows.iter().zip(output.chunks_mut(width)) {
                        row.copy_from_slice(&input[output_row.row * width..][..width]);
                    }
                }
                Op::Sample(op) => {
                    let rows: Vec<_> = values[op.input.0].chunks(width(op.input)).collect();
                    result.row_outputs = run.sample(op, &rows, &step.output_rows, logits)?;
                }
                Op::AllReduce(value) => other_ranks(communicator.as_ref())?.all_reduce(&mut values[value.0])?,
                Op::Tap(value) => result.taps.push(values[value.0].clone()),
            }
        }
        self.recent_tokens.record(&result);
        Ok(result)
    }
}

fn operands(values: &mut [Vec<f32>], input: ValueId, output: ValueId) -> Result<(&[f32], &mut [f32])> {
    let [input, output] = values
        .get_disjoint_mut([input.0, output.0])
        .map_err(|cause| Error::Backend(format!("an op reads {input:?} and writes {output:?}: {cause}")))?;
    Ok((input, output))
}

fn misused(id: WeightId) -> Error {
    Error::Backend(format!("{id:?} is missing, or not the kind of weight that its op needs"))
}

#[derive(Clone, Copy)]
struct Weights<'a>(&'a HashMap<WeightId, Weight>);

impl<'a> Weights<'a> {
    fn get(self, id: WeightId) -> Result<&'a Weight> {
        self.0.get(&id).ok_or_else(|| misused(id))
    }

    fn vector(self, id: WeightId) -> Result<&'a [f32]> {
        if let Weight::Vector(numbers) = self.get(id)? { Ok(numbers) } else { Err(misused(id)) }
    }

    /// With the rows that it skips.
    fn function(self, function: Function) -> Result<(map::Function<'a>, usize)> {
        let function = match function {
            Function::LayerNorm { gains, bias, epsilon } => {
                map::Function::LayerNorm(RmsNorm { gains: self.vector(gains)?, epsilon }, self.vector(bias)?)
            }
            Function::Gelu => map::Function::Gelu,
            Function::Add { gains } => map::Function::Add(gains.map(|gains| self.vector(gains)).transpose()?),
            Function::Copy { skip, column } => return Ok((map::Function::Copy(column), skip)),
            Function::Permute { order } => map::Function::Permute(self.vector(order)?),
        };
        Ok((function, 0))
    }

    fn norm(self, norm: Option<Norm>) -> Result<Option<RmsNorm<'a>>> {
        norm.map(|Norm { gains, epsilon }| Ok(RmsNorm { gains: self.vector(gains)?, epsilon })).transpose()
    }
}

/// What matmuls need, for one step.
struct Run<'a, I> {
    isa: I,
    pool: &'a mut Pool,
    weights: Weights<'a>,
    floats: &'a mut FloatRows,
    bytes: &'a mut ByteRows,
}

impl<I: Isa> Run<'_, I> {
    fn matmul(&mut self, rows: &[&[f32]], norm: Option<Norm>, weight: WeightId, epilogue: Epilogue) -> Result<()> {
        let norm = self.weights.norm(norm)?;
        match self.weights.get(weight)? {
            Weight::Dense(dense, _) => {
                self.floats.fill(self.isa, self.pool, norm, rows, dense.spec.inputs);
                dense.matmul(self.isa, self.pool, self.floats, epilogue);
            }
            Weight::Quantized(panels) => self.matmul_quantized(rows, norm, panels, epilogue),
            Weight::Vector(_) => return Err(misused(weight)),
        }
        Ok(())
    }

    /// With a norm, leaves the normalised rows in `self.floats`.
    fn matmul_quantized(&mut self, rows: &[&[f32]], norm: Option<RmsNorm>, panels: &Panels, epilogue: Epilogue) {
        if norm.is_some() {
            self.floats.fill(self.isa, self.pool, norm, rows, panels.spec.inputs);
            let normalized: Vec<_> = (0..rows.len()).map(|row| self.floats.row(row)).collect();
            self.bytes.fill(self.isa, self.pool, &normalized, panels.layout.blocking);
        } else {
            self.bytes.fill(self.isa, self.pool, rows, panels.layout.blocking);
        }
        panels.matmul(self.isa, self.pool, self.bytes, epilogue);
    }

    /// Sends each output row through the screen if a shortlist decides it, and through the full head if not.
    fn sample(
        &mut self,
        op: &Sample,
        rows: &[&[f32]],
        output_rows: &[OutputRow],
        logits: &mut Vec<f32>,
    ) -> Result<Vec<RowOutput>> {
        let (vocabulary, screen) = match self.weights.get(op.head)? {
            Weight::Dense(dense, screen) => (dense.spec.outputs, screen.as_ref().map(|screen| (dense, screen))),
            Weight::Quantized(panels) => (panels.spec.outputs, None),
            Weight::Vector(_) => return Err(misused(op.head)),
        };
        let is_short = |output_row: &OutputRow| {
            !output_row.wants_logits && output_row.sampling.shortlist().is_some_and(|k| k <= MAX_SHORTLIST)
        };
        let is_screened = |&index: &usize| screen.is_some() && is_short(&output_rows[index]);
        let (short, full): (Vec<_>, _) = (0..output_rows.len()).partition(is_screened);
        let row_outputs: Vec<OnceLock<RowOutput>> = output_rows.iter().map(|_| OnceLock::new()).collect();

        for (indices, screen) in [(short, screen), (full, None)] {
            let rows: Vec<_> = indices.iter().map(|&index| rows[index]).collect();
            let logits = grown(logits, rows.len() * vocabulary);
            let epilogue = Epilogue { bias: None, residual: false, output: logits };
            match screen {
                Some((_, screen)) => {
                    self.matmul_quantized(&rows, self.weights.norm(Some(op.norm))?, &screen.copy, epilogue)
                }
                None => self.matmul(&rows, Some(op.norm), op.head, epilogue)?,
            }
            let isa = self.isa;
            let normalized = &*self.floats;
            self.pool.run_chunks(logits, vocabulary, 1, |row, logits| {
                let OutputRow { sampling, wants_logits, .. } = &output_rows[indices[row]];
                let copy = wants_logits.then(|| logits.to_vec());
                let token = match screen {
                    Some((head, screen)) => screen.sample(isa, head, normalized.row(row), logits, sampling),
                    None => sampling.sample(logits),
                };
                row_outputs[indices[row]].get_or_init(|| RowOutput { token, logits: copy });
            });
        }
        Ok(row_outputs.into_iter().filter_map(OnceLock::into_inner).collect())
    }
}
