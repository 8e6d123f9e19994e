//! Walks a graph for one step, handing each op to its kernel.

use std::collections::HashMap;

use halfbyte_core::backend::{Limits, other_ranks};
use halfbyte_core::communicator::Communicator;
use halfbyte_core::graph::{CacheId, Graph, Op, ValueId};
use halfbyte_core::screen::HeadCounts;
use halfbyte_core::step::{Output, PAGE_TOKENS, RecentTokens, Step};
use halfbyte_core::weights::WeightId;
use halfbyte_core::{Error, Result};

use crate::experts::Mixture;
use crate::head::Head;
use crate::isa::Isa;
use crate::kernels::activations::{ByteRows, FloatRows};
use crate::kernels::attention::{Attention, Parts};
use crate::kernels::cache::{Cache, Storage};
use crate::kernels::copy;
use crate::kernels::delta_net::DeltaNet;
use crate::kernels::full_attention::FullAttention;
use crate::kernels::lora::Lora;
use crate::kernels::matmul::Epilogue;
use crate::kernels::rope::{Angles, Rope, slots};
use crate::kernels::shorts::ShortRows;
use crate::kernels::slots::Slots;
use crate::memory::Buffer;
use crate::pool::Pool;
use crate::run::{Run, Weights, misused, pick};
use crate::weight::Weight;

pub struct Program {
    graph: Graph,
    limits: Limits,
    communicator: Option<Communicator>,
    recent_tokens: RecentTokens,
    caches: Vec<Cache>,
    states: Slots,
    values: Vec<Vec<f32>>,
    /// By carried value.
    stores: HashMap<usize, Buffer>,
    floats: FloatRows,
    bytes: ByteRows,
    shorts: ShortRows,
    attention_parts: Parts,
    full_attention: FullAttention,
    mixture: Mixture,
    head: Head,
}

impl Program {
    pub fn new<I: Isa>(graph: &Graph, limits: Limits, communicator: Option<Communicator>) -> Result<Self> {
        let caches = graph.caches.iter().enumerate().map(|(layer, &shape)| {
            Cache::new(shape, Storage::of::<I>(graph, CacheId(layer)), limits.pages[shape.pool.0], layer)
        });
        let store = |value: &ValueId| {
            let bytes = limits.pages[0] * PAGE_TOKENS * graph.values[value.0].width * size_of::<f32>();
            Ok((value.0, Buffer::sparse_in_huge_pages(bytes)?))
        };
        Ok(Self {
            graph: graph.clone(),
            stores: graph.carried.iter().map(store).collect::<Result<_>>()?,
            caches: caches.collect::<Result<_>>()?,
            states: Slots::new(&graph.states, limits.slots)?,
            limits,
            communicator,
            recent_tokens: RecentTokens::default(),
            values: vec![Vec::new(); graph.values.len()],
            floats: FloatRows::default(),
            bytes: ByteRows::default(),
            shorts: ShortRows::default(),
            attention_parts: Parts::default(),
            full_attention: FullAttention::default(),
            mixture: Mixture::default(),
            head: Head::default(),
        })
    }

    pub fn take_head_counts(&mut self) -> HeadCounts {
        self.head.take_counts()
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
        let Self { graph, communicator, caches, states, values, stores, floats, bytes, mixture, head, .. } = self;
        for (numbers, value) in values.iter_mut().zip(&graph.values) {
            numbers.resize(step.height(value.rows) * value.width, 0.0);
        }
        let angles = Vec::from_iter(graph.rotaries.iter().map(|rotary| Angles::new(rotary, step)));
        let slots = Vec::from_iter(graph.pool_ids().map(|pool| slots(pool, step)));
        let mut run = Run { isa, pool, weights: Weights(weights), floats, bytes, shorts: &mut self.shorts };
        let mut result = Output::default();
        let width = |value: ValueId| graph.values[value.0].width;

        let stage = step.stage.clone().unwrap_or_default();
        let stored =
            |value: ValueId| stage.first_row * width(value)..(stage.first_row + step.tokens.len()) * width(value);
        for &value in &stage.loads {
            values[value.0].copy_from_slice(&bytemuck::cast_slice(&stores[&value.0])[stored(value)]);
        }
        for index in step.ops(graph) {
            match &graph.ops[index] {
                Op::Embed { table, scale, output } => {
                    let Weight::Dense(table, _) = run.weights.get(*table)? else { return Err(misused(*table)) };
                    for (token, row) in step.tokens.iter().zip(values[output.0].chunks_mut(width(*output))) {
                        table.read_row(isa, token.index(), row);
                        row.iter_mut().for_each(|number| *number *= scale);
                    }
                }
                Op::Feed { port, output } => {
                    for feed in step.feeds_of(*port) {
                        copy::to_slice(
                            run.pool,
                            &feed.numbers,
                            &mut values[output.0][feed.first_row * width(*output)..],
                        );
                    }
                }
                Op::AddFeed { port, output, .. } => {
                    for feed in step.feeds_of(*port) {
                        let sums = &mut values[output.0][feed.first_row * width(*output)..];
                        sums.iter_mut().zip(&feed.numbers).for_each(|(sum, term)| *sum += term);
                    }
                }
                Op::Linear(op) => {
                    let (input, output) = operands(values, op.input, op.output)?;
                    let bias = op.bias.map(|bias| run.weights.vector(bias)).transpose()?;
                    let rows: Vec<_> = input.chunks(width(op.input)).collect();
                    let epilogue = Epilogue { bias, glu: op.glu, residual: op.residual, output };
                    run.matmul(&rows, op.norm, op.weight, epilogue)?;
                }
                Op::Experts(op) => mixture.run(&mut run, op, graph, values)?,
                Op::Lora(op) => {
                    let (input, output) = operands(values, op.input, op.output)?;
                    let adapters = step.adapters(graph.values[op.input.0].rows);
                    let lora = Lora::new(op, &adapters, run.weights.f16_table(op.a)?, run.weights.f16_table(op.b)?);
                    let rows: Vec<_> = input.chunks(width(op.input)).collect();
                    run.normalize(&pick(&rows, lora.rows()), op.norm, width(op.input))?;
                    lora.run(isa, run.pool, run.floats, output, width(op.output));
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
                    let is_gathered = graph.carried.is_empty() && is_only_gathered(op.output, &graph.ops[index + 1..]);
                    let attention = Attention { step, op, cache: &caches[op.cache.0], queries, is_gathered };
                    match run.weights.levels::<I>(graph, op) {
                        Some(levels) => self.full_attention.run(isa, run.pool, levels, &attention, output),
                        None => attention.run(isa, run.pool, &mut self.attention_parts, output),
                    }
                }
                Op::DeltaNet(op) => {
                    let [qkvz, gates, output] = distinct(values, [op.qkvz, op.gates, op.output])?;
                    let delta_net = DeltaNet {
                        spans: &step.spans,
                        shape: graph.states[op.state.0],
                        qkvz,
                        gates,
                        convolution: run.weights.vector(op.convolution)?,
                        a_log: run.weights.vector(op.a_log)?,
                        dt_bias: run.weights.vector(op.dt_bias)?,
                        norm: run.weights.rms_norm(op.norm)?,
                    };
                    delta_net.run(isa, run.pool, &states.layer(op.state), output);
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
                    result.row_outputs = head.sample(&mut run, op, &rows, &step.output_rows)?;
                }
                Op::AllReduce(value) => other_ranks(communicator.as_ref())?.all_reduce(&mut values[value.0])?,
                Op::Tap(value) => result.taps.push(copy::to_vec(run.pool, &values[value.0])),
            }
        }
        for (&index, store) in stores.iter_mut().filter(|(index, _)| stage.saves.contains(&ValueId(**index))) {
            bytemuck::cast_slice_mut(store)[stored(ValueId(index))].copy_from_slice(&values[index]);
        }
        self.recent_tokens.record(&result);
        Ok(result)
    }
}

/// Whether `later` ops read no more of `value` than its output rows.
fn is_only_gathered(value: ValueId, later: &[Op]) -> bool {
    later.iter().all(|op| matches!(op, Op::Gather { .. }) || !op.values().contains(&value))
}

fn operands(values: &mut [Vec<f32>], input: ValueId, output: ValueId) -> Result<(&[f32], &mut [f32])> {
    let [input, output] = distinct(values, [input, output])?;
    Ok((input, output))
}

fn distinct<const N: usize>(values: &mut [Vec<f32>], ids: [ValueId; N]) -> Result<[&mut Vec<f32>; N]> {
    values.get_disjoint_mut(ids.map(|id| id.0)).map_err(|cause| Error::Backend(format!("an op takes {ids:?}: {cause}")))
}
