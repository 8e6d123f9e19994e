//! Decides what each step computes. Plain data goes in and out, so it is tested with no model.
//!
//! Requests run in order of arrival. Older ones are mostly decoding, so a long prefill only gets the rows that they
//! leave, and it shares those with short requests that came after it.
//! When pages run out the youngest is preempted; the oldest always fits, so work always advances.
//!
//! The sequences of a group count as one arrival: its second is younger than every caller's first, and so on.

use std::collections::VecDeque;

use super::batch::{Batch, Budget, Results};
use super::config::EngineConfig;
use super::drafter::{DraftStats, Drafter};
use super::memory::{SequenceMemory, longest_sequence, max_sequences};
use super::request::{Event, Request, RequestId};
use super::sequence::Sequence;
use super::shares::Shares;
use super::vision::Features;
use crate::graph::AdapterId;
use crate::image::Tile;
use crate::sampling::TokenMask;
use crate::step::{Output, Step};
use crate::{Error, Result};

/// A prefill that needs more steps than this is a long one.
const LONG_PREFILL_STEPS: usize = 4;

pub struct Scheduler {
    config: EngineConfig,
    memory: SequenceMemory,
    drafter: Option<Drafter>,
    waiting: VecDeque<Sequence>,
    /// The oldest first, as [`Self::rank_running`] counts age.
    running: Vec<Sequence>,
    /// Those that have left the queue since this was last cleared.
    pub started: Vec<RequestId>,
    steps_scheduled: u64,
    steps_read: u64,
    reused_tokens: u64,
    preemptions: u64,
}

/// What an engine is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EngineStats {
    /// Requests that have not ended.
    pub requests: usize,
    /// Requests that wait for memory or for a row.
    pub waiting: usize,
    /// Running requests that wait for a grammar's mask.
    pub awaiting_masks: usize,
    /// KV pages that they hold, over all pools, a drafter's included.
    pub held_pages: usize,
    /// Slots of recurrent state that they hold.
    pub held_slots: usize,
    /// Tokens that the prefix cache has saved from being computed, since the start.
    pub reused_tokens: u64,
    /// How often a request has gone back to the queue for lack of pages, or to give another caller a place.
    pub preemptions: u64,
    /// Tiles of images that have gone through the vision tower, since the start.
    pub encoded_tiles: u64,
    /// Steps of the model, since the start.
    pub steps: u64,
    /// What a draft model or an MTP head has done.
    pub drafter: DraftStats,
}

impl Scheduler {
    pub fn new(mut config: EngineConfig) -> Self {
        for (&pool, &pages) in config.pools.iter().zip(&config.limits.pages) {
            config.context = config.context.min(longest_sequence(pool, pages));
        }
        Self {
            memory: SequenceMemory::new(&config.pools, &config.limits, config.idle_cache_tokens),
            drafter: config.drafter.take().map(|drafter| Drafter::new(drafter, config.idle_cache_tokens)),
            config,
            waiting: VecDeque::new(),
            running: Vec::new(),
            started: Vec::new(),
            steps_scheduled: 0,
            steps_read: 0,
            reused_tokens: 0,
            preemptions: 0,
        }
    }

    pub fn add(&mut self, id: RequestId, request: Request) -> Result<()> {
        request.check(self.config.context, self.config.vocabulary).map_err(Error::Request)?;
        if let Some(AdapterId(adapter)) = request.adapter.filter(|adapter| adapter.0 as usize >= self.config.adapters) {
            let count = self.config.adapters;
            return Err(Error::Request(format!("there is no adapter {adapter}: the model was loaded with {count}")));
        }
        self.waiting.push_back(Sequence::new(id, request, self.config.context));
        Ok(())
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|sequence| sequence.id != id);
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
            release(&mut self.running.remove(index), &mut self.memory, &mut self.drafter);
        }
    }

    pub fn guide(&mut self, id: RequestId, allowed: TokenMask) {
        if let Some(sequence) = self.running.iter_mut().chain(&mut self.waiting).find(|sequence| sequence.id == id) {
            sequence.sampler.guide(allowed);
        }
    }

    pub fn stats(&self) -> EngineStats {
        let memories = [&self.memory].into_iter().chain(self.drafter.as_ref().map(Drafter::memory));
        EngineStats {
            requests: self.waiting.len() + self.running.len(),
            waiting: self.waiting.len(),
            awaiting_masks: self.running.iter().filter(|sequence| sequence.sampler.awaits_mask()).count(),
            held_pages: memories.clone().map(SequenceMemory::held_pages).sum(),
            held_slots: memories.map(SequenceMemory::held_slots).sum(),
            reused_tokens: self.reused_tokens,
            preemptions: self.preemptions,
            encoded_tiles: 0,
            steps: self.steps_scheduled,
            drafter: self.drafter.as_ref().map(|drafter| drafter.stats).unwrap_or_default(),
        }
    }

    /// The tiles that running sequences wait for, the oldest one's first.
    pub fn awaited_tiles(&self) -> impl Iterator<Item = &Tile> + Clone {
        self.running.iter().flat_map(|sequence| sequence.encoded_tiles.awaited())
    }

    /// Gives a tile's features to the sequences that wait for them.
    pub fn supply(&mut self, tile: &Tile, features: &Features) {
        self.running.iter_mut().for_each(|sequence| sequence.encoded_tiles.supply(tile, features));
    }

    /// Starts a round of the drafter, if no step is in flight. [`Self::schedule_drafts`] then gives its steps.
    pub fn start_drafts(&mut self) {
        let max_tokens = self.max_draft();
        if let Some(drafter) = self.drafter.as_mut().filter(|_| self.steps_scheduled == self.steps_read) {
            drafter.start(&mut self.running, max_tokens);
        }
    }

    /// The round's next step, whose output goes to [`Self::advance_drafts`] at once.
    pub fn schedule_drafts(&mut self) -> Option<Step> {
        self.drafter.as_mut()?.schedule(&self.running)
    }

    pub fn advance_drafts(&mut self, output: &Output) {
        if let Some(drafter) = &mut self.drafter {
            drafter.advance(&mut self.running, output);
        }
    }

    /// The longest draft for any one sequence. Rows for speculation are shared evenly, and only while no request waits.
    fn max_draft(&self) -> usize {
        let rows = if self.waiting.is_empty() { self.config.speculation_budget / self.running.len().max(1) } else { 0 };
        rows.min(self.config.limits.rows).saturating_sub(1).min(self.memory.draft_room())
    }

    /// Whether the drafter waits for the steps in flight, since it needs each sequence's last token.
    fn drafter_awaits_results(&mut self) -> bool {
        let max_tokens = self.max_draft();
        self.drafter.as_ref().is_some_and(|drafter| drafter.has_orders(&mut self.running, max_tokens))
    }

    /// The next step, unless there is no work, or a result must be read first. Every step that it returns is submitted,
    /// and its results go to [`Self::advance`] in the same order.
    pub fn schedule(&mut self) -> Option<Batch> {
        let steps_in_flight = (self.steps_scheduled - self.steps_read) as usize;
        // Steps that went ahead without a sequence that awaits its result would slow it by the whole depth.
        if steps_in_flight >= self.config.limits.steps_in_flight || self.running.iter().any(Sequence::awaits_result) {
            return None;
        }
        if steps_in_flight > 0 && self.drafter_awaits_results() {
            return None;
        }
        self.share_batch();
        let mut batch = Batch { number: self.steps_scheduled, ..Batch::default() };
        self.fill(&mut batch);
        if batch.step.tokens.is_empty() {
            return None;
        }
        // Only now, so that no page or slot which this step reads is given away within it.
        for sequence in &mut self.running {
            sequence.commit(&mut self.memory);
        }
        self.steps_scheduled += 1;
        Some(batch)
    }

    /// Gives the callers who wait their share, out of the largest group's. A sequence that makes way loses its results
    /// in flight, since it would never be without any, and samples the same tokens again when it resumes.
    fn share_batch(&mut self) {
        loop {
            let shares = self.rank_running();
            let admits_long = !self.running.iter().any(|sequence| self.is_long(sequence));
            let next = self.next_in_line(&shares, admits_long);
            let Some(place) = next.filter(|&place| shares.is_owed_a_place(self.waiting[place].group)) else { return };
            let has_started = self.has_free_row() && self.start(place);
            if !has_started && let Some(youngest) = self.running.pop() {
                self.preempt(youngest);
            }
        }
    }

    /// Puts every caller's first sequence before any second one, and so on, so that the last is of the largest group.
    fn rank_running(&mut self) -> Shares {
        let mut shares = Shares::default();
        for sequence in &mut self.running {
            sequence.rank = shares.add(sequence.group);
        }
        self.running.sort_by_key(|sequence| sequence.rank);
        shares
    }

    fn fill(&mut self, batch: &mut Batch) {
        let mut index = 0;
        // A second long prefill would only delay the first, and could not share its prefix yet.
        let mut admits_long = true;
        while batch.step.tokens.len() < self.config.limits.rows {
            if index == self.running.len() && !self.admit(admits_long) {
                return;
            }
            if !self.running[index].reserve(&mut self.memory) {
                if self.preempt_youngest() {
                    continue;
                }
                return;
            }
            let is_long = self.is_long(&self.running[index]);
            let budget = self.budget(batch, index, is_long);
            self.running[index].schedule(batch, budget, &mut self.memory);
            admits_long &= !is_long;
            index += 1;
        }
    }

    fn budget(&self, batch: &Batch, index: usize, is_long: bool) -> Budget {
        let limits = &self.config.limits;
        let younger = self.running.len() - 1 - index;
        let yields = is_long && (younger > 0 || self.next_waiting(false).is_some());
        let rows = row_budget(limits.rows - batch.step.tokens.len(), younger, yields);
        let output_rows = row_budget(limits.output_rows - batch.step.output_rows.len(), younger, yields);
        Budget { rows, output_rows, draft_rows: self.max_draft().min(rows.min(output_rows).saturating_sub(1)) }
    }

    fn is_long(&self, sequence: &Sequence) -> bool {
        sequence.unscheduled() > LONG_PREFILL_STEPS * self.config.limits.rows
    }

    /// Sends the youngest back to the queue, but only once its results are in, so that no work is lost.
    fn preempt_youngest(&mut self) -> bool {
        let Some(youngest) = self.running.pop_if(|youngest| !youngest.has_spans_in_flight()) else { return false };
        self.preempt(youngest);
        true
    }

    fn preempt(&mut self, mut sequence: Sequence) {
        release(&mut sequence, &mut self.memory, &mut self.drafter);
        self.waiting.push_front(sequence);
        self.preemptions += 1;
    }

    /// Whether one more request could have an output row in every step, and a slot if it needs one.
    fn has_free_row(&self) -> bool {
        let limits = &self.config.limits;
        self.running.len() < limits.output_rows
            && (limits.slots == 0 || self.running.len() < max_sequences(limits.slots))
    }

    /// The place in the queue of the request to start next, if the batch has room.
    fn next_waiting(&self, admits_long: bool) -> Option<usize> {
        if !self.has_free_row() {
            return None;
        }
        self.next_in_line(&self.running.iter().map(|sequence| sequence.group).collect(), admits_long)
    }

    /// The place of the first request among those whose callers run the fewest.
    fn next_in_line(&self, shares: &Shares, admits_long: bool) -> Option<usize> {
        let eligible = self.waiting.iter().enumerate().filter(|(_, sequence)| admits_long || !self.is_long(sequence));
        let places = eligible.map(|(place, sequence)| (shares.of(sequence.group), place));
        // The search for a caller who runs nothing mostly ends at once, however long the queue is.
        places.clone().find(|&(share, _)| share == 0).or_else(|| places.min()).map(|(_, place)| place)
    }

    fn admit(&mut self, admits_long: bool) -> bool {
        self.next_waiting(admits_long).is_some_and(|place| self.start(place))
    }

    /// Starts a waiting request, if there is memory for its prompt. The rest of its group goes to the back of the queue.
    fn start(&mut self, place: usize) -> bool {
        let sequence = &mut self.waiting[place];
        let group = sequence.group;
        let reused = sequence.resume(&mut self.memory);
        if !sequence.reserve(&mut self.memory) {
            sequence.release(&mut self.memory);
            return false;
        }
        self.started.push(sequence.id);
        self.reused_tokens += reused as u64;
        self.running.extend(self.waiting.remove(place));
        if group.is_some() {
            self.waiting.make_contiguous().sort_by_key(|sequence| sequence.group == group);
        }
        true
    }

    /// Takes the results of the oldest step in flight. Those of requests that have ended are dropped.
    pub fn advance(&mut self, mut results: Results) -> Vec<(RequestId, Event)> {
        let step = self.steps_read;
        self.steps_read += 1;
        let mut events = Vec::with_capacity(results.sampled.len());
        let may_draft = self.running.len() <= self.config.speculation_budget / 2;
        self.running.retain_mut(|sequence| {
            let id = sequence.id;
            let rows = sequence.rows_in(step);
            let last = sequence.advance(step, &mut results, &mut self.memory, |event| events.push((id, event)));
            if let Some((drafter, rows)) = self.drafter.as_mut().zip(rows) {
                drafter.follow(sequence, &rows, &results, may_draft);
            }
            let Some(last) = last else { return true };
            events.push((id, last));
            release(sequence, &mut self.memory, &mut self.drafter);
            false
        });
        events
    }
}

/// Takes back what a sequence holds of the model's memory and of the drafter's.
fn release(sequence: &mut Sequence, memory: &mut SequenceMemory, drafter: &mut Option<Drafter>) {
    sequence.release(memory);
    if let Some(drafter) = drafter {
        drafter.release(sequence.id);
    }
}

/// Reserves one row for each younger request. A long prefill yields half of the rest.
fn row_budget(free: usize, younger: usize, yields: bool) -> usize {
    let budget = free.saturating_sub(younger).max(1).min(free);
    if yields { budget.div_ceil(2) } else { budget }
}
