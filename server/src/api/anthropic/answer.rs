//! Writes a message, whole or as events.

use std::sync::Arc;

use axum::body::Body;
use halfbyte_core::chat::Finish;
use serde_json::{Value, json};

use super::errors;
use super::request::{self, Request};
use crate::api::blocks::{Block, Blocks, Change, Kind};
use crate::api::conversation::{self, Decoded};
use crate::api::delivery::{Events, named_event};
use crate::api::endpoint::{Endpoint, Prepared};
use crate::api::lazy_json::LazyJson;
use crate::api::opaque;
use crate::choices::SequenceOutput;
use crate::error::{ApiError, ApiResult, FieldNames};
use crate::presence::Presence;
use crate::record::{Record, Stats};

pub struct Messages {
    record: Arc<Record>,
    blocks: Blocks,
    max_tokens: Option<usize>,
    omits_thinking: bool,
    has_started: bool,
}

impl Endpoint for Messages {
    const FIELD_NAMES: FieldNames = FieldNames {
        prompt: "messages",
        tool: "",
        parameters: "input_schema",
        format: "output_config.format",
        schema: "output_config.format.schema",
    };

    async fn prepare(record: &Arc<Record>, body: Body, presence: Presence) -> ApiResult<Prepared<Self>> {
        let state = &record.state;
        let record = Arc::clone(record);
        let decode = move |state: &_, fields| {
            let Request { conversation, delivery, omits_thinking } = request::decode(state, fields)?;
            let max_tokens = conversation.request.options.max_tokens;
            let endpoint = Self { record, blocks: Blocks::default(), max_tokens, omits_thinking, has_started: false };
            Ok(Decoded { endpoint, conversation, delivery, n: 1 })
        };
        conversation::prepare(state, body, presence, decode).await
    }

    fn whole(mut self, outputs: Vec<SequenceOutput>) -> LazyJson {
        self.blocks = Blocks::whole(outputs.into_iter().flat_map(|output| output.deltas).collect());
        let content = Vec::from_iter(self.blocks.all.iter().map(|block| self.whole_block(block)));
        LazyJson::extend(self.message(), [("content", LazyJson::list(content))])
    }

    fn events(&mut self, output: SequenceOutput) -> Events {
        let mut events = Vec::new();
        // The first event has the prompt's counts, so it waits for the first output.
        if !std::mem::replace(&mut self.has_started, true) {
            let mut message = self.message();
            message["content"] = json!([]);
            events.push(json!({ "type": "message_start", "message": message }));
        }
        for delta in output.deltas {
            for change in self.blocks.push(delta) {
                events.extend(self.block_events(change));
            }
        }
        send(events)
    }

    fn close(&mut self) -> Events {
        let (stop_reason, stop_sequence) = self.stop();
        let delta = json!({ "stop_reason": stop_reason, "stop_sequence": stop_sequence });
        send(vec![
            json!({ "type": "message_delta", "delta": delta, "usage": self.usage() }),
            json!({ "type": "message_stop" }),
        ])
    }

    fn fail(&mut self, error: &ApiError) -> Events {
        send(vec![errors::body(error, &self.record)])
    }
}

impl Messages {
    /// All of the message but its content.
    fn message(&self) -> Value {
        let (stop_reason, stop_sequence) = self.stop();
        json!({
            "id": format!("msg_{}", self.record.id),
            "type": "message",
            "role": "assistant",
            "model": self.record.model_name(),
            "stop_reason": stop_reason,
            "stop_sequence": stop_sequence,
            "usage": self.usage(),
        })
    }

    /// The reason, and the stop sequence if it was one.
    fn stop(&self) -> (Option<&'static str>, Option<&str>) {
        let Some(finish) = &self.blocks.finish else { return (None, None) };
        let reason = match finish {
            Finish::Length if self.has_filled_context() => "model_context_window_exceeded",
            Finish::Length => "max_tokens",
            // A stream cannot take back a malformed call. This reason tells the client not to run it.
            _ if self.blocks.all.iter().any(|block| !block.is_whole) => "schema_enforcement_failed",
            Finish::StopString(sequence) => return (Some("stop_sequence"), Some(sequence)),
            Finish::ToolCalls => "tool_use",
            _ => "end_turn",
        };
        (Some(reason), None)
    }

    fn has_filled_context(&self) -> bool {
        let Stats { prompt_tokens, output_tokens, .. } = *self.record.stats();
        prompt_tokens + output_tokens >= self.record.state.model.session_len() && self.max_tokens != Some(output_tokens)
    }

    /// Anthropic's `input_tokens` leaves out those that came from the cache.
    fn usage(&self) -> Value {
        let Stats { prompt_tokens, cached_tokens, output_tokens, reasoning_tokens, .. } = *self.record.stats();
        json!({
            "input_tokens": prompt_tokens - cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": output_tokens,
            "output_tokens_details": { "thinking_tokens": reasoning_tokens },
        })
    }

    fn whole_block(&self, Block { kind, text, .. }: &Block) -> LazyJson {
        match kind {
            Kind::Reasoning => {
                let shown = if self.omits_thinking { "" } else { text };
                json!({ "type": "thinking", "thinking": shown, "signature": opaque::wrap(text) }).into()
            }
            Kind::Text => json!({ "type": "text", "text": text }).into(),
            // Parsing the arguments again would round their large numbers.
            Kind::Call { id, name } => LazyJson::extend(
                json!({ "type": "tool_use", "id": id, "name": name }),
                [("input", LazyJson::verbatim(text.clone()))],
            ),
        }
    }

    fn block_events(&self, change: Change) -> Vec<Value> {
        let blocks = &self.blocks.all;
        let delta = |index, delta| json!({ "type": "content_block_delta", "index": index, "delta": delta });
        match change {
            Change::Opened(index) => {
                let empty = match &blocks[index].kind {
                    Kind::Reasoning => json!({ "type": "thinking", "thinking": "", "signature": "" }),
                    Kind::Text => json!({ "type": "text", "text": "" }),
                    Kind::Call { id, name } => json!({ "type": "tool_use", "id": id, "name": name, "input": {} }),
                };
                vec![json!({ "type": "content_block_start", "index": index, "content_block": empty })]
            }
            Change::Grew(index, more) => {
                let piece = match blocks[index].kind {
                    // An empty piece still shows the client that the model is at work.
                    Kind::Reasoning if self.omits_thinking => json!({ "type": "thinking_delta", "thinking": "" }),
                    Kind::Reasoning => json!({ "type": "thinking_delta", "thinking": more }),
                    Kind::Text => json!({ "type": "text_delta", "text": more }),
                    Kind::Call { .. } => json!({ "type": "input_json_delta", "partial_json": more }),
                };
                vec![delta(index, piece)]
            }
            Change::Closed(index) => {
                let Block { kind, text, .. } = &blocks[index];
                let signature = (*kind == Kind::Reasoning)
                    .then(|| delta(index, json!({ "type": "signature_delta", "signature": opaque::wrap(text) })));
                signature.into_iter().chain([json!({ "type": "content_block_stop", "index": index })]).collect()
            }
        }
    }
}

/// Each event is named for its type.
fn send(events: Vec<Value>) -> Events {
    let named = |event: Value| named_event(event["type"].as_str().unwrap_or_default(), [event.to_string()]);
    Box::new(events.into_iter().flat_map(named))
}
