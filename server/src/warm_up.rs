//! The step that a server runs before it answers anyone, so that a model which cannot answer is never called healthy.

use std::sync::mpsc::{RecvTimeoutError, channel};

use halfbyte::internal::stopped;
use halfbyte::{Error, Result};
use halfbyte_core::TokenId;
use halfbyte_core::engine::{Event, Request};

use crate::state::AppState;

/// One token fills no page, so it leaves nothing in the prefix cache. It is a word's, since a row that no text has
/// may never have been trained.
pub fn warm_up(state: &AppState) -> Result<()> {
    let vocabulary = state.model.summary().vocabulary;
    let word = state.tokenizer().encode("Hello")?.into_iter().find(|token| token.index() < vocabulary);
    let embeds = !state.model.summary().has_head;
    let request = Request { prompt: vec![word.unwrap_or(TokenId(0))], embeds, ..Request::default() };
    let (listener, events) = channel();
    state.model.engine().submit(request, move |event| drop(listener.send(event)))?;
    let cause = match events.recv_timeout(state.settings.step_timeout) {
        Ok(Some(Event::Failed(cause))) => cause,
        Ok(_) => return Ok(()),
        Err(RecvTimeoutError::Timeout) => state.hung(),
        Err(RecvTimeoutError::Disconnected) => stopped(),
    };
    Err(Error::Backend(format!("the model failed its first step, so it is not served: {cause}")))
}
