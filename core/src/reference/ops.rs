//! What each op means.

use std::collections::HashMap;
use std::f64::consts::SQRT_2;

use super::delta_net::{self, State};
use super::experts;
use super::matrix::{Matrix, add, add_scaled, dot, fast_gelu, glu, rms_norm, sigmoid, softmax};
use crate::Result;
use crate::backend::other_ranks;
use crate::communicator::Communicator;
use crate::graph::{
    Attention, CacheId, DeltaNet, Experts, Function, Graph, Linear, Lora, Map, Norm, Op, Rope, RopePosition, Rotary,
    Sample,
};
use crate::step::{Output, PAGE_TOKENS, PageId, RowOutput, SlotId, Span, Step};
use crate::weights::{Role, WeightId};

/// A layer, a page, and a token of that page.
type CacheEntry = (usize, PageId, usize);

/// What lasts from step to step.
#[derive(Default)]
pub struct Memory {
    /// Each token's keys and its values.
    cache: HashMap<CacheEntry, (Vec<f32>, Vec<f32>)>,
    /// By layer and slot.
    states: HashMap<(usize, SlotId), State>,
    /// By carried value and row.
    stores: HashMap<(usize, usize), Vec<f32>>,
}

type Rows = Vec<Vec<f32>>;

struct Run<'a> {
    graph: &'a Graph,
    weights: &'a HashMap<WeightId, Matrix>,
    memory: &'a mut Memory,
    step: &'a Step,
    values: Vec<Rows>,
}

pub fn run(
    graph: &Graph,
    weights: &HashMap<WeightId, Matrix>,
    communicator: Option<&Communicator>,
    memory: &mut Memory,
    step: &Step,
) -> Result<Output> {
    let mut run = Run { graph, weights, memory, step, values: vec![Vec::new(); graph.values.len()] };
    let mut result = Output::default();
    let stage = step.stage.clone().unwrap_or_default();
    let stored_rows = stage.first_row..stage.first_row + step.tokens.len();
    for value in &stage.loads {
        run.values[value.0] = stored_rows.clone().map(|row| run.memory.stores[&(value.0, row)].clone()).collect();
    }
    for op in &graph.ops[step.ops(graph)] {
        match op {
            Op::Embed { table, scale, output } => {
                let rows = step.tokens.iter().map(|id| weights[table].row(id.index()));
                run.values[output.0] = rows.map(|row| row.iter().map(|x| x * scale).collect()).collect();
            }
            Op::Feed { port, output } => {
                let value = graph.values[output.0];
                let rows = &mut run.values[output.0];
                rows.resize(step.height(value.rows), vec![0.0; value.width]);
                for feed in step.feeds_of(*port) {
                    for (row, fed) in rows[feed.first_row..].iter_mut().zip(feed.numbers.chunks(value.width)) {
                        row.copy_from_slice(fed);
                    }
                }
            }
            Op::AddFeed { port, output, .. } => {
                for feed in step.feeds_of(*port) {
                    let rows = &mut run.values[output.0][feed.first_row..];
                    for (row, fed) in rows.iter_mut().zip(feed.numbers.chunks(graph.values[output.0].width)) {
                        add(row, fed);
                    }
                }
            }
            Op::Linear(op) => run.values[op.output.0] = run.linear(op),
            Op::Experts(op) => run.values[op.output.0] = run.experts(op),
            Op::Lora(op) => run.values[op.output.0] = run.lora(op),
            Op::Map(op) => run.values[op.output.0] = run.map(op),
            Op::Rope(op) => run.values[op.queries.0] = run.rope(op),
            Op::Attention(op) => run.values[op.output.0] = run.attention(op),
            Op::DeltaNet(op) => run.values[op.output.0] = run.delta_net(op),
            Op::Gather { input, output } => {
                run.values[output.0] =
                    step.output_rows.iter().map(|output_row| run.values[input.0][output_row.row].clone()).collect();
            }
            Op::Sample(op) => result.row_outputs = run.sample(op),
            Op::AllReduce(value) => {
                let mut numbers = run.values[value.0].concat();
                other_ranks(communicator)?.all_reduce(&mut numbers)?;
                run.values[value.0] = numbers.chunks(graph.values[value.0].width).map(Vec::from).collect();
            }
            Op::Tap(value) => result.taps.push(run.values[value.0].concat()),
        }
    }
    for value in &stage.saves {
        run.memory.stores.extend(stored_rows.clone().map(|row| (value.0, row)).zip(run.values[value.0].clone()));
    }
    Ok(result)
}

impl Run<'_> {
    fn normalize(&self, norm: Option<Norm>, row: &[f32]) -> Vec<f32> {
        let Some(Norm { gains, epsilon }) = norm else { return row.to_vec() };
        rms_norm(row, &self.weights[&gains].numbers, epsilon)
    }

    fn linear(&self, op: &Linear) -> Rows {
        let weight = &self.weights[&op.weight];
        let rows = self.values[op.input.0].iter().enumerate().map(|(index, row)| {
            let mut result = weight.matvec(&self.normalize(op.norm, row));
            if let Some(bias) = op.bias {
                add(&mut result, &self.weights[&bias].numbers);
            }
            if weight.spec.role == Role::Gated {
                let (gates, ups) = result.split_at(weight.spec.written_width());
                result = glu(op.glu, gates, ups);
            }
            if op.residual {
                add(&mut result, &self.values[op.output.0][index]);
            }
            result
        });
        rows.collect()
    }

    fn experts(&self, op: &Experts) -> Rows {
        let rows = self.values[op.input.0].iter().zip(&self.values[op.router_logits.0]).enumerate();
        let rows = rows.map(|(index, (row, logits))| {
            let row = self.normalize(Some(op.norm), row);
            let mut result = experts::mix(op, &self.weights[&op.gate_up], &self.weights[&op.down], logits, &row);
            if let Some(shared) = op.shared {
                add_scaled(&mut result, &self.values[shared.0][index], sigmoid(logits[op.experts]));
            }
            if op.residual {
                add(&mut result, &self.values[op.output.0][index]);
            }
            result
        });
        rows.collect()
    }

    fn lora(&self, op: &Lora) -> Rows {
        let mut rows = self.values[op.output.0].clone();
        let adapters = self.step.adapters(self.graph.values[op.input.0].rows);
        for ((result, row), adapter) in rows.iter_mut().zip(&self.values[op.input.0]).zip(adapters) {
            let row = self.normalize(op.norm, row);
            for update in op.updates_of(adapter) {
                for rank in update.ranks.clone() {
                    let weight = f64::from(update.scale) * dot(self.weights[&op.a].row(rank), &row);
                    add_scaled(&mut result[update.columns.clone()], self.weights[&op.b].row(rank), weight);
                }
            }
        }
        rows
    }

    fn map(&self, &Map { input, function, output }: &Map) -> Rows {
        let value = self.graph.values[output.0];
        let numbers = |id: WeightId| &self.weights[&id].numbers;
        let mut rows = self.values[output.0].clone();
        rows.resize(self.step.height(value.rows), vec![0.0; value.width]);
        for (index, row) in rows.iter_mut().enumerate() {
            let source =
                if self.graph.values[input.0].rows == value.rows { index } else { self.step.output_rows[index].row };
            let x = &self.values[input.0][source];
            match function {
                Function::LayerNorm { gains, bias, epsilon } => {
                    let mean = x.iter().copied().map(f64::from).sum::<f64>() / x.len() as f64;
                    let centred = Vec::from_iter(x.iter().map(|&x| (f64::from(x) - mean) as f32));
                    *row = self.normalize(Some(Norm { gains, epsilon }), &centred);
                    add(row, numbers(bias));
                }
                Function::Gelu => {
                    *row = x.iter().map(|&x| x * (0.5 * libm::erfc(-f64::from(x) / SQRT_2)) as f32).collect()
                }
                Function::RmsNorm(norm) => *row = self.normalize(Some(norm), x),
                Function::FastGelu(kind) => *row = x.iter().map(|&x| fast_gelu(kind, x)).collect(),
                Function::Add { gains } => {
                    let scaled = x.iter().enumerate().map(|(at, x)| x * gains.map_or(1.0, |id| numbers(id)[at]));
                    add(row, &Vec::from_iter(scaled));
                }
                Function::Copy { skip, column } => {
                    row[column..][..x.len()].copy_from_slice(&self.values[input.0][source + skip])
                }
                Function::Permute { order } => *row = numbers(order).iter().map(|&at| x[at as usize]).collect(),
                Function::AddNormed(norm) => add(row, &self.normalize(Some(norm), x)),
                Function::Gate => row.iter_mut().zip(x).for_each(|(number, &x)| *number *= sigmoid(x) as f32),
                Function::Glu(kind) => *row = glu(kind, &x[..value.width], &x[value.width..]),
            }
        }
        rows
    }

    fn rope(&mut self, op: &Rope) -> Rows {
        let shape = self.graph.caches[op.cache.0];
        let rotary = &self.graph.rotaries[op.rotary.0];
        let mut all_queries = Vec::new();
        let places = self.step.places().zip(self.step.rope_positions());
        for (row, ((span, position), rope_position)) in self.values[op.qkv.0].iter().zip(places) {
            let (queries, rest) = row.split_at(self.graph.values[op.queries.0].width);
            let (keys, values) = rest.split_at(shape.kv_heads * shape.head_dim);
            let rotate_heads = |heads: &[f32], norm| -> Vec<f32> {
                let heads = heads.chunks(shape.head_dim);
                heads.flat_map(|head| rotate(rotary, self.normalize(norm, head), rope_position)).collect()
            };
            let gain = rotary.query_gain(position);
            all_queries.push(rotate_heads(queries, op.query_norm).into_iter().map(|x| x * gain).collect());
            let round =
                |heads: &[f32]| heads.chunks(shape.head_dim).flat_map(|head| shape.format.round(head)).collect();
            let stored = (round(&rotate_heads(keys, op.key_norm)), round(values));
            self.memory.cache.insert(self.entry(op.cache, span, position), stored);
        }
        all_queries
    }

    fn attention(&self, op: &Attention) -> Rows {
        let head_dim = self.graph.caches[op.cache.0].head_dim;
        let rows = self.values[op.queries.0].iter().zip(self.step.places()).map(|(queries, (span, position))| {
            let visible = op.mask.visible(position, span.keys_end());
            let past =
                Vec::from_iter(visible.map(|position| &self.memory.cache[&self.entry(op.cache, span, position)]));
            let mut result = Vec::new();
            for (query, kv_head) in queries.chunks(head_dim).zip(&op.kv_head_of) {
                let head = kv_head * head_dim..(kv_head + 1) * head_dim;
                let scores = past.iter().map(|(keys, _)| dot(query, &keys[head.clone()]) * f64::from(op.scale));
                let probs = softmax(scores.collect());
                let terms = |at: usize| past.iter().zip(&probs).map(move |((_, values), p)| p * f64::from(values[at]));
                result.extend(head.map(|at| terms(at).sum::<f64>() as f32));
            }
            result
        });
        rows.collect()
    }

    fn delta_net(&mut self, op: &DeltaNet) -> Rows {
        let shape = self.graph.states[op.state.0];
        let [convolution, a_log, dt_bias, gains] =
            [op.convolution, op.a_log, op.dt_bias, op.norm.gains].map(|id| &self.weights[&id].numbers[..]);
        let layer = delta_net::Layer { shape, convolution, a_log, dt_bias, gains, epsilon: op.norm.epsilon };
        let states = &mut self.memory.states;
        let mut inputs = self.values[op.qkvz.0].iter().zip(&self.values[op.gates.0]);
        let mut rows = Vec::new();
        for Span { positions, state: lease, .. } in &self.step.spans {
            let mut state = lease.read.map_or_else(|| State::zeroed(shape), |slot| states[&(op.state.0, slot)].clone());
            for (position, (qkvz, gates)) in positions.clone().zip(&mut inputs) {
                rows.push(layer.advance(&mut state, qkvz, gates));
                states.extend(lease.written_at(position).map(|slot| ((op.state.0, slot), state.clone())));
            }
        }
        rows
    }

    fn entry(&self, cache: CacheId, span: &Span, position: usize) -> CacheEntry {
        (cache.0, span.page(self.graph.caches[cache.0].pool, position), position % PAGE_TOKENS)
    }

    fn sample(&self, op: &Sample) -> Vec<RowOutput> {
        let row_outputs = self.values[op.input.0].iter().zip(&self.step.output_rows).map(|(row, output_row)| {
            let logits = self.weights[&op.head].matvec(&self.normalize(Some(op.norm), row));
            RowOutput {
                token: output_row.sampling.sample(&mut logits.clone()),
                logits: output_row.wants_logits.then_some(logits),
            }
        });
        row_outputs.collect()
    }
}

fn rotate(rotary: &Rotary, mut head: Vec<f32>, position: RopePosition) -> Vec<f32> {
    let half = head.len() / 2;
    for (pair, (cos, sin)) in rotary.cos_sin(position).enumerate() {
        let x = head[pair];
        let y = head[pair + half];
        head[pair] = x * cos - y * sin;
        head[pair + half] = y * cos + x * sin;
    }
    head
}
