//! Schedules a drafter, which has a program and a [`SequenceMemory`] of its own.
//!
//! It runs a round between two steps of the base model, with nothing in flight: one step to catch up and draft a token,
//! and one for each further token, for all the sequences that it pays for.

use std::collections::HashMap;

use super::batch::Results;
use super::config::DrafterConfig;
use super::draft::{Drafting, Prices, StepRows};
use super::memory::SequenceMemory;
use super::request::RequestId;
use super::sequence::Sequence;
use crate::step::{Output, Step};

/// The most hidden states of one sequence that wait for an MTP head to read them.
const MAX_HIDDEN_ROWS: usize = 2048;

/// What a drafter has done since the start. Prompt lookup does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct DraftStats {
    /// Steps of the drafter.
    pub steps: u64,
    /// The rows in them.
    pub rows: u64,
    /// Its tokens that the base model has verified.
    pub drafted: u64,
    /// Those that were right.
    pub accepted: u64,
}

/// A draft that is worth making.
struct Order {
    /// The sequence's place among the running.
    index: usize,
    length: usize,
    /// See [`Drafting::displaced`].
    displaced: usize,
    prices: Prices,
}

pub struct Drafter {
    config: DrafterConfig,
    memory: SequenceMemory,
    /// For the running sequences that the base model has computed anything of.
    draftings: HashMap<RequestId, Drafting>,
    /// For each output row of its latest step, the sequence's place among the running.
    sampling: Vec<usize>,
    pub stats: DraftStats,
}

impl Drafter {
    pub fn new(config: DrafterConfig, idle_cache_tokens: Option<usize>) -> Self {
        Self {
            memory: SequenceMemory::new(&config.pools, &config.limits, idle_cache_tokens),
            config,
            draftings: HashMap::new(),
            sampling: Vec::new(),
            stats: DraftStats::default(),
        }
    }

    pub fn memory(&self) -> &SequenceMemory {
        &self.memory
    }

    /// Whether it would start a round, if the steps in flight were read.
    pub fn has_orders(&self, running: &mut [Sequence], max_tokens: usize) -> bool {
        !self.orders(running, max_tokens).is_empty()
    }

    /// The drafts of up to `max_tokens` that pay. The fewer sequences draft, the more each pays for the steps.
    fn orders(&self, running: &mut [Sequence], max_tokens: usize) -> Vec<Order> {
        let count = running.len();
        let mut drafting = count;
        loop {
            let sequences = running.iter_mut().enumerate();
            let order = |(index, sequence)| self.order(index, sequence, max_tokens, count, drafting);
            let orders = Vec::from_iter(sequences.filter_map(order));
            if orders.is_empty() || orders.len() >= drafting {
                return orders;
            }
            drafting = orders.len();
        }
    }

    fn order(
        &self,
        index: usize,
        sequence: &mut Sequence,
        max_tokens: usize,
        running: usize,
        drafting: usize,
    ) -> Option<Order> {
        let max_tokens = max_tokens.min(sequence.draft_room());
        let own = self.draftings.get(&sequence.id).filter(|own| max_tokens > 0 && own.wanted == 0)?;
        let length = sequence.length();
        let max_tokens = max_tokens.min(self.config.context.saturating_sub(length));
        let whole = self.config.costs.prices(own.unread(length), running, drafting);
        let prices = own.ledger.affordable_tail(whole).unwrap_or(whole);
        let answered = length - own.prompt_length;
        let length = own.ledger.best_length(prices, max_tokens, answered, sequence.tokens_left());
        // Prompt lookup costs nothing, so it goes first wherever its match reaches as far.
        let displaced = sequence.look_up(max_tokens).len();
        (length > displaced).then_some(Order { index, length, displaced, prices })
    }

    /// Starts a round. [`Self::schedule`] gives its steps.
    pub fn start(&mut self, running: &mut [Sequence], max_tokens: usize) {
        for Order { index, length, displaced, prices } in self.orders(running, max_tokens) {
            let sequence = &running[index];
            let Some(own) = self.draftings.get_mut(&sequence.id) else { continue };
            own.skip_to_tail(prices.unread, sequence.content(), &mut self.memory);
            if own.reserve(sequence.length(), length, &mut self.memory) {
                own.wanted = length;
                own.displaced = displaced;
                own.ledger.balance -= prices.of(length);
            }
        }
    }

    /// The round's next step. Its output goes to [`Self::advance`] before anything else is done.
    pub fn schedule(&mut self, running: &[Sequence]) -> Option<Step> {
        let mut step = Step::default();
        self.sampling.clear();
        for (index, sequence) in running.iter().enumerate() {
            let rows = self.config.limits.rows - step.tokens.len();
            if let Some(own) = self.draftings.get_mut(&sequence.id)
                && own.tokens.len() < own.wanted
                && rows > 0
                && own.schedule(&mut step, rows, sequence.content(), &sequence.sampler, &mut self.memory)
            {
                self.sampling.push(index);
            }
        }
        if step.tokens.is_empty() {
            return None;
        }
        for sequence in running {
            if let Some(own) = self.draftings.get_mut(&sequence.id) {
                own.commit(sequence.content(), &mut self.memory);
            }
        }
        self.stats.steps += 1;
        self.stats.rows += step.tokens.len() as u64;
        Some(step)
    }

    /// Adds a step's tokens to the drafts. An end token needs no row to verify it, so a draft stops before one.
    pub fn advance(&mut self, running: &mut [Sequence], output: &Output) {
        for (output_row, &index) in self.sampling.iter().enumerate() {
            let sequence = &mut running[index];
            let Some(own) = self.draftings.get_mut(&sequence.id) else { continue };
            let token = output.row_outputs[output_row].token.filter(|&token| !sequence.sampler.is_end(token));
            let tapped = self.config.mtp.as_ref().zip(output.taps.last());
            own.extend(token, tapped.map(|(norms, tap)| norms.head.normalize(tap, output_row)));
            sequence.offered.clone_from(&own.tokens);
        }
    }

    /// Follows a sequence that has taken the results of its `rows`.
    pub fn follow(&mut self, sequence: &Sequence, rows: &StepRows, results: &Results, may_draft: bool) {
        let content = sequence.content();
        let is_mtp = self.config.mtp.is_some();
        let own = self.draftings.entry(sequence.id).or_insert_with(|| Drafting::new(content, is_mtp, &mut self.memory));
        let accepted = content.tokens.len().saturating_sub(rows.positions.end + 1).min(rows.draft_rows);
        own.ledger.pass(rows.positions.len(), &self.config.costs);
        if !own.tokens.is_empty() {
            own.ledger.record(rows.draft_rows, accepted);
            own.ledger.balance += accepted.saturating_sub(own.displaced) as f32;
            self.stats.drafted += rows.draft_rows as u64;
            self.stats.accepted += accepted as u64;
        }
        own.settle(accepted, content, &mut self.memory);

        if let Some((norms, tap)) = self.config.mtp.as_ref().zip(results.hidden.as_ref()) {
            // A large batch keeps only each newest state, which is enough for the head to start from.
            let max_rows = if may_draft { MAX_HIDDEN_ROWS } else { 1 };
            let count = rows.positions.len() + accepted;
            let skipped = count.saturating_sub(max_rows);
            let hidden = (skipped..count).map(|row| norms.base.normalize(tap, rows.first_row + row));
            own.keep_hidden(rows.positions.start + skipped, hidden, max_rows, &mut self.memory);
        }
    }

    /// Forgets a sequence that has stopped running.
    pub fn release(&mut self, id: RequestId) {
        if let Some(own) = self.draftings.remove(&id) {
            own.release(&mut self.memory);
        }
    }
}
