//! The course of a completion of either kind: prepare, run, and answer whole or as server-sent events.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::stream::unfold;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::delivery::{self, Events, event};
use super::endpoint::{Endpoint, Prepared};
use super::lazy_json::LazyJson;
use super::options::Delivery;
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
    let Prepared { endpoint, jobs, options } = E::prepare(state, body, presence).await?;
    let count = jobs.len();
    state.admission.extend(&mut ticket, count)?;
    let guides = match options.grammar {
        Some(grammar) => state.grammars()?.compile(grammar, count).await?,
        None => Vec::new(),
    };
    let choices = Choices::start(&record, jobs, guides);
    let envelope = Envelope {
        id: format!("{}-{}", E::ID_PREFIX, record.id),
        object: if options.delivery == Delivery::Whole { E::OBJECT } else { E::CHUNK_OBJECT },
        created: chrono::Utc::now().timestamp(),
        model: state.settings.name.clone(),
    };
    let run = Run { record, endpoint, choices, envelope, ticket };
    match options.delivery {
        Delivery::Whole => run.whole(count).await,
        Delivery::Stream { with_usage } => Ok(run.stream(with_usage)),
    }
}

/// The fields around the choices of an answer or a chunk.
struct Envelope {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
}

impl Envelope {
    fn around(&self, choices: Vec<LazyJson>, usage: Option<Value>) -> LazyJson {
        let fields = [
            ("id", json!(self.id).into()),
            ("object", json!(self.object).into()),
            ("created", json!(self.created).into()),
            ("model", json!(self.model).into()),
            ("choices", LazyJson::list(choices)),
        ];
        LazyJson::object(fields.into_iter().chain(usage.map(|usage| ("usage", usage.into()))))
    }
}

struct Run<E> {
    record: Arc<Record>,
    endpoint: E,
    choices: Choices,
    envelope: Envelope,
    /// It is held until the answer is written, so that it bounds the answers that wait for slow readers too.
    ticket: Ticket,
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
        let Self { record, endpoint, envelope, ticket, .. } = self;
        let write = move || {
            let choices = endpoint.choices(&record.state, outputs);
            delivery::whole(envelope.around(choices, Some(record.usage())), ticket)
        };
        Ok(threads::run(write).await?)
    }

    fn stream(self, with_usage: bool) -> Response {
        delivery::stream(unfold(Some(self), move |run| async move {
            let mut run = run?;
            let (events, status) = run.next_events(with_usage).await;
            run.record.stats().status = status.map(|status| status.as_u16());
            Some((events, status.is_none().then_some(run)))
        }))
    }

    /// The next events, with the request's status if they are the last.
    async fn next_events(&mut self, with_usage: bool) -> (Events, Option<StatusCode>) {
        let state = &self.record.state;
        let next = tokio::select! {
            // The error overtakes what a slow reader has yet to read, for which there is no time.
            biased;
            error = state.cut_off.wait() => Err(error.clone()),
            next = self.choices.next() => next,
            () = sleep(KEEP_ALIVE) => return (delivery::keep_alive(), None),
        };
        match next {
            Ok(Some(output)) => {
                self.choices.backlog.remove(&output.scored);
                let chunk = |delta| self.envelope.around(vec![delta], with_usage.then_some(Value::Null));
                let chunks = Vec::from_iter(self.endpoint.deltas(state, output).into_iter().map(chunk));
                (Box::new(chunks.into_iter().flat_map(event)), None)
            }
            Ok(None) => {
                let usage = with_usage.then(|| self.envelope.around(Vec::new(), Some(self.record.usage())));
                let done = event(["[DONE]".to_owned()]);
                (Box::new(usage.into_iter().flat_map(event).chain(done)), Some(StatusCode::OK))
            }
            Err(error) => (Box::new(event([error.body().to_string()])), Some(error.status)),
        }
    }
}
