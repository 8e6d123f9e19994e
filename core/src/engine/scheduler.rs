//! Decides what each step computes. Plain data goes in and out, so it is tested with no model.
//!
//! Requests run in order of arrival. Older ones are mostly decoding, so a long prompt only gets the rows that they
//! leave. When pages run out the youngest goes back to the queue; the oldest always fits, so work always advances.

use std::collections::VecDeque;

use super::pages::Pages;
use super::sequence::Sequence;
use super::{Event, Request, RequestId};
use crate::backend::Limits;
use crate::step::{PAGE_TOKENS, Picked, Step};
use crate::{Error, Result};

pub struct Scheduler {
    limits: Limits,
    context: usize,
    vocabulary: usize,
    pages: Pages,
    waiting: VecDeque<Sequence>,
    running: Vec<Sequence>,
    reused_tokens: u64,
}

/// What an engine is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    /// Requests that have not ended.
    pub requests: usize,
    /// KV pages that those hold.
    pub held_pages: usize,
    /// Tokens that the prefix cache has saved from being computed, since the start.
    pub reused_tokens: u64,
}

impl Scheduler {
    pub fn new(limits: Limits, context: usize, vocabulary: usize) -> Self {
        Self {
            limits,
            context: context.min(limits.pages * PAGE_TOKENS),
            vocabulary,
            pages: Pages::new(limits.pages),
            waiting: VecDeque::new(),
            running: Vec::new(),
            reused_tokens: 0,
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

    pub fn load(&self) -> Load {
        let requests = self.waiting.len() + self.running.len();
        Load { requests, held_pages: self.pages.held(), reused_tokens: self.reused_tokens }
    }

    /// The next step. Its results go to [`Self::advance`] before anything else is called.
    pub fn schedule(&mut self) -> Step {
        let mut step = Step::default();
        let mut index = 0;
        while step.tokens.len() < self.limits.rows && (index < self.running.len() || self.admit()) {
            if self.running[index].reserve(&mut self.pages) {
                let (rows, picks) = (self.limits.rows - step.tokens.len(), self.limits.picks - step.picks.len());
                self.running[index].schedule(&mut step, rows, picks);
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                youngest.release(&mut self.pages);
                self.waiting.push_front(youngest);
            }
        }
        step
    }

    /// Starts the next waiting request, if it can have a pick in every step and pages for its whole prompt.
    fn admit(&mut self) -> bool {
        let has_room = self.running.len() < self.limits.picks;
        let Some(mut sequence) = self.waiting.pop_front_if(|_| has_room) else { return false };
        let reused = sequence.share_prefix(&mut self.pages);
        let admitted = sequence.reserve(&mut self.pages);
        if admitted {
            self.reused_tokens += reused as u64;
            self.running.push(sequence);
        } else {
            sequence.release(&mut self.pages);
            self.waiting.push_front(sequence);
        }
        admitted
    }

    pub fn advance(&mut self, picked: Vec<Picked>) -> Vec<(RequestId, Event)> {
        let (mut picked, mut events) = (picked.into_iter(), Vec::new());
        self.running.retain_mut(|sequence| {
            let id = sequence.id;
            let Some(last) = sequence.advance(&mut picked, &mut self.pages, |event| events.push((id, event))) else {
                return true;
            };
            events.push((id, last));
            sequence.release(&mut self.pages);
            false
        });
        events
    }
}
