//! One answer, as a stream of text.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use halfbyte_core::Result;
use halfbyte_core::chat::Answer;
use halfbyte_core::engine::{Event, FinishReason, Request};

use crate::engine_thread::{EngineThread, RequestHandle, stopped};

/// An answer in progress. Iterate for its text, in pieces of whole characters. Dropping it stops the work.
pub struct Generation {
    events: Receiver<Option<Event>>,
    canceller: Canceller,
    answer: Answer,
    finished: bool,
    /// Lets the answer outlive its [`crate::Model`].
    _engine: Arc<EngineThread>,
}

/// Stops a [`Generation`] from any thread.
#[derive(Clone, Debug)]
pub struct Canceller(RequestHandle);

impl Canceller {
    /// Ends the answer after the step that is running. It does nothing to one that is over.
    pub fn cancel(&self) {
        self.0.cancel();
    }
}

impl Generation {
    pub(crate) fn start(engine: &Arc<EngineThread>, request: Request, answer: Answer) -> Result<Self> {
        let (listener, events) = channel();
        let handle = engine.submit(request, move |event| drop(listener.send(event)))?;
        Ok(Self { events, canceller: Canceller(handle), answer, finished: false, _engine: Arc::clone(engine) })
    }

    /// The answer's tokens so far, without an end token.
    pub fn token_ids(&self) -> &[u32] {
        &self.answer.token_ids
    }

    /// Why the answer ended. `None` while it runs, and if it failed or was cancelled.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.answer.finish_reason
    }

    /// A handle that stops this answer.
    pub fn canceller(&self) -> Canceller {
        Canceller::clone(&self.canceller)
    }

    /// Waits for one event, and returns the text that it releases.
    fn advance(&mut self) -> Result<String> {
        let Some(event) = self.events.recv().map_err(|_| stopped())? else {
            self.finished = true;
            return Ok(String::new());
        };
        let piece = self.answer.take(event)?;
        if self.answer.finish_reason.is_some() {
            self.finished = true;
            self.canceller.cancel();
        }
        Ok(piece)
    }
}

impl Iterator for Generation {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.finished {
            let piece = self.advance();
            self.finished |= piece.is_err();
            if !piece.as_ref().is_ok_and(String::is_empty) {
                return Some(piece);
            }
        }
        None
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}
