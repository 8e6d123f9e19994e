//! One answer: the engine's events in, deltas out.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;

use super::delta::{Delta, Finish};
use super::problem::Problem;
use super::reply::{Reply, ReplyPlan};
use super::thinking::{ThinkTags, Thinking};
use crate::TokenId;
use crate::engine::{Event, FinishReason, Logprobs, Request};
use crate::text::TextStream;

/// An answer in progress. A stop string ends it without the engine's knowledge, so its owner cancels the request then.
pub struct Answer {
    text: TextStream,
    /// `None` while all that the model writes is passed on as it is.
    reply: Option<Reply>,
    /// Where the thinking of such an answer stands, if it is to be told from the text.
    thinking: Option<(ThinkTags, Thinking)>,
    /// The prompt's tokens whose logprobs are yet to come. A position's logprobs are those of the token after it.
    unscored: VecDeque<TokenId>,
    scored: Vec<(TokenId, Logprobs)>,
    next_logprobs: Option<Logprobs>,
    /// The tokens so far, without an end token.
    pub token_ids: Vec<u32>,
    /// The prompt's tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// `None` until it is whole.
    pub finish_reason: Option<FinishReason>,
}

impl Answer {
    pub(super) fn new(text: TextStream, request: &Request) -> Self {
        Self {
            text,
            reply: None,
            thinking: None,
            unscored: request.logits_from.iter().flat_map(|from| &request.prompt[from + 1..]).copied().collect(),
            scored: Vec::new(),
            next_logprobs: None,
            token_ids: Vec::new(),
            cached_tokens: 0,
            finish_reason: None,
        }
    }

    /// Makes this the completion of a raw prompt, before any event. A chat's answer is a text of its own.
    pub fn continue_from(&mut self, prompt: &[TokenId]) {
        self.text.continue_from(prompt);
    }

    /// Has thinking and calls told apart from the text, and schemas checked. It must come before any event.
    pub fn follow(&mut self, plan: &Arc<ReplyPlan>) {
        match plan.is_verbatim {
            true => self.thinking = plan.think_tags.map(|tags| (tags, plan.thinking)),
            false => self.reply = Some(Reply::new(plan)),
        }
    }

    /// How many of [`Self::token_ids`] are thinking.
    pub fn reasoning_tokens(&self) -> usize {
        self.reply.as_ref().map_or(0, |reply| reply.reasoning_tokens)
    }

    /// Takes one event, and returns what it releases. [`Delta::Done`] is the last of all.
    pub fn take(&mut self, event: Event) -> Result<Vec<Delta>, Problem> {
        let mut deltas = Vec::new();
        match event {
            Event::Token(token) => {
                self.token_ids.push(token.0);
                self.scored.extend(self.next_logprobs.take().map(|logprobs| (token, logprobs)));
                self.release_logprobs(&mut deltas);
                match &mut self.reply {
                    Some(reply) => reply.push(token, &mut self.text, &mut deltas)?,
                    None => self.verbatim(token)?.append_to(&mut deltas),
                }
                if self.text.stopped() || self.reply.as_ref().is_some_and(Reply::is_complete) {
                    self.end(FinishReason::Stop, &mut deltas)?;
                }
            }
            Event::Finished(reason) => {
                self.release_logprobs(&mut deltas);
                match &mut self.reply {
                    Some(reply) => reply.flush(reason == FinishReason::Length, &mut self.text, &mut deltas)?,
                    None => Delta::Text(self.text.finish()?).append_to(&mut deltas),
                }
                self.end(reason, &mut deltas)?;
            }
            Event::Logprobs(logprobs) => match self.unscored.pop_front() {
                Some(token) => self.scored.push((token, logprobs)),
                None => self.next_logprobs = Some(logprobs),
            },
            Event::Reused(tokens) => self.cached_tokens = tokens,
            Event::Logits(_) | Event::Embedding(_) => {}
            Event::Failed(error) => return Err(error.into()),
        }
        Ok(deltas)
    }

    fn verbatim(&mut self, token: TokenId) -> Result<Delta, Problem> {
        let text = self.text.push(token)?;
        let is_thought = self.thinking.as_mut().is_some_and(|(tags, thinking)| tags.advance(thinking, token, &text));
        Ok(if is_thought { Delta::Reasoning(text) } else { Delta::Text(text) })
    }

    fn release_logprobs(&mut self, deltas: &mut Vec<Delta>) {
        if !self.scored.is_empty() {
            self.scored.shrink_to_fit();
            deltas.push(Delta::Logprobs(take(&mut self.scored)));
        }
    }

    fn end(&mut self, reason: FinishReason, deltas: &mut Vec<Delta>) -> Result<(), Problem> {
        let mut finish = match (self.text.stop_string(), reason) {
            (Some(stop), _) => Finish::StopString(stop.to_owned()),
            (None, FinishReason::Stop) => Finish::Stop,
            (None, FinishReason::Length) => Finish::Length,
        };
        if let Some(reply) = &self.reply {
            finish = reply.finish(finish)?;
        }
        self.finish_reason = Some(if finish == Finish::Length { FinishReason::Length } else { FinishReason::Stop });
        deltas.push(Delta::Done(finish));
        Ok(())
    }
}
