//! One answer, as a stream of deltas.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Instant;
use std::vec;

use halfbyte_core::chat::{Answer, Delta, Hint, Matcher, Problem, too_complex};
use halfbyte_core::engine::{Event, Request};
use halfbyte_core::{Error, Result, TokenId};

use crate::engine_thread::{EngineThread, RequestHandle, stopped};

/// A chat's answer in progress. Iterate for its [`Delta`]s, or collect them into a [`crate::Message`]. Dropping it stops
/// the work. Under a schema or a forced call, it advances only as it is read.
pub struct Reply {
    /// Each has the engine's time for it, so that a slow reader does not pass for a slow model.
    events: Receiver<(Option<Event>, Instant)>,
    submitted: Instant,
    /// When the first token was sampled, and the latest.
    sampled: Option<(Instant, Instant)>,
    canceller: Canceller,
    pub(crate) answer: Answer,
    matcher: Option<Matcher>,
    unread: vec::IntoIter<Delta>,
    finished: bool,
    /// Lets the answer outlive its [`crate::Model`].
    _engine: Arc<EngineThread>,
}

/// Stops a [`Reply`] or a [`crate::Generation`] from any thread.
#[derive(Clone, Debug)]
pub struct Canceller(RequestHandle);

impl Canceller {
    /// Ends the answer after the step that is running. It does nothing to one that is over.
    pub fn cancel(&self) {
        self.0.cancel();
    }
}

/// A problem in the words of this API.
pub(crate) fn public_error(problem: Problem) -> Error {
    problem.into_error(|hint| (hint == Hint::RaiseContext).then_some("raise `LoadOptions::session_len`"))
}

impl Reply {
    pub(crate) fn start(
        engine: &Arc<EngineThread>,
        request: Request,
        answer: Answer,
        matcher: Option<Matcher>,
        wake: impl Fn() + Send + 'static,
    ) -> Result<Self> {
        let (listener, events) = channel();
        let request = Request { guided: matcher.is_some(), ..request };
        let submitted = Instant::now();
        let handle = engine.submit(request, move |event| {
            listener.send((event, Instant::now())).ok();
            wake();
        })?;
        let mut reply = Self {
            events,
            submitted,
            sampled: None,
            canceller: Canceller(handle),
            answer,
            matcher,
            unread: vec::IntoIter::default(),
            finished: false,
            _engine: Arc::clone(engine),
        };
        reply.send_mask(None)?;
        Ok(reply)
    }

    /// The answer's tokens so far, without an end token.
    pub fn token_ids(&self) -> &[u32] {
        &self.answer.token_ids
    }

    /// A handle that stops this answer.
    pub fn canceller(&self) -> Canceller {
        Canceller::clone(&self.canceller)
    }

    /// The prompt's tokens that came from the prefix cache.
    #[doc(hidden)]
    pub fn cached_tokens(&self) -> usize {
        self.answer.cached_tokens
    }

    /// The seconds until the first of [`Self::token_ids`], and from that to the last. `None` while there is none.
    #[doc(hidden)]
    pub fn prefill_and_decode_seconds(&self) -> Option<(f64, f64)> {
        self.sampled.map(|(first, last)| ((first - self.submitted).as_secs_f64(), (last - first).as_secs_f64()))
    }

    /// Waits for one event, and returns the deltas that it releases.
    #[doc(hidden)]
    pub fn advance(&mut self) -> Result<Vec<Delta>> {
        let (Some(event), time) = self.events.recv().map_err(|_| stopped())? else {
            self.finished = true;
            return Ok(Vec::new());
        };
        if let Event::Token(token) = event {
            self.sampled.get_or_insert((time, time)).1 = time;
            self.send_mask(Some(token))?;
        }
        let deltas = self.answer.take(event).map_err(public_error)?;
        if self.answer.finish_reason.is_some() {
            self.end();
        }
        Ok(deltas)
    }

    fn send_mask(&mut self, token: Option<TokenId>) -> Result<()> {
        if let Some(matcher) = &mut self.matcher {
            let (mask, _) = matcher.next_mask(token).map_err(too_complex)?;
            self.canceller.0.guide(mask);
        }
        Ok(())
    }

    fn end(&mut self) {
        self.finished = true;
        self.canceller.cancel();
    }
}

impl Iterator for Reply {
    type Item = Result<Delta>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.unread.len() == 0 && !self.finished {
            match self.advance() {
                Ok(deltas) => self.unread = deltas.into_iter(),
                Err(error) => {
                    self.end();
                    return Some(Err(error));
                }
            }
        }
        self.unread.next().map(Ok)
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}
