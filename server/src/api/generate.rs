//! The course of every request that generates: prepare, run, and answer whole or as server-sent events.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::StreamExt;
use futures_util::stream::{iter, unfold};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::sleep;

use super::delivery::{self, Delivery, Events};
use super::endpoint::{Endpoint, Prepared};
use crate::admission::Ticket;
use crate::choices::{Choices, SequenceOutput};
use crate::error::ApiResult;
use crate::presence::Presence;
use crate::record::Record;
use crate::threads;

/// How long a stream may be silent.
const KEEP_ALIVE: Duration = Duration::from_secs(15);

pub async fn generate<E: Endpoint>(
    Extension(record): Extension<Arc<Record>>,
    Extension(presence): Extension<Presence>,
    body: Body,
) -> ApiResult<Response> {
    let state = &record.state;
    state.check_health()?;
    let mut ticket = state.admission.enter().await?;
    let Prepared { endpoint, jobs, grammar, delivery, permits } = E::prepare(&record, body, presence).await?;
    record.adapter.get_or_init(|| jobs.first().and_then(|job| job.request.adapter));
    let count = jobs.len();
    state.admission.extend(&mut ticket, count)?;
    let guides = match grammar {
        Some(grammar) => state.grammars()?.compile(grammar, count, E::FIELD_NAMES).await?,
        None => Vec::new(),
    };
    let choices = Choices::start(&record, jobs, guides, E::FIELD_NAMES);
    let run = Run { record, endpoint, choices, permits: (ticket, permits) };
    match delivery {
        Delivery::Whole => run.whole(count).await,
        Delivery::Stream => Ok(run.stream()),
    }
}

struct Run<E> {
    record: Arc<Record>,
    endpoint: E,
    choices: Choices,
    /// They are held until the answer is written, so that they bound the answers that wait for slow readers too.
    permits: (Ticket, Vec<OwnedSemaphorePermit>),
}

impl<E: Endpoint> Run<E> {
    async fn whole(mut self, count: usize) -> ApiResult<Response> {
        let mut outputs = Vec::from_iter((0..count).map(|index| SequenceOutput::new(index, Vec::new())));
        while let Some(output) = self.choices.next().await? {
            outputs[output.index].append(output);
        }
        let Self { endpoint, permits, .. } = self;
        Ok(threads::run(move || delivery::whole(endpoint.whole(outputs), permits)).await?)
    }

    fn stream(mut self) -> Response {
        let first = iter([self.endpoint.open()]);
        delivery::stream(first.chain(unfold(Some(self), move |run| async move {
            let mut run = run?;
            let (events, outcome) = run.next_events().await;
            let Some(outcome) = outcome else { return Some((events, Some(run))) };
            run.record.end(StatusCode::OK, outcome.err().as_ref());
            Some((events, None))
        })))
    }

    /// The next events, with the request's outcome if they are the last.
    async fn next_events(&mut self) -> (Events, Option<ApiResult<()>>) {
        let next = tokio::select! {
            // The error overtakes what a slow reader has yet to read, for which there is no time.
            biased;
            error = self.record.state.cut_off.wait() => Err(error.clone()),
            next = self.choices.next() => next,
            () = sleep(KEEP_ALIVE) => return (delivery::keep_alive(), None),
        };
        match next {
            Ok(Some(output)) => {
                self.choices.backlog.remove(&output.scored);
                (self.endpoint.events(output), None)
            }
            Ok(None) => (self.endpoint.close(), Some(Ok(()))),
            Err(error) => (self.endpoint.fail(&error), Some(Err(error))),
        }
    }
}
