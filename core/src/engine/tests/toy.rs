//! The scheduler against a toy model whose "keys" are a hash chain of the tokens, so any paging fault shows.
//! Its recurrent state is the latest key.

use std::collections::{HashMap, VecDeque};

use crate::TokenId;
use crate::backend::Limits;
use crate::engine::batch::Results;
use crate::engine::scheduler::Scheduler;
use crate::engine::{EngineConfig, Event, Request, RequestId};
use crate::graph::{AdapterId, CachePool, Graph, PoolId};
use crate::random::draw;
use crate::step::{Output, PAGE_TOKENS, RecentTokens, RowOutput, Span, Step};

pub const VOCABULARY: usize = 50;
/// Logits that follow this token are NaN.
pub const POISON: TokenId = TokenId(VOCABULARY as u32);

/// What the cache holds for one token.
#[derive(Clone, Copy, Default)]
pub struct Key {
    hash: u64,
    hash_before: u64,
    /// The newest last.
    recent: [u32; 7],
}

impl Key {
    pub fn after(tokens: &[TokenId], adapter: Option<AdapterId>) -> Self {
        let start = Self { hash: adapter.map_or(0, |adapter| u64::from(adapter.0) + 1), ..Self::default() };
        tokens.iter().fold(start, |key, &token| key.then(token))
    }

    pub fn then(mut self, token: TokenId) -> Self {
        self.recent.rotate_left(1);
        self.recent[6] = token.0;
        Self { hash: draw(self.hash, token.0.into()), hash_before: self.hash, ..self }
    }

    /// It mostly repeats itself, so that some drafts are right and some wrong. The rest depend on `penalized`, the sum
    /// of the tokens that penalties count.
    pub fn next_token(self, penalized: u64) -> Option<TokenId> {
        let fresh = ((self.hash >> 8) + penalized) % VOCABULARY as u64;
        let token = if self.hash >> 61 > 0 { self.recent[0] } else { fresh as u32 };
        (self.recent[6] != POISON.0).then_some(TokenId(token))
    }
}

/// One pool with full attention, one step in flight and no speculation.
pub fn config(rows: usize, output_rows: usize, pages: usize) -> EngineConfig {
    EngineConfig {
        limits: Limits { rows, output_rows, pages: vec![pages], slots: 0, steps_in_flight: 1 },
        pools: vec![CachePool { window: None }],
        context: usize::MAX,
        vocabulary: VOCABULARY + 1,
        speculation_budget: 0,
        idle_cache_tokens: None,
    }
}

/// The results of a model that does not embed.
pub fn sampled(rows: Vec<RowOutput>) -> Results<'static> {
    Results { sampled: rows, tapped: None }
}

pub fn request(length: usize, max_tokens: usize) -> Request {
    Request { prompt: (0..length).map(|at| TokenId((at % 7) as u32)).collect(), max_tokens, ..Request::default() }
}

pub struct Toy {
    pub scheduler: Scheduler,
    pub events: HashMap<RequestId, Vec<Event>>,
    /// Every step so far, with how many were in flight before it.
    pub submitted: Vec<(Step, usize)>,
    limits: Limits,
    graph: Graph,
    /// By pool and place.
    caches: Vec<Vec<Key>>,
    /// By slot.
    states: Vec<Key>,
    recent_tokens: RecentTokens,
    in_flight: VecDeque<Output>,
}

impl Toy {
    pub fn new(config: EngineConfig) -> Self {
        Self {
            events: HashMap::new(),
            submitted: Vec::new(),
            limits: config.limits.clone(),
            graph: Graph { pools: config.pools.clone(), ..Graph::default() },
            caches: config.limits.pages.iter().map(|pages| vec![Key::default(); pages * PAGE_TOKENS]).collect(),
            states: vec![Key::default(); config.limits.slots],
            recent_tokens: RecentTokens::default(),
            in_flight: VecDeque::new(),
            scheduler: Scheduler::new(config),
        }
    }

    pub fn add(&mut self, id: u64, request: Request) {
        self.scheduler.add(RequestId(id), request).unwrap();
    }

    /// Does what `Engine::step` does, and says whether there was a step to read.
    pub fn step(&mut self) -> bool {
        while let Some(batch) = self.scheduler.schedule() {
            self.limits.check(&self.graph, &batch.step).unwrap();
            let output = self.run(&self.recent_tokens.resolve(&batch.step));
            self.recent_tokens.record(&output);
            self.submitted.push((batch.step, self.in_flight.len()));
            self.in_flight.push_back(output);
        }
        let Some(output) = self.in_flight.pop_front() else {
            let stats = self.scheduler.stats();
            assert!(stats.requests == 0 || stats.awaiting_masks > 0, "work must advance");
            return false;
        };
        for (id, event) in self.scheduler.advance(sampled(output.row_outputs)) {
            self.events.entry(id).or_default().push(event);
        }
        true
    }

    /// Steps, and returns the newest step that was submitted.
    pub fn next_step(&mut self) -> &Step {
        assert!(self.step());
        &self.submitted.last().unwrap().0
    }

    pub fn finish(&mut self) {
        while self.step() {}
    }

    pub fn tokens(&self, id: u64) -> Vec<TokenId> {
        let events = self.events.get(&RequestId(id)).into_iter().flatten();
        events.filter_map(|event| if let Event::Token(token) = event { Some(*token) } else { None }).collect()
    }

    /// How many of a request's tokens the prefix cache had.
    pub fn reused(&self, id: u64) -> usize {
        if let Event::Reused(tokens) = self.events[&RequestId(id)][0] { tokens } else { 0 }
    }

    fn key(&mut self, pool: PoolId, span: &Span, position: usize) -> &mut Key {
        &mut self.caches[pool.0][span.page(pool, position).index() * PAGE_TOKENS + position % PAGE_TOKENS]
    }

    /// As in a real layer, every row writes the cache before any reads it.
    fn run(&mut self, step: &Step) -> Output {
        let mut keys = Vec::new();
        for ((span, position), &token) in step.places().zip(&step.tokens) {
            let before = position.checked_sub(1).map(|before| *self.key(PoolId(0), span, before));
            let before = before.unwrap_or(Key::after(&[], span.adapter));
            if position == span.positions.start && !self.states.is_empty() {
                let state = span.state.read.map_or(Key::after(&[], span.adapter), |slot| self.states[slot.index()]);
                assert_eq!(state.hash, before.hash, "a foreign state at {position}");
            }
            let key = *keys.push_mut(before.then(token));
            for pool in self.graph.pool_ids() {
                *self.key(pool, span, position) = key;
            }
            if let Some(slot) = span.state.written_at(position) {
                self.states[slot.index()] = key;
            }
        }
        for ((span, position), key) in step.places().zip(&keys) {
            for pool in self.graph.pool_ids() {
                let mut expected = key.hash;
                for visible in (self.graph.pools[pool.0].first_needed(position)..=position).rev() {
                    let found = *self.key(pool, span, visible);
                    assert_eq!(found.hash, expected, "{pool:?} has a foreign key at {visible}");
                    expected = found.hash_before;
                }
            }
        }
        let positions = Vec::from_iter(step.places().map(|(_, position)| position));
        let row_outputs = step.output_rows.iter().map(|output_row| {
            let counted = output_row.sampling.penalties.entries().iter();
            let penalized = counted.map(|entry| u64::from(entry.token.0 * entry.count)).sum();
            RowOutput {
                token: keys[output_row.row].next_token(penalized),
                logits: output_row.wants_logits.then(|| vec![positions[output_row.row] as f32]),
            }
        });
        Output { row_outputs: row_outputs.collect(), taps: Vec::new() }
    }
}
