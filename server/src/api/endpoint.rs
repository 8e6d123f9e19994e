//! What differs between the two kinds of completion.

use std::sync::Arc;

use axum::body::Body;
use serde::Serialize;

use super::fields::Fields;
use super::lazy_json::LazyJson;
use super::options::Options;
use crate::choices::{Job, SequenceOutput};
use crate::error::ApiResult;
use crate::presence::Presence;
use crate::state::AppState;

/// A value writes one request's answer.
pub trait Endpoint: Sized + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    fn prepare(
        state: &Arc<AppState>,
        body: Body,
        presence: Presence,
    ) -> impl Future<Output = ApiResult<Prepared<Self>>> + Send;

    /// The answer to the same request at `…/render`.
    fn render(state: &AppState, fields: Fields, presence: &Presence) -> ApiResult<impl Serialize>;

    /// The streamed choices that new output makes, one for each chunk.
    fn deltas(&mut self, state: &Arc<AppState>, output: SequenceOutput) -> Vec<LazyJson>;

    /// The choices of a whole answer, from each sequence's outputs joined.
    fn choices(self, state: &Arc<AppState>, outputs: Vec<SequenceOutput>) -> Vec<LazyJson>;
}

/// A request that is ready to run, once its grammar is compiled.
pub struct Prepared<E> {
    pub endpoint: E,
    pub jobs: Vec<Job>,
    pub options: Options,
}
