//! One request's progress: its tokens, how many of them are scheduled, and its spans in the steps in flight.

use std::collections::VecDeque;
use std::ops::Range;

use super::batch::{Batch, Budget, Results};
use super::draft::{PromptLookup, StepRows};
use super::images::{EncodedTiles, rope_positions};
use super::logprobs::Logprobs;
use super::memory::{Allocation, SequenceMemory};
use super::request::{Event, FinishReason, GroupId, Prompt, Request, RequestId};
use super::sampler::Sampler;
use crate::step::{OutputRow, PAGE_TOKENS, PendingToken, RowOutput};
use crate::{Error, TokenId};

/// A sequence's part of a step that has been submitted and not read.
struct ScheduledSpan {
    /// See [`Batch::number`].
    step: u64,
    /// The first of its rows in that step.
    first_row: usize,
    /// Without the draft's.
    positions: Range<usize>,
    /// Its output rows in that step. The draft's come last.
    output_rows: Range<usize>,
    /// Whether it reaches the sequence's last token, and so samples a new one.
    samples: bool,
    draft: Vec<TokenId>,
}

pub struct Sequence {
    pub id: RequestId,
    pub group: Option<GroupId>,
    /// How many older sequences of its group run.
    pub rank: usize,
    pub sampler: Sampler,
    /// A drafter's tokens for its next span to verify.
    pub offered: Vec<TokenId>,
    pub encoded_tiles: EncodedTiles,
    /// The prompt, and then every token of the answer that the host has read.
    content: Prompt,
    /// The length at which the answer ends.
    max_length: usize,
    /// The first position whose logits are still owed, or `usize::MAX`.
    logits_from: usize,
    /// See [`Request::logprobs`].
    logprobs: Option<usize>,
    embeds: bool,
    allocation: Allocation,
    /// How many positions are in the cache, or will be once the submitted steps have run. A draft's do not count.
    scheduled: usize,
    /// The oldest first. They end with the sequence, so a late result has no way into another request.
    in_flight: VecDeque<ScheduledSpan>,
    lookup: PromptLookup,
    has_results: bool,
}

impl Sequence {
    pub fn new(id: RequestId, request: Request, context: usize) -> Self {
        Self {
            id,
            group: request.group,
            rank: 0,
            sampler: Sampler::new(&request),
            offered: Vec::new(),
            encoded_tiles: EncodedTiles::default(),
            max_length: request.prompt.len().saturating_add(request.max_tokens).min(context),
            allocation: Allocation::new(request.prompt.len(), request.adapter),
            content: Prompt { tokens: request.prompt, tiles: request.tiles },
            logits_from: request.logits_from.unwrap_or(usize::MAX),
            logprobs: request.logprobs,
            embeds: request.embeds,
            scheduled: 0,
            in_flight: VecDeque::new(),
            lookup: PromptLookup::default(),
            has_results: false,
        }
    }

    pub fn content(&self) -> &Prompt {
        &self.content
    }

    /// The most tokens that its answer can still get, beyond pending ones.
    pub fn tokens_left(&self) -> usize {
        self.max_length.saturating_sub(self.length())
    }

    /// Its rows in step number `step`, if that is its oldest in flight.
    pub fn rows_in(&self, step: u64) -> Option<StepRows> {
        let span = self.in_flight.front().filter(|span| span.step == step)?;
        Some(StepRows { first_row: span.first_row, positions: span.positions.clone(), draft_rows: span.draft.len() })
    }

    pub fn has_spans_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Whether its next row depends on what the host makes of a result: how much of a draft holds, or a grammar's mask.
    pub fn awaits_result(&self) -> bool {
        self.in_flight.back().is_some_and(|span| !span.draft.is_empty() || (span.samples && self.sampler.is_guided()))
    }

    /// How many of its tokens no step has been given yet.
    pub fn unscheduled(&self) -> usize {
        self.input_length() - self.scheduled
    }

    fn pending_count(&self) -> usize {
        self.in_flight.iter().filter(|span| span.samples).count()
    }

    /// Its length, counting pending tokens.
    pub fn length(&self) -> usize {
        self.content.tokens.len() + self.pending_count()
    }

    /// How many of its tokens go through the model: all but a pending one that is sure to be the last.
    fn input_length(&self) -> usize {
        let pending = self.pending_count();
        let length = self.content.tokens.len() + pending;
        if pending > 0 && length >= self.max_length { length - 1 } else { length }
    }

    /// Its pending tokens as step number `step` names them, the oldest first.
    fn pending_tokens(&self, step: u64) -> impl Iterator<Item = PendingToken> {
        let sampling = self.in_flight.iter().filter(|span| span.samples);
        sampling.map(move |span| PendingToken {
            steps_ago: (step - span.step) as usize,
            output_row: span.output_rows.end - 1,
        })
    }

    /// The first position that needs an output row: the last token's, or an earlier one that owes logits.
    fn first_output(&self) -> usize {
        self.logits_from.min(self.length() - 1)
    }

    /// Starts from the longest cached prefix, and returns its length.
    pub fn resume(&mut self, memory: &mut SequenceMemory) -> usize {
        let max_length = self.first_output();
        self.scheduled = memory.resume(&mut self.allocation, &self.content, max_length);
        self.scheduled
    }

    /// See [`SequenceMemory::reserve`].
    pub fn reserve(&mut self, memory: &mut SequenceMemory) -> bool {
        let length = self.input_length();
        memory.reserve(&mut self.allocation, length)
    }

    /// See [`SequenceMemory::commit`].
    pub fn commit(&mut self, memory: &mut SequenceMemory) {
        memory.commit(&mut self.allocation, &self.content, self.scheduled);
    }

    /// Gives up its memory and its results in flight. If it runs again, it recomputes what the cache has not kept.
    pub fn release(&mut self, memory: &mut SequenceMemory) {
        memory.release(&mut self.allocation);
        self.in_flight.clear();
        self.offered.clear();
        self.encoded_tiles = EncodedTiles::default();
        self.scheduled = 0;
    }

    /// Adds as much of its work to `batch` as `budget` and its pages allow, unless that waits for the vision tower.
    pub fn schedule(&mut self, batch: &mut Batch, budget: Budget, memory: &mut SequenceMemory) {
        let length = self.length();
        let first_output = self.first_output().max(self.scheduled);
        let ready = if self.sampler.awaits_mask() { length - 1 } else { self.input_length() };
        let end =
            ready.min(self.allocation.end()).min(self.scheduled + budget.rows).min(first_output + budget.output_rows);
        let positions = self.scheduled..end;
        if positions.is_empty() {
            return;
        }
        let first_row = batch.step.tokens.len();
        let Some(feeds) = self.encoded_tiles.feeds(&self.content.tiles, positions.clone(), first_row) else { return };
        batch.step.feeds.extend(feeds);
        let samples = end == length;
        let is_decoding = samples && positions.len() == 1;
        let draft = if is_decoding { self.draft(budget.draft_rows) } else { Vec::new() };

        let first_output_row = batch.step.output_rows.len();
        for position in first_output..end + draft.len() {
            let mut output_row = OutputRow::greedy(first_row + position - positions.start);
            output_row.wants_logits = position >= self.logits_from;
            if let Some(drafted) = (position + 1).checked_sub(length) {
                output_row.sampling = self.sampler.for_position(position + 1, &draft[..drafted]);
                if self.sampler.counts_tokens() {
                    output_row.pending.extend(self.pending_tokens(batch.number));
                }
            }
            batch.step.output_rows.push(output_row);
        }
        self.add_inputs(batch, positions.clone());
        batch.step.tokens.extend(&draft);
        let mut span = memory.span(&mut self.allocation, positions.start..end + draft.len(), draft.len());
        span.rope_positions = rope_positions(&self.content.tiles, span.positions.clone());
        batch.step.spans.push(span);

        let output_rows = first_output_row..batch.step.output_rows.len();
        self.in_flight.push_back(ScheduledSpan {
            step: batch.number,
            first_row,
            positions,
            output_rows,
            samples,
            draft,
        });
        self.scheduled = end;
    }

    /// Adds a row for each position: a token that the host has, or the newest pending token.
    fn add_inputs(&self, batch: &mut Batch, positions: Range<usize>) {
        let first_row = batch.step.tokens.len();
        if let Some(pending) = self.pending_tokens(batch.number).last() {
            batch.step.pending_inputs.push((first_row, pending));
            batch.step.tokens.push(TokenId(0));
            return;
        }
        batch.step.tokens.extend(&self.content.tokens[positions]);
    }

    /// Up to `max_rows` tokens that may follow its last. Each is sampled after as in a step of its own, and counts only
    /// if all before it were right, so the answer does not change.
    fn draft(&mut self, max_rows: usize) -> Vec<TokenId> {
        let max_rows = max_rows.min(self.draft_room());
        let mut offered = std::mem::take(&mut self.offered);
        if offered.is_empty() {
            return self.look_up(max_rows);
        }
        offered.truncate(max_rows);
        offered
    }

    /// The longest draft that its next span could verify.
    pub fn draft_room(&self) -> usize {
        let length = self.length();
        let is_decoding = self.scheduled + 1 == length;
        let owes_logits = self.logits_from != usize::MAX;
        if !is_decoding || owes_logits || self.sampler.is_guided() {
            return 0;
        }
        // A draft stays within the sequence's last page, so that it never takes one from another.
        length.next_multiple_of(PAGE_TOKENS).min(self.max_length - 1).saturating_sub(length)
    }

    /// Prompt lookup's draft.
    pub fn look_up(&mut self, max_rows: usize) -> Vec<TokenId> {
        if max_rows == 0 {
            return Vec::new();
        }
        let pending = self.pending_count();
        self.lookup.draft(&self.content.tokens, pending, max_rows)
    }

    /// Takes its share of the results of step number `step`. Returns the event that ends it, if it is over.
    pub fn advance(
        &mut self,
        step: u64,
        results: &mut Results,
        memory: &mut SequenceMemory,
        mut report: impl FnMut(Event),
    ) -> Option<Event> {
        let span = self.in_flight.pop_front_if(|span| span.step == step)?;
        if !self.has_results && span.positions.start > 0 {
            report(Event::Reused(span.positions.start));
        }
        self.has_results = true;
        let own_rows = span.output_rows.clone();
        let outcome = if self.embeds {
            accept_embedding(results, own_rows, &mut report)
        } else {
            self.accept(&span, &mut results.sampled[own_rows], &mut report)
        };
        match outcome {
            Ok(finish) => {
                if !span.draft.is_empty() {
                    memory.settle_draft(&mut self.allocation, self.scheduled);
                }
                self.commit(memory);
                finish.map(Event::Finished)
            }
            Err(error) => {
                memory.unpublish(&self.allocation);
                Some(Event::Failed(error))
            }
        }
    }

    fn accept(
        &mut self,
        span: &ScheduledSpan,
        row_outputs: &mut [RowOutput],
        report: &mut impl FnMut(Event),
    ) -> Result<Option<FinishReason>, Error> {
        let (own_rows, draft_rows) = row_outputs.split_at_mut(row_outputs.len() - span.draft.len());
        for row in own_rows.iter_mut() {
            let token = sampled(row)?;
            if let Some(logits) = row.logits.take() {
                report(self.logits_event(logits, token));
            }
        }
        let Some(last_row) = own_rows.last().filter(|_| span.samples) else { return Ok(None) };
        let mut token = sampled(last_row)?;
        let mut finish = self.append(token, report);
        for (&drafted, row) in span.draft.iter().zip(draft_rows) {
            if finish.is_some() || drafted != token {
                break;
            }
            self.scheduled += 1;
            token = sampled(row)?;
            finish = self.append(token, report);
        }
        Ok(finish)
    }

    /// Reports the first logits that are owed. They are followed by a token of the prompt, or else by `sampled`.
    fn logits_event(&mut self, logits: Vec<f32>, sampled: TokenId) -> Event {
        self.logits_from += 1;
        let next = self.content.tokens.get(self.logits_from).copied().unwrap_or(sampled);
        match self.logprobs {
            Some(count) => Event::Logprobs(Logprobs::new(&logits, next, count)),
            None => Event::Logits(logits),
        }
    }

    /// Adds a token to the answer, unless it ends it. Says why the answer is over, if it is.
    fn append(&mut self, token: TokenId, report: &mut impl FnMut(Event)) -> Option<FinishReason> {
        if self.content.tokens.len() < self.max_length {
            if self.sampler.is_end(token) {
                return Some(FinishReason::Stop);
            }
            self.content.tokens.push(token);
            self.sampler.accept(token);
            report(Event::Token(token));
        }
        (self.content.tokens.len() == self.max_length).then_some(FinishReason::Length)
    }
}

/// Only the span that ends a prompt has a row.
fn accept_embedding(
    results: &Results,
    mut output_rows: Range<usize>,
    report: &mut impl FnMut(Event),
) -> Result<Option<FinishReason>, Error> {
    let Some(row) = output_rows.next_back() else { return Ok(None) };
    let problem = "the model produced a NaN or infinite embedding; its weights are damaged or overflow";
    report(Event::Embedding(results.embedding(row).ok_or_else(|| Error::Backend(problem.into()))?));
    Ok(Some(FinishReason::Stop))
}

fn sampled(row: &RowOutput) -> Result<TokenId, Error> {
    let problem = "the model produced NaN or infinite logits; its weights are damaged or overflow";
    row.token.ok_or_else(|| Error::Backend(problem.into()))
}
