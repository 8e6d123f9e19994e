//! One sequence as the drafter sees it. The drafter reads nothing until a draft is wanted, and then catches up,
//! or starts over near the sequence's end if it is too far behind.
//!
//! A draft model reads the same tokens as the base. An MTP head reads each token with the base's hidden state from the
//! position before, so it starts wherever the hidden states at hand do, and shares no prefix.

use std::collections::VecDeque;
use std::ops::Range;

use super::cost::Ledger;
use crate::TokenId;
use crate::engine::memory::{Allocation, SequenceMemory};
use crate::engine::request::Prompt;
use crate::engine::sampler::Sampler;
use crate::step::{Feed, OutputRow, Step};

/// Where a sequence's span is in a step of the base model.
#[derive(Clone)]
pub struct StepRows {
    pub first_row: usize,
    /// Without the draft's.
    pub positions: Range<usize>,
    /// The rows of a draft that follow.
    pub draft_rows: usize,
}

pub struct Drafting {
    pub ledger: Ledger,
    /// The length of the sequence when the drafter first saw it.
    pub prompt_length: usize,
    /// How long the draft in the making is to be.
    pub wanted: usize,
    /// The draft, until the base model has had its say.
    pub tokens: Vec<TokenId>,
    /// How long prompt lookup's draft would have been in its place.
    pub displaced: usize,
    is_mtp: bool,
    /// In the drafter's memory.
    allocation: Allocation,
    /// The position in the sequence of the token that the drafter reads first.
    offset: usize,
    /// A draft model's tokens from there on, under which its pages are published.
    tail: Prompt,
    /// The drafter's positions that are in its cache, a draft's included.
    computed: usize,
    /// Those of them that are no draft's.
    certain: usize,
    /// The hidden states that go with the tokens which an MTP head reads next.
    hidden: VecDeque<Vec<f32>>,
}

impl Drafting {
    /// Starts from the longest prefix in the drafter's cache.
    pub fn new(content: &Prompt, is_mtp: bool, memory: &mut SequenceMemory) -> Self {
        let prompt_length = content.tokens.len();
        let tail = Prompt::from(if is_mtp { Vec::new() } else { content.tokens.clone() });
        let mut allocation = Allocation::new(prompt_length, None);
        let computed = memory.resume(&mut allocation, &tail, tail.tokens.len().saturating_sub(1));
        Self {
            ledger: Ledger::default(),
            prompt_length,
            wanted: 0,
            tokens: Vec::new(),
            displaced: 0,
            is_mtp,
            allocation,
            offset: 0,
            tail,
            computed,
            certain: computed,
            hidden: VecDeque::new(),
        }
    }

    /// How many tokens the drafter must read before it can draft for a sequence of `length`.
    pub fn unread(&self, length: usize) -> usize {
        length - self.offset - self.certain
    }

    /// Leaves only the sequence's last `tokens` unread.
    pub fn skip_to_tail(&mut self, tokens: usize, content: &Prompt, memory: &mut SequenceMemory) {
        let length = content.tokens.len();
        if tokens < self.unread(length) {
            self.hidden.drain(..self.hidden.len().saturating_sub(tokens));
            self.start_over(length - tokens, memory);
        }
    }

    /// Forgets all that it has read, and takes the token at `offset` for the sequence's first.
    fn start_over(&mut self, offset: usize, memory: &mut SequenceMemory) {
        memory.release(&mut self.allocation);
        self.allocation = Allocation::new(0, None);
        self.tail.tokens.clear();
        self.computed = memory.resume(&mut self.allocation, &self.tail, 0);
        self.certain = self.computed;
        self.offset = offset;
    }

    /// Keeps the base's hidden states from `position` on, for an MTP head. After a gap, or if more than `max_rows`
    /// wait, the head starts over from the first that it has.
    pub fn keep_hidden(
        &mut self,
        position: usize,
        rows: impl Iterator<Item = Vec<f32>>,
        max_rows: usize,
        memory: &mut SequenceMemory,
    ) {
        let mut first_token = self.offset + self.certain;
        if first_token + self.hidden.len() != position + 1 {
            self.hidden.clear();
            first_token = position + 1;
        }
        self.hidden.extend(rows);
        first_token += self.hidden.drain(..self.hidden.len().saturating_sub(max_rows)).count();
        if first_token != self.offset + self.certain {
            self.start_over(first_token, memory);
        }
    }

    /// Takes the drafter's pages for a draft of `wanted` tokens after a sequence of `length`.
    pub fn reserve(&mut self, length: usize, wanted: usize, memory: &mut SequenceMemory) -> bool {
        memory.reserve(&mut self.allocation, length - self.offset + wanted - 1)
    }

    /// Adds up to `max_rows` to a step of the drafter: unread tokens, or else the draft's newest. Says whether the span
    /// samples a token. The draft ends early if the drafter's memory is short.
    pub fn schedule(
        &mut self,
        step: &mut Step,
        max_rows: usize,
        content: &Prompt,
        sampler: &Sampler,
        memory: &mut SequenceMemory,
    ) -> bool {
        let length = content.tokens.len();
        let unread = &content.tokens[self.offset + self.certain..];
        let draft_rows = usize::from(unread.is_empty());
        let has_room = self.reserve(length, self.wanted, memory)
            && self.computed < self.allocation.end()
            && draft_rows <= memory.draft_room();
        if !has_room {
            self.wanted = self.tokens.len();
            return false;
        }
        let inputs = if unread.is_empty() { &self.tokens[self.tokens.len() - 1..] } else { unread };
        let rows = inputs.len().min(max_rows).min(self.allocation.end() - self.computed);
        let samples = rows == inputs.len();

        let first_row = step.tokens.len();
        step.tokens.extend(&inputs[..rows]);
        step.spans.push(memory.span(&mut self.allocation, self.computed..self.computed + rows, draft_rows));
        if self.is_mtp {
            step.feeds.push(Feed { port: 0, first_row, numbers: self.hidden.drain(..rows).flatten().collect() });
        }
        if samples {
            // With the base's own key, the drafter draws the same noise, and so the same token where their logits agree.
            let sampling = sampler.for_position(length + self.tokens.len(), &self.tokens);
            step.output_rows.push(OutputRow { row: first_row + rows - 1, sampling, ..OutputRow::default() });
        }
        self.computed += rows;
        self.certain += rows - draft_rows;
        samples
    }

    /// See [`SequenceMemory::commit`].
    pub fn commit(&mut self, content: &Prompt, memory: &mut SequenceMemory) {
        if !self.is_mtp {
            self.tail.tokens.extend(&content.tokens[self.offset + self.tail.tokens.len()..]);
            memory.commit(&mut self.allocation, &self.tail, self.certain);
        }
    }

    /// Adds what the drafter sampled to the draft, or ends the draft. An MTP head goes on from its own `hidden` state.
    pub fn extend(&mut self, token: Option<TokenId>, hidden: Option<Vec<f32>>) {
        self.tokens.extend(token);
        if token.is_none() {
            self.wanted = self.tokens.len();
        }
        self.hidden.extend(hidden.filter(|_| self.tokens.len() < self.wanted));
    }

    /// Ends a draft of which so many tokens were `accepted`. An MTP head reads even those again, now with the base's
    /// hidden states.
    pub fn settle(&mut self, accepted: usize, content: &Prompt, memory: &mut SequenceMemory) {
        if self.is_mtp && !self.tokens.is_empty() {
            self.hidden.clear();
        }
        self.certain = self.computed.min(self.certain + if self.is_mtp { 0 } else { accepted });
        self.computed = self.certain;
        self.tokens.clear();
        self.wanted = 0;
        memory.settle_draft(&mut self.allocation, self.certain);
        self.commit(content, memory);
    }

    pub fn release(mut self, memory: &mut SequenceMemory) {
        memory.release(&mut self.allocation);
    }
}
