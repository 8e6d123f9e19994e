//! Which requests the server takes on, and when.
//!
//! A request that is in progress may hold a body, a grammar and an answer of megabytes each, and lengthens the engine's
//! queue. So only so many have a place at once. The others wait in line with their bodies unread, and hold just a
//! connection.

use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, ApiResult};
use crate::threads::turn;

const MIN_PLACES: usize = 512;

pub struct Admission {
    max_sequences: usize,
    /// One permit for each sequence that runs or waits. A request counts as one until it has been read.
    sequences: Arc<Semaphore>,
    /// One permit for each request in progress.
    places: Arc<Semaphore>,
    /// Each request in line holds a clone.
    line: Arc<()>,
}

/// A request's place and its sequences' permits, which it gives back when dropped.
pub struct Ticket {
    sequences: OwnedSemaphorePermit,
    _place: OwnedSemaphorePermit,
}

impl Admission {
    /// There are places for at least two batches, so that the next is ready when one ends.
    pub fn new(max_sequences: usize, batch_size: usize) -> Self {
        Self {
            max_sequences,
            sequences: Arc::new(Semaphore::new(max_sequences)),
            places: Arc::new(Semaphore::new(MIN_PLACES.max(2 * batch_size))),
            line: Arc::new(()),
        }
    }

    /// Waits for a place, in order of arrival. A full server answers 429 at once.
    pub async fn enter(&self) -> ApiResult<Ticket> {
        let sequences = self.take(1)?;
        let _in_line = Arc::clone(&self.line);
        Ok(Ticket { sequences, _place: turn(&self.places).await })
    }

    /// Makes a ticket good for `count` sequences, or answers 429. More sequences than the limit take every permit.
    pub fn extend(&self, ticket: &mut Ticket, count: usize) -> ApiResult<()> {
        let missing = count.min(self.max_sequences).saturating_sub(ticket.sequences.num_permits());
        ticket.sequences.merge(self.take(missing)?);
        Ok(())
    }

    /// How many requests wait for a place.
    pub fn in_line(&self) -> usize {
        Arc::strong_count(&self.line) - 1
    }

    fn take(&self, count: usize) -> ApiResult<OwnedSemaphorePermit> {
        Arc::clone(&self.sequences).try_acquire_many_owned(count as u32).map_err(|_| {
            let problem = format!("the server is at its limit of {} sequences; try again shortly", self.max_sequences);
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, problem).code("rate_limit_exceeded")
        })
    }
}
