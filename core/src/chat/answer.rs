//! One answer, built up from the engine's events.

use crate::engine::{Event, FinishReason};
use crate::text::TextStream;
use crate::{Result, TokenId};

/// An answer in progress. A stop string ends it without the engine's knowledge, so its owner cancels the request then.
pub struct Answer {
    text: TextStream,
    /// The tokens so far, without an end token.
    pub token_ids: Vec<u32>,
    /// The prompt's tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// `None` until it is whole.
    pub finish_reason: Option<FinishReason>,
}

impl Answer {
    pub(super) fn new(text: TextStream) -> Self {
        Self { text, token_ids: Vec::new(), cached_tokens: 0, finish_reason: None }
    }

    /// Makes this the completion of a raw prompt, before any event. A chat's answer is a text of its own.
    pub fn continue_from(&mut self, prompt: &[TokenId]) {
        self.text.continue_from(prompt);
    }

    /// Takes one event, and returns the text that it releases.
    pub fn take(&mut self, event: Event) -> Result<String> {
        let piece = match event {
            Event::Token(token) => {
                self.token_ids.push(token.0);
                self.text.push(token)?
            }
            Event::Finished(reason) => {
                self.finish_reason = Some(reason);
                self.text.finish()?
            }
            Event::Reused(tokens) => {
                self.cached_tokens = tokens;
                String::new()
            }
            Event::Logits(_) | Event::Logprobs(_) | Event::Embedding(_) => String::new(),
            Event::Failed(error) => return Err(error),
        };
        if self.text.stopped() {
            self.finish_reason = Some(FinishReason::Stop);
        }
        Ok(piece)
    }
}
