//! What differs between the routes that generate.

use std::sync::Arc;

use axum::body::Body;
use halfbyte_core::chat::Grammar;
use tokio::sync::OwnedSemaphorePermit;

use super::delivery::{Delivery, Events, no_events};
use super::lazy_json::LazyJson;
use crate::choices::{Job, SequenceOutput};
use crate::error::{ApiError, ApiResult, FieldNames};
use crate::presence::Presence;
use crate::record::Record;

/// A value writes one request's answer, whole or as a stream.
pub trait Endpoint: Sized + Send + 'static {
    const FIELD_NAMES: FieldNames;

    fn prepare(
        record: &Arc<Record>,
        body: Body,
        presence: Presence,
    ) -> impl Future<Output = ApiResult<Prepared<Self>>> + Send;

    /// A whole answer, from each sequence's outputs joined.
    fn whole(self, outputs: Vec<SequenceOutput>) -> LazyJson;

    /// The events that a stream starts with, before the prompt is read.
    fn open(&mut self) -> Events {
        no_events()
    }

    /// The events that new output makes. From the first output on, the record has counted the prompt.
    fn events(&mut self, output: SequenceOutput) -> Events;

    /// The events that end a stream once every sequence is done.
    fn close(&mut self) -> Events;

    /// The events that end a stream in place of those.
    fn fail(&mut self, error: &ApiError) -> Events;
}

/// A request that is ready to run, once its grammar is compiled.
pub struct Prepared<E> {
    pub endpoint: E,
    pub jobs: Vec<Job>,
    pub grammar: Option<Grammar>,
    pub delivery: Delivery,
    /// For the tiles of its images.
    pub permits: Vec<OwnedSemaphorePermit>,
}
