//! The scheduler against a toy model whose "keys" are a hash chain of the tokens, so any paging fault shows.
//! Its recurrent state is the latest key.

use std::collections::{HashMap, VecDeque};

use crate::TokenId;
use crate::backend::{Limits, ProgramId};
use crate::engine::batch::Results;
use crate::engine::scheduler::Scheduler;
use crate::engine::{DraftCosts, DrafterConfig, EngineConfig, Event, HostNorm, MtpNorms, Request, RequestId};
use crate::graph::{AdapterId, CachePool, Graph, PoolId};
use crate::random::draw;
use crate::step::{Output, PAGE_TOKENS, RecentTokens, RowOutput, Span, Step};

pub const VOCABULARY: usize = 50;
/// Logits that follow this token are NaN.
pub const POISON: TokenId = TokenId(VOCABULARY as u32);
/// After this token the model never repeats itself, so that prompt lookup finds nothing.
pub const RESTLESS: TokenId = TokenId(VOCABULARY as u32 + 1);
/// The width of a hidden state.
const HIDDEN: usize = 64;

/// What the cache holds for one token.
#[derive(Clone, Copy, Default)]
pub struct Key {
    hash: u64,
    hash_before: u64,
    /// The newest last.
    recent: [u32; 7],
    /// Whether [`RESTLESS`] has occurred.
    is_restless: bool,
}

impl Key {
    pub fn after(tokens: &[TokenId], adapter: Option<AdapterId>) -> Self {
        let start = Self { hash: adapter.map_or(0, |adapter| u64::from(adapter.0) + 1), ..Self::default() };
        tokens.iter().fold(start, |key, &token| key.then(token))
    }

    pub fn then(mut self, token: TokenId) -> Self {
        self.recent.rotate_left(1);
        self.recent[6] = token.0;
        let is_restless = self.is_restless || token == RESTLESS;
        Self { hash: draw(self.hash, token.0.into()), hash_before: self.hash, is_restless, ..self }
    }

    /// It mostly repeats itself, so that some drafts are right and some wrong. The rest depend on `penalized`, the sum
    /// of the tokens that penalties count.
    pub fn next_token(self, penalized: u64) -> Option<TokenId> {
        let fresh = ((self.hash >> 8) + penalized) % VOCABULARY as u64;
        let token = if self.hash >> 61 > 0 && !self.is_restless { self.recent[0] } else { fresh as u32 };
        (self.recent[6] != POISON.0).then_some(TokenId(token))
    }
}

/// One pool with full attention, one step in flight and no speculation.
pub fn config(rows: usize, output_rows: usize, pages: usize) -> EngineConfig {
    EngineConfig {
        limits: Limits { rows, output_rows, pages: vec![pages], slots: 0, steps_in_flight: 1 },
        pools: vec![CachePool { window: None }],
        context: usize::MAX,
        vocabulary: VOCABULARY + 2,
        adapters: 2,
        speculation_budget: 0,
        idle_cache_tokens: None,
        drafter: None,
    }
}

/// The results of a model that does not embed.
pub fn sampled(rows: Vec<RowOutput>) -> Results<'static> {
    Results { sampled: rows, tapped: None, hidden: None }
}

pub fn request(length: usize, max_tokens: usize) -> Request {
    Request { prompt: (0..length).map(|at| TokenId((at % 7) as u32)).collect(), max_tokens, ..Request::default() }
}

/// A drafter for the toy model, with its memory.
pub fn drafter(limits: Limits, pools: Vec<CachePool>, costs: DraftCosts, is_mtp: bool) -> DrafterConfig {
    let norm = HostNorm { gains: vec![1.0; HIDDEN], epsilon: 0.0 };
    let mtp = is_mtp.then(|| MtpNorms { base: norm.clone(), head: norm });
    DrafterConfig { program: ProgramId(1), limits, pools, context: usize::MAX, costs, mtp }
}

/// A program: the model, or its drafter.
struct Model {
    limits: Limits,
    graph: Graph,
    /// By pool and place.
    caches: Vec<Vec<Key>>,
    /// By slot.
    states: Vec<Key>,
    recent_tokens: RecentTokens,
}

pub struct Toy {
    pub scheduler: Scheduler,
    pub events: HashMap<RequestId, Vec<Event>>,
    /// Every step of the model so far, with how many were in flight before it.
    pub submitted: Vec<(Step, usize)>,
    /// How often the drafter draws what the model would, in percent.
    pub agreement: u64,
    model: Model,
    drafter: Option<Model>,
    has_mtp: bool,
    /// The key that each hidden state stands for, by its hash.
    hidden_states: HashMap<u64, Key>,
    /// The latest key after each run of six tokens, for a draft model that has not read how the sequence began.
    after_run: HashMap<[u32; 6], Key>,
    in_flight: VecDeque<Output>,
}

impl Toy {
    pub fn new(config: EngineConfig) -> Self {
        Self {
            events: HashMap::new(),
            submitted: Vec::new(),
            agreement: 100,
            model: Model::new(&config.limits, &config.pools),
            drafter: config.drafter.as_ref().map(|drafter| Model::new(&drafter.limits, &drafter.pools)),
            has_mtp: config.drafter.as_ref().is_some_and(|drafter| drafter.mtp.is_some()),
            hidden_states: HashMap::new(),
            after_run: HashMap::new(),
            in_flight: VecDeque::new(),
            scheduler: Scheduler::new(config),
        }
    }

    pub fn add(&mut self, id: u64, request: Request) {
        self.scheduler.add(RequestId(id), request).unwrap();
    }

    /// Does what `Engine::step` does, and says whether there was a step to read.
    pub fn step(&mut self) -> bool {
        self.scheduler.start_drafts();
        while let Some(step) = self.scheduler.schedule_drafts() {
            assert!(self.in_flight.is_empty(), "the drafter must not overtake the model");
            let output = self.draft(step);
            self.scheduler.advance_drafts(&output);
        }
        while let Some(batch) = self.scheduler.schedule() {
            self.model.limits.check(&self.model.graph, &batch.step).unwrap();
            let step = self.model.recent_tokens.resolve(&batch.step);
            let keys = self.model.run(&step);
            keys.iter().for_each(|&key| self.remember(key));
            let output = Output { row_outputs: sample(&step, &keys), taps: self.tap(keys.into_iter()) };
            self.model.recent_tokens.record(&output);
            self.submitted.push((batch.step, self.in_flight.len()));
            self.in_flight.push_back(output);
        }
        let Some(mut output) = self.in_flight.pop_front() else {
            let stats = self.scheduler.stats();
            assert!(stats.requests == 0 || stats.awaiting_masks > 0, "work must advance");
            return false;
        };
        for (id, event) in self.scheduler.advance(Results { hidden: output.taps.pop(), ..sampled(output.row_outputs) })
        {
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

    /// A drafter is the model again, with mistakes. An MTP head goes on from the keys that it is fed.
    fn draft(&mut self, mut step: Step) -> Output {
        let drafter = self.drafter.as_mut().unwrap();
        let fed = Vec::from_iter(step.feeds.drain(..).flat_map(|feed| feed.numbers));
        drafter.limits.check(&drafter.graph, &step).unwrap();
        let mut keys = drafter.run(&step);
        if self.has_mtp {
            assert_eq!(fed.len(), keys.len() * HIDDEN);
            let hash = |row: &[f32]| row.iter().rev().fold(0, |hash, &bit| hash << 1 | u64::from(bit > 0.0));
            let rows = fed.chunks(HIDDEN).zip(&step.tokens);
            keys = rows.map(|(row, &token)| self.hidden_states[&hash(row)].then(token)).collect();
        } else {
            step.output_rows.iter().for_each(|output| keys[output.row] = self.in_context(keys[output.row]));
        }
        let mut row_outputs = sample(&step, &keys);
        let sampled_keys = step.output_rows.iter().map(|output_row| keys[output_row.row]);
        for (row, key) in row_outputs.iter_mut().zip(sampled_keys.clone()) {
            if draw(key.hash, 0) % 100 >= self.agreement {
                row.token = row.token.map(|token| TokenId((token.0 + 1) % VOCABULARY as u32));
            }
        }
        Output { row_outputs, taps: self.tap(sampled_keys) }
    }

    fn remember(&mut self, key: Key) {
        self.hidden_states.insert(key.hash, key);
        self.after_run.insert(*key.recent.last_chunk().unwrap(), key);
    }

    /// The model's key where a draft model has `key`. They differ if the draft model has skipped tokens.
    fn in_context(&mut self, key: Key) -> Key {
        let found = if self.hidden_states.contains_key(&key.hash_before) {
            key
        } else {
            let Some(before) = self.after_run.get(key.recent.first_chunk().unwrap()) else { return key };
            before.then(TokenId(key.recent[6]))
        };
        self.remember(found);
        found
    }

    /// For an MTP head, a hidden state for each key: the bits of its hash as signs, which a norm leaves alone.
    fn tap(&mut self, keys: impl Iterator<Item = Key>) -> Vec<Vec<f32>> {
        if !self.has_mtp {
            return Vec::new();
        }
        let rows = keys.flat_map(|key| {
            self.remember(key);
            (0..HIDDEN).map(move |bit| if key.hash >> bit & 1 == 1 { 1.0 } else { -1.0 })
        });
        vec![rows.collect()]
    }
}

impl Model {
    fn new(limits: &Limits, pools: &[CachePool]) -> Self {
        Self {
            limits: limits.clone(),
            graph: Graph { pools: pools.into(), ..Graph::default() },
            caches: limits.pages.iter().map(|pages| vec![Key::default(); pages * PAGE_TOKENS]).collect(),
            states: vec![Key::default(); limits.slots],
            recent_tokens: RecentTokens::default(),
        }
    }

    fn key(&mut self, pool: PoolId, span: &Span, position: usize) -> &mut Key {
        &mut self.caches[pool.0][span.page(pool, position).index() * PAGE_TOKENS + position % PAGE_TOKENS]
    }

    /// As in a real layer, every row writes the cache before any reads it.
    fn run(&mut self, step: &Step) -> Vec<Key> {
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
        keys
    }
}

fn sample(step: &Step, keys: &[Key]) -> Vec<RowOutput> {
    let positions = Vec::from_iter(step.places().map(|(_, position)| position));
    let row_outputs = step.output_rows.iter().map(|output_row| {
        let counted = output_row.sampling.penalties.entries().iter();
        let penalized = counted.map(|entry| u64::from(entry.token.0 * entry.count)).sum();
        RowOutput {
            token: keys[output_row.row].next_token(penalized),
            logits: output_row.wants_logits.then(|| vec![positions[output_row.row] as f32]),
        }
    });
    row_outputs.collect()
}
