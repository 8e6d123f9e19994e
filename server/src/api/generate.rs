//! The course of a completion of either kind: prepare, run, and answer whole or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::StreamExt;
use futures_util::stream::{iter, unfold};
use serde::Serialize;
use serde_json::{Value, json};

use super::body::prepare;
use super::fields::Fields;
use super::options::Delivery;
use crate::choices::{Choices, Job, SequenceOutput};
use crate::error::ApiResult;
use crate::record::Record;
use crate::state::AppState;

/// What differs between the kinds. A value writes one request's answer.
pub trait Endpoint: Sized + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    fn prepare(state: &AppState, fields: Fields) -> ApiResult<(Self, Vec<Job>, Delivery)>;

    /// The answer to the same request at `…/render`.
    fn render(state: &AppState, fields: Fields) -> ApiResult<impl Serialize>;

    /// The streamed choices that new output makes, one for each chunk.
    fn deltas(&mut self, state: &AppState, output: SequenceOutput) -> Vec<Value>;

    /// The choices of a whole answer, from each sequence's outputs joined.
    fn choices(self, state: &AppState, outputs: Vec<SequenceOutput>) -> Vec<Value>;
}

pub async fn generate<E: Endpoint>(Extension(record): Extension<Arc<Record>>, body: Body) -> ApiResult<Response> {
    let state = &record.state;
    state.check_health()?;
    // The first permit is taken before any work, so that a full server refuses at once.
    let mut permits = state.admit(1)?;
    let (endpoint, jobs, delivery) = prepare(state, body, E::prepare).await?;
    permits.merge(state.admit(jobs.len().min(state.settings.max_sequences) - 1)?);
    let count = jobs.len();
    let choices = Choices::start(&record, jobs, permits);
    let envelope = json!({
        "id": format!("{}-{}", E::ID_PREFIX, record.id),
        "object": if delivery == Delivery::Whole { E::OBJECT } else { E::CHUNK_OBJECT },
        "created": chrono::Utc::now().timestamp(),
        "model": state.settings.name,
    });
    let run = Run { record, endpoint, choices, envelope };
    match delivery {
        Delivery::Whole => run.whole(count).await,
        Delivery::Stream { with_usage } => Ok(run.stream(with_usage)),
    }
}

struct Run<E> {
    record: Arc<Record>,
    endpoint: E,
    choices: Choices,
    envelope: Value,
}

impl<E: Endpoint> Run<E> {
    async fn whole(mut self, count: usize) -> ApiResult<Response> {
        let empty = |index| SequenceOutput { index, text: String::new(), scored: Vec::new(), finish_reason: None };
        let mut outputs = Vec::from_iter((0..count).map(empty));
        while let Some(output) = self.choices.next().await? {
            let whole = &mut outputs[output.index];
            whole.text += &output.text;
            whole.scored.extend(output.scored);
            whole.finish_reason = output.finish_reason;
        }
        let Self { record, endpoint, mut envelope, .. } = self;
        // With log-probabilities, this can be megabytes of JSON.
        let written = tokio::task::spawn_blocking(move || {
            envelope["choices"] = endpoint.choices(&record.state, outputs).into();
            envelope["usage"] = record.usage();
            Json(envelope).into_response()
        });
        Ok(written.await?)
    }

    fn stream(self, with_usage: bool) -> Response {
        let batches = unfold(Some(self), move |run| async move {
            let mut run = run?;
            let (events, status) = run.next_events(with_usage).await;
            run.record.stats().status = status.map(|status| status.as_u16());
            Some((iter(events), status.is_none().then_some(run)))
        });
        let events = batches.flatten().map(|data| Ok::<_, Infallible>(Event::default().data(data)));
        // Comments keep a queued request's connection open, and the header keeps nginx from collecting events.
        ([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::default())).into_response()
    }

    /// The next events' data, with the request's status if they are the last.
    async fn next_events(&mut self, with_usage: bool) -> (Vec<String>, Option<StatusCode>) {
        let next = self.choices.next().await;
        let mut chunk = |choices: Vec<Value>, usage: Value| {
            self.envelope["choices"] = choices.into();
            if with_usage {
                self.envelope["usage"] = usage;
            }
            self.envelope.to_string()
        };
        match next {
            Ok(Some(output)) => {
                let deltas = self.endpoint.deltas(&self.record.state, output);
                (deltas.into_iter().map(|delta| chunk(vec![delta], Value::Null)).collect(), None)
            }
            Ok(None) => {
                let usage = with_usage.then(|| chunk(Vec::new(), self.record.usage()));
                (usage.into_iter().chain(["[DONE]".into()]).collect(), Some(StatusCode::OK))
            }
            Err(error) => (vec![error.body().to_string()], Some(error.status)),
        }
    }
}
