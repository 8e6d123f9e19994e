//! Decides what each step computes. Plain data goes in and out, so it is tested with no model.
//!
//! Requests run in order of arrival. Older ones are mostly decoding, so a long prompt only gets the rows that they
//! leave, and it shares those with short requests that came after it.
//! When pages run out the youngest goes back to the queue; the oldest always fits, so work always advances.

use std::collections::VecDeque;

use super::pages::Pages;
use super::sequence::Sequence;
use super::vision::ImageSlice;
use super::{Event, Request, RequestId};
use crate::backend::Limits;
use crate::sampling::TokenMask;
use crate::step::{PAGE_TOKENS, RowOutput, Step};
use crate::{Error, Result};

/// A prompt that needs more steps than this is a long one.
const LONG_STEPS: usize = 4;

pub struct Scheduler {
    limits: Limits,
    context: usize,
    vocabulary: usize,
    /// See [`crate::backend::Device::speculation_budget`].
    speculation_budget: usize,
    pages: Pages,
    waiting: VecDeque<Sequence>,
    running: Vec<Sequence>,
    reused_tokens: u64,
    preemptions: u64,
}

/// What an engine is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EngineStats {
    /// Requests that have not ended.
    pub requests: usize,
    /// Those of them that wait for room.
    pub waiting: usize,
    /// Those that run, and wait for a mask.
    pub awaiting_masks: usize,
    /// KV pages that they hold.
    pub held_pages: usize,
    /// Tokens that the prefix cache has saved from being computed, since the start.
    pub reused_tokens: u64,
    /// How often a request has gone back to the queue for lack of pages.
    pub preemptions: u64,
    /// Tiles of images that have gone through the vision tower, since the start.
    pub encoded_tiles: u64,
}

impl Scheduler {
    pub fn new(limits: Limits, context: usize, vocabulary: usize, speculation_budget: usize) -> Self {
        Self {
            limits,
            context: context.min(limits.pages * PAGE_TOKENS),
            vocabulary,
            speculation_budget,
            pages: Pages::new(limits.pages),
            waiting: VecDeque::new(),
            running: Vec::new(),
            reused_tokens: 0,
            preemptions: 0,
        }
    }

    pub fn add(&mut self, id: RequestId, request: Request) -> Result<()> {
        request.check(self.context, self.vocabulary).map_err(Error::Request)?;
        self.waiting.push_back(Sequence::new(id, request, self.context));
        Ok(())
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.waiting.retain(|sequence| sequence.id != id);
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
            self.running.remove(index).release(&mut self.pages);
        }
    }

    pub fn guide(&mut self, id: RequestId, allowed: TokenMask) {
        if let Some(sequence) = self.running.iter_mut().chain(&mut self.waiting).find(|sequence| sequence.id == id) {
            sequence.guide(allowed);
        }
    }

    pub fn stats(&self) -> EngineStats {
        EngineStats {
            requests: self.waiting.len() + self.running.len(),
            waiting: self.waiting.len(),
            awaiting_masks: self.running.iter().filter(|sequence| sequence.awaits_mask()).count(),
            held_pages: self.pages.held(),
            reused_tokens: self.reused_tokens,
            preemptions: self.preemptions,
            encoded_tiles: 0,
        }
    }

    /// The next step, and its rows that are images'. Its results go to [`Self::advance`] before anything else is called.
    pub fn schedule(&mut self) -> (Step, Vec<ImageSlice>) {
        let (mut step, mut image_slices, mut index) = (Step::default(), Vec::new(), 0);
        // A second long prompt would only delay the first, and could not share its prefix yet.
        let mut only_short = false;
        while step.tokens.len() < self.limits.rows && (index < self.running.len() || self.admit(only_short)) {
            if !self.running[index].reserve(&mut self.pages) {
                self.preempt_youngest();
                continue;
            }
            let (is_long, younger) = (self.is_long(&self.running[index]), self.running.len() - 1 - index);
            let halves = is_long && (younger > 0 || self.next_waiting(true).is_some());
            let share = |left: usize| left.saturating_sub(younger).max(left.min(1)).div_ceil(1 + usize::from(halves));
            let (rows, output_rows) =
                (self.limits.rows - step.tokens.len(), self.limits.output_rows - step.output_rows.len());
            self.running[index].schedule(&mut step, &mut image_slices, share(rows), share(output_rows));
            // Rows for guesses are shared evenly, and only while nobody waits for one.
            let spare = (self.speculation_budget / self.running.len())
                .min(share(rows))
                .min(share(output_rows))
                .saturating_sub(1);
            if spare > 0 && self.waiting.is_empty() {
                self.running[index].guess(&mut step, spare);
            }
            (index, only_short) = (index + 1, only_short || is_long);
        }
        (step, image_slices)
    }

    fn is_long(&self, sequence: &Sequence) -> bool {
        sequence.pending() > LONG_STEPS * self.limits.rows
    }

    fn preempt_youngest(&mut self) {
        if let Some(mut youngest) = self.running.pop() {
            youngest.release(&mut self.pages);
            self.waiting.push_front(youngest);
            self.preemptions += 1;
        }
    }

    /// The place of the request whose turn it is, if it could have a pick in every step.
    fn next_waiting(&self, only_short: bool) -> Option<usize> {
        let has_room = self.running.len() < self.limits.output_rows;
        has_room.then(|| self.waiting.iter().position(|sequence| !(only_short && self.is_long(sequence))))?
    }

    /// Starts that request, if there are pages for its whole prompt.
    fn admit(&mut self, only_short: bool) -> bool {
        let Some(place) = self.next_waiting(only_short) else { return false };
        let Some(mut sequence) = self.waiting.remove(place) else { return false };
        let reused = sequence.share_prefix(&mut self.pages);
        let admitted = sequence.reserve(&mut self.pages);
        if admitted {
            self.reused_tokens += reused as u64;
            self.running.push(sequence);
        } else {
            sequence.release(&mut self.pages);
            self.waiting.insert(place, sequence);
        }
        admitted
    }

    pub fn advance(&mut self, row_outputs: Vec<RowOutput>) -> Vec<(RequestId, Event)> {
        let (mut row_outputs, mut events) = (row_outputs.into_iter(), Vec::new());
        self.running.retain_mut(|sequence| {
            let id = sequence.id;
            let Some(last) = sequence.advance(&mut row_outputs, &mut self.pages, |event| events.push((id, event)))
            else {
                return true;
            };
            events.push((id, last));
            sequence.release(&mut self.pages);
            false
        });
        events
    }
}
