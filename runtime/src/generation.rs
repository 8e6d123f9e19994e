//! One answer, as a stream of text.

use std::sync::Arc;
use std::sync::mpsc::Sender;

use halfbyte_core::Result;
use halfbyte_core::engine::{FinishReason, Request, RequestId};
use halfbyte_core::generate::Answer;

use crate::engine_thread::{Command, EngineThread, Events, stopped};

/// An answer in progress. Iterate for its text, in pieces of whole characters. Dropping it stops the work.
pub struct Generation {
    events: Events,
    canceller: Canceller,
    answer: Answer,
    over: bool,
    /// Lets the answer outlive its [`crate::Model`].
    _engine: Arc<EngineThread>,
}

/// Stops a [`Generation`] from any thread.
#[derive(Clone, Debug)]
pub struct Canceller {
    id: RequestId,
    commands: Sender<Command>,
}

impl Canceller {
    /// Ends the answer after the step that is running. It does nothing to one that is over.
    pub fn cancel(&self) {
        self.commands.send(Command::Cancel(self.id)).ok();
    }
}

impl Generation {
    pub(crate) fn start(engine: &Arc<EngineThread>, request: Request, answer: Answer) -> Result<Self> {
        let (id, events, commands) = engine.submit(request)?;
        let (canceller, _engine) = (Canceller { id, commands }, Arc::clone(engine));
        Ok(Self { events, canceller, answer, over: false, _engine })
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
            self.over = true;
            return Ok(String::new());
        };
        let piece = self.answer.take(event)?;
        if self.answer.finish_reason.is_some() {
            self.over = true;
            self.canceller.cancel();
        }
        Ok(piece)
    }
}

impl Iterator for Generation {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        while !self.over {
            let piece = self.advance();
            self.over |= piece.is_err();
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
