//! Writes a response, whole or as events, and stores it.

use std::sync::Arc;

use axum::body::Body;
use halfbyte_core::chat::Finish;
use serde_json::{Value, json};

use super::output::{Event, Output, response_id};
use super::request::{self, Echo, Request, Turn};
use crate::api::blocks::Blocks;
use crate::api::conversation::{self, Decoded};
use crate::api::delivery::{Events, named_event};
use crate::api::endpoint::{Endpoint, Prepared};
use crate::api::lazy_json::LazyJson;
use crate::choices::SequenceOutput;
use crate::error::{ApiError, ApiResult, FieldNames};
use crate::presence::Presence;
use crate::record::{Record, Stats};
use crate::store::StoredResponse;

pub struct Responses {
    record: Arc<Record>,
    output: Output,
    echo: Echo,
    turn: Option<Turn>,
    created_at: i64,
    events_sent: usize,
}

impl Endpoint for Responses {
    const FIELD_NAMES: FieldNames = FieldNames {
        prompt: "input",
        tool: "",
        parameters: "parameters",
        format: "text.format",
        schema: "text.format.schema",
    };

    async fn prepare(record: &Arc<Record>, body: Body, presence: Presence) -> ApiResult<Prepared<Self>> {
        let state = &record.state;
        let record = Arc::clone(record);
        let decode = move |_: &_, fields| {
            let Request { conversation, delivery, echo, style, turn } = request::decode(&record, fields)?;
            let output = Output::new(Arc::clone(&record), style);
            let created_at = chrono::Utc::now().timestamp();
            let endpoint = Self { record, output, echo, turn, created_at, events_sent: 0 };
            Ok(Decoded { endpoint, conversation, delivery, n: 1 })
        };
        conversation::prepare(state, body, presence, decode).await
    }

    fn whole(mut self, outputs: Vec<SequenceOutput>) -> LazyJson {
        for SequenceOutput { deltas, scored, .. } in outputs {
            self.output.blocks = Blocks::whole(deltas);
            self.output.unclaimed = scored;
        }
        self.finish()
    }

    fn open(&mut self) -> Events {
        let event = |kind| response_event(kind, self.response(self.head("in_progress")));
        self.send(["response.created", "response.in_progress"].map(event).into())
    }

    fn events(&mut self, output: SequenceOutput) -> Events {
        self.output.unclaimed.extend(output.scored);
        let mut events = Vec::new();
        for delta in output.deltas {
            for change in self.output.blocks.push(delta) {
                events.extend(self.output.events(change));
            }
        }
        self.send(events)
    }

    fn close(&mut self) -> Events {
        let kind = if self.is_cut_short() { "response.incomplete" } else { "response.completed" };
        let event = response_event(kind, self.finish());
        self.send(vec![event])
    }

    /// The event's type has the error's fields at the top, and OpenAI's clients raise an exception only for `error`.
    fn fail(&mut self, error: &ApiError) -> Events {
        let inner = error.body()["error"].take();
        let mut fields = Vec::from(["code", "message", "param"].map(|name| (name, inner[name].clone().into())));
        fields.push(("error", inner.into()));

        let code = if error.status.is_server_error() { "server_error" } else { "invalid_prompt" };
        let mut head = self.head("failed");
        head["error"] = json!({ "code": code, "message": error.message() });
        let failed = response_event("response.failed", self.response(head));
        self.send(vec![Event { kind: "error", fields }, failed])
    }
}

impl Responses {
    fn is_cut_short(&self) -> bool {
        self.output.blocks.finish == Some(Finish::Length)
    }

    /// The final response. It is stored before it is sent, so that the client's next request finds it.
    fn finish(&mut self) -> LazyJson {
        let mut head = self.head(if self.is_cut_short() { "incomplete" } else { "completed" });
        if self.is_cut_short() {
            head["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        } else {
            head["completed_at"] = chrono::Utc::now().timestamp().into();
        }
        head["usage"] = self.usage();
        self.output.settle_logprobs();
        let response = self.response(head.clone());

        if let Some(Turn { previous, input }) = self.turn.take() {
            self.output.drop_logprobs();
            let mut json: String = self.response(head).collect();
            json.shrink_to_fit();
            let stored = StoredResponse { previous, input, output: self.output.take_history(), json };
            let bytes = stored.bytes();
            self.record.state.responses.insert(self.record.owner(), response_id(&self.record.id), stored, bytes);
        }
        response
    }

    /// A response's own fields, but for its output.
    fn head(&self, status: &str) -> Value {
        json!({
            "id": response_id(&self.record.id),
            "object": "response",
            "created_at": self.created_at,
            "completed_at": null,
            "model": self.record.model_name(),
            "status": status,
            "error": null,
            "incomplete_details": null,
            "usage": null,
        })
    }

    fn response(&self, head: Value) -> LazyJson {
        let echo = self.echo.iter().map(|(name, json)| (*name, LazyJson::verbatim(Arc::clone(json))));
        LazyJson::extend(head, [("output", self.output.items())].into_iter().chain(echo))
    }

    fn usage(&self) -> Value {
        let Stats { prompt_tokens, cached_tokens, output_tokens, reasoning_tokens, .. } = *self.record.stats();
        json!({
            "input_tokens": prompt_tokens,
            "input_tokens_details": { "cached_tokens": cached_tokens, "cache_write_tokens": 0 },
            "output_tokens": output_tokens,
            "output_tokens_details": { "reasoning_tokens": reasoning_tokens },
            "total_tokens": prompt_tokens + output_tokens,
        })
    }

    fn send(&mut self, events: Vec<Event>) -> Events {
        let numbers = self.events_sent..;
        self.events_sent += events.len();
        Box::new(events.into_iter().zip(numbers).flat_map(|(Event { kind, fields }, number)| {
            named_event(kind, LazyJson::extend(json!({ "type": kind, "sequence_number": number }), fields))
        }))
    }
}

fn response_event(kind: &'static str, response: LazyJson) -> Event {
    Event { kind, fields: vec![("response", response)] }
}
