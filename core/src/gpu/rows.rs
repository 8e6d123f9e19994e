//! Packs what a step's rows embed, where they are and how they sample: all that kernels read but attention's tasks.
//!
//! Sampled tokens stay on the device, in a ring with one bank of slots for each step in flight. A step writes its own
//! bank, and reads its pending tokens from the others.

use std::collections::HashMap;

use super::tables::{NONE, PENDING, Place, RowLease, SamplingRow, Shape, SpanRows};
use crate::backend::Limits;
use crate::graph::{Attention, Graph, Mask, PoolId, intern};
use crate::screen::exact_shortlist;
use crate::step::{OutputRow, PendingToken, Span, Step};

/// DeltaNet takes a span of up to this many rows a token at a time: a decoded token, with or without a draft.
const MAX_RECURRENT_ROWS: usize = 8;

/// The batch size of the CUDA graph that serves `rows` decoded rows.
pub fn bucket(rows: usize) -> usize {
    if rows <= 32 { rows.next_power_of_two() } else { rows.next_multiple_of(16) }
}

/// A packed step.
pub struct Inputs {
    /// The sizes of its tables.
    pub shape: Shape,
    /// The tables and the lists.
    pub words: Vec<u32>,
    /// Where in the ring its first output row's token goes.
    pub first_token_slot: usize,
}

impl Inputs {
    /// Fills a fixed table.
    pub fn put<T: bytemuck::Pod>(&mut self, offset: usize, table: &[T]) {
        put(&mut self.words, offset, table);
    }

    /// Adds a list, and returns where it starts.
    pub fn append(&mut self, list: Vec<u32>) -> u32 {
        append(&mut self.words, list)
    }
}

/// Packs one program's steps, each once and in order.
pub struct RowEncoder {
    pools: usize,
    has_states: bool,
    has_adapters: bool,
    /// What each plan of attention is for.
    pub plans: Vec<(PoolId, Mask)>,
    banks: usize,
    bank_slots: usize,
    /// The bank of the step that is packed next.
    bank: usize,
}

impl RowEncoder {
    /// Its first step takes the first bank.
    pub fn new(graph: &Graph, limits: &Limits) -> Self {
        let mut plans = Vec::new();
        for op in graph.attentions() {
            intern(&mut plans, (graph.caches[op.cache.0].pool, op.mask));
        }
        Self {
            pools: graph.pools.len(),
            has_states: !graph.states.is_empty(),
            has_adapters: graph.has_adapters(),
            plans,
            banks: limits.steps_in_flight,
            bank_slots: bucket(limits.output_rows),
            bank: 0,
        }
    }

    /// The slots in the ring of sampled tokens.
    pub fn token_slots(&self) -> usize {
        self.banks * self.bank_slots
    }

    /// The plan that an attention op of the graph follows.
    pub fn plan_of(&self, graph: &Graph, op: &Attention) -> usize {
        let own = (graph.caches[op.cache.0].pool, op.mask);
        self.plans.iter().take_while(|plan| **plan != own).count()
    }

    /// The step's shape, with no attention tasks yet.
    pub fn shape(&self, step: &Step) -> Shape {
        let stateful_spans = if self.has_states { &step.spans[..] } else { &[] };
        let chunked_spans = stateful_spans.iter().filter(|span| is_chunked(span)).count();
        Shape {
            rows: step.tokens.len(),
            output_rows: step.output_rows.len(),
            pools: self.pools,
            plans: self.plans.len(),
            has_leases: self.has_states || self.has_adapters,
            recurrent_spans: stateful_spans.len() - chunked_spans,
            chunked_spans,
            is_adapted: self.has_adapters && step.spans.iter().any(|span| span.adapter.is_some()),
            shortlisted: step.output_rows.iter().all(is_shortlisted),
            ..Shape::default()
        }
    }

    /// Packs a step into a shape that holds it. All fixed tables take `table_words`, and attention's are left as zeros.
    pub fn encode(&mut self, step: &Step, shape: Shape, table_words: usize) -> Inputs {
        let mut words = vec![0; table_words];
        let sampling = self.sampling_table(&step.output_rows, shape, &mut words);
        put(&mut words, 0, &sampling);
        put(&mut words, shape.places_offset(), &self.places(step, shape));
        for pool in (0..self.pools).map(PoolId) {
            let mut pages = Vec::from_iter(step.places().map(|(span, position)| span.page(pool, position).0));
            pages.resize(shape.rows, NONE);
            put(&mut words, shape.pages_offset(pool), &pages);
        }
        if shape.has_leases {
            put(&mut words, shape.leases_offset(), &leases(step, shape));
        }
        if self.has_states {
            put(&mut words, shape.spans_offset(), &span_rows(step, shape));
        }

        let first_token_slot = self.bank * self.bank_slots;
        self.bank = (self.bank + 1) % self.banks;
        Inputs { shape, words, first_token_slot }
    }

    fn slot(&self, token: PendingToken) -> u32 {
        let bank = (self.bank + self.banks - token.steps_ago) % self.banks;
        (bank * self.bank_slots + token.output_row) as u32
    }

    fn places(&self, step: &Step, shape: Shape) -> Vec<Place> {
        let mut places = vec![Place::default(); shape.rows.max(shape.output_rows)];
        for ((place, token), (_, position)) in places.iter_mut().zip(&step.tokens).zip(step.places()) {
            place.token = token.0;
            place.position = position as u32;
        }
        for &(row, token) in &step.pending_inputs {
            places[row].token = PENDING | self.slot(token);
        }
        for (place, output_row) in places.iter_mut().zip(&step.output_rows) {
            place.output_source = output_row.row as u32;
        }
        places
    }

    /// Each output row's sampling, whose lists it appends to `words`. Rows that only pad the step are greedy.
    fn sampling_table(&self, output_rows: &[OutputRow], shape: Shape, words: &mut Vec<u32>) -> Vec<SamplingRow> {
        let padding = OutputRow::default();
        let rows = output_rows.iter().chain(std::iter::repeat(&padding)).take(shape.output_rows);
        // Requests usually share one mask, which then goes up once.
        let mut mask_offsets = HashMap::new();
        let table = rows.enumerate().map(|(index, OutputRow { sampling, pending, .. })| {
            let penalties = &sampling.penalties;
            let entries = penalties
                .entries()
                .iter()
                .flat_map(|entry| [entry.token.0, entry.count << 1 | u32::from(entry.in_prompt), entry.bias.to_bits()]);
            let mask = sampling.allowed.as_ref().map(|mask| mask.words());
            let mask_offset = |mask: &[u32]| {
                *mask_offsets.entry(mask.as_ptr()).or_insert_with(|| append(words, mask.iter().copied()))
            };
            SamplingRow {
                key: sampling.key,
                temperature: sampling.temperature,
                top_p: sampling.top_p,
                log_min_p: sampling.min_p.ln().max(f32::MIN),
                shortlist: sampling.shortlist().map_or(0, |count| count.min(NONE as usize) as u32),
                mask: mask.map_or(NONE, mask_offset),
                mask_words: mask.map_or(0, |mask| mask.len() as u32),
                repetition: penalties.repetition,
                presence: penalties.presence,
                frequency: penalties.frequency,
                penalties: append(words, entries),
                penalty_count: penalties.entries().len() as u32,
                pending: append(words, pending.iter().map(|&token| self.slot(token))),
                pending_count: pending.len() as u32,
                token_slot: self.slot(PendingToken { steps_ago: 0, output_row: index }),
            }
        });
        table.collect()
    }
}

fn is_chunked(span: &Span) -> bool {
    span.positions.len() > MAX_RECURRENT_ROWS
}

/// Each span with its first row.
fn placed_spans(step: &Step) -> impl Iterator<Item = (u32, &Span)> {
    step.spans.iter().scan(0, |next_row, span| {
        let first_row = *next_row;
        *next_row += span.positions.len() as u32;
        Some((first_row, span))
    })
}

/// A row that only pads the step is a span of its own, with no slot and no adapter.
fn leases(step: &Step, shape: Shape) -> Vec<RowLease> {
    let mut leases = Vec::with_capacity(shape.rows);
    for (first_row, Span { positions, state, adapter, .. }) in placed_spans(step) {
        leases.extend(positions.clone().map(|position| RowLease {
            first_row,
            read_slot: state.read.map_or(NONE, |slot| slot.0),
            write_slot: state.written_at(position).map_or(NONE, |slot| slot.0),
            adapter: adapter.map_or(NONE, |adapter| adapter.0),
        }));
    }
    let padding = leases.len() as u32..shape.rows as u32;
    leases.extend(padding.map(|first_row| RowLease { first_row, read_slot: NONE, write_slot: NONE, adapter: NONE }));
    leases
}

/// In a shape with no chunked spans, all are recurrent.
fn span_rows(step: &Step, shape: Shape) -> Vec<SpanRows> {
    let mut recurrent = Vec::new();
    let mut chunked = Vec::new();
    for (first_row, span) in placed_spans(step) {
        let list = if shape.chunked_spans > 0 && is_chunked(span) { &mut chunked } else { &mut recurrent };
        list.push(SpanRows { first_row, rows: span.positions.len() as u32 });
    }
    recurrent.resize(shape.recurrent_spans, SpanRows::default());
    [recurrent, chunked].concat()
}

fn is_shortlisted(output_row: &OutputRow) -> bool {
    !output_row.wants_logits && exact_shortlist(&output_row.sampling).is_some()
}

fn put<T: bytemuck::Pod>(words: &mut [u32], offset: usize, table: &[T]) {
    let table = bytemuck::cast_slice(table);
    words[offset..][..table.len()].copy_from_slice(table);
}

fn append(words: &mut Vec<u32>, list: impl IntoIterator<Item = u32>) -> u32 {
    let offset = words.len() as u32;
    words.extend(list);
    offset
}
