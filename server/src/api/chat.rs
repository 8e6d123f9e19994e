//! `/v1/chat/completions`.

use std::sync::Arc;

use axum::body::Body;
use halfbyte_core::TokenId;
use halfbyte_core::chat::{Delta, Finish, Message, ToolCall};
use halfbyte_core::engine::Logprobs;
use serde_json::{Value, json};

use super::conversation::{self, Decoded};
use super::delivery::Events;
use super::endpoint::{Endpoint, Prepared};
use super::envelope::{Envelope, finish_reason};
use super::fields::Fields;
use super::lazy_json::LazyJson;
use super::messages;
use super::options::{self, IGNORED_FIELDS, MAX_TOP_LOGPROBS, Manner, UNSUPPORTED_FIELDS};
use super::vocabulary::logprobs_list;
use crate::choices::SequenceOutput;
use crate::error::{ApiError, ApiResult, FieldNames};
use crate::presence::Presence;
use crate::record::Record;
use crate::state::AppState;

/// The fields of OpenAI's, vLLM's and lmdeploy's chats that would change the answer, and that we cannot honour.
const UNSUPPORTED_CHAT_FIELDS: &[&str] =
    &["audio", "functions", "function_call", "web_search_options", "chat_template", "documents", "echo", "input_ids"];
/// vLLM and OpenRouter have the second, and DeepSeek and lmdeploy the first.
const REASONING_KEYS: [&str; 2] = ["reasoning_content", "reasoning"];

pub struct Chat {
    envelope: Envelope,
    progress: Vec<ChoiceState>,
    with_logprobs: bool,
    /// Whether a stream has arguments as they are written, in place of whole calls.
    streams_calls: bool,
}

/// One streamed choice's progress.
#[derive(Clone, Default)]
struct ChoiceState {
    calls: usize,
    sent_role: bool,
}

impl Endpoint for Chat {
    const FIELD_NAMES: FieldNames = FieldNames::CHAT;

    async fn prepare(record: &Arc<Record>, body: Body, presence: Presence) -> ApiResult<Prepared<Self>> {
        let for_envelope = Arc::clone(record);
        conversation::prepare(&record.state, body, presence, |state, fields| decode(state, fields, for_envelope)).await
    }

    fn whole(self, outputs: Vec<SequenceOutput>) -> LazyJson {
        let choices = outputs.into_iter().map(|output| {
            let finish = output.finish().cloned();
            let Message { content, reasoning, tool_calls, .. } = Message::from_iter(output.deltas);
            let content = (tool_calls.is_empty() || !content.is_empty()).then_some(content);
            let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
            if let Some(reasoning) = reasoning {
                add_reasoning(&mut message, &reasoning);
            }
            if !tool_calls.is_empty() {
                message["tool_calls"] = tool_calls.iter().map(call_json).collect();
            }
            let logprobs = self.with_logprobs.then(|| logprobs_json(self.envelope.state(), output.scored));
            choice(output.index, ("message", message), logprobs, finish.as_ref())
        });
        self.envelope.whole("chat.completion", choices.collect())
    }

    fn events(&mut self, output: SequenceOutput) -> Events {
        let finish = output.finish().cloned();
        let progress = &mut self.progress[output.index];
        let role = (!progress.sent_role).then(|| json!({ "role": "assistant", "content": "" }));
        progress.sent_role = true;
        let encoded = output.deltas.into_iter().filter_map(|delta| progress.encode(delta, self.streams_calls));
        let mut deltas = Vec::from_iter(role.into_iter().chain(encoded));
        // The finish reason has a chunk of its own, and logprobs need one to go in.
        let has_only_logprobs = deltas.is_empty() && !output.scored.is_empty();
        if finish.is_some() || has_only_logprobs {
            deltas.push(json!({}));
        }
        let logprobs = (!output.scored.is_empty()).then(|| logprobs_json(self.envelope.state(), output.scored));
        let last = deltas.pop().map(|delta| choice(output.index, ("delta", delta), logprobs, finish.as_ref()));
        let earlier = deltas.into_iter().map(|delta| choice(output.index, ("delta", delta), None, None));
        self.envelope.chunks(earlier.chain(last))
    }

    fn close(&mut self) -> Events {
        self.envelope.close()
    }

    fn fail(&mut self, error: &ApiError) -> Events {
        Envelope::fail(error)
    }
}

impl ChoiceState {
    fn encode(&mut self, delta: Delta, streams_calls: bool) -> Option<Value> {
        let mut call = match delta {
            Delta::Reasoning(text) => {
                let mut delta = json!({});
                add_reasoning(&mut delta, &text);
                return Some(delta);
            }
            Delta::Text(text) => return Some(json!({ "content": text })),
            Delta::CallStart { id, name } if streams_calls => call_json(&ToolCall::new(id, name, "")),
            Delta::CallArguments(text) if streams_calls => json!({ "function": { "arguments": text } }),
            Delta::Call(call) if !streams_calls => call_json(&call),
            _ => return None,
        };
        let is_new = call.get("id").is_some();
        self.calls += usize::from(is_new);
        call["index"] = (self.calls - 1).into();
        Some(json!({ "tool_calls": [call] }))
    }
}

fn decode(state: &AppState, mut fields: Fields, record: Arc<Record>) -> ApiResult<Decoded<Chat>> {
    let mut options = options::take(state, &mut fields)?;
    let Manner { delivery, with_usage, n } = Manner::take(&mut fields)?;
    options.top_logprobs = match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?) {
        (false, Some(1..)) => return Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
        (wanted, count) => wanted.then_some(count.unwrap_or(0)),
    };
    let endpoint = Chat {
        envelope: Envelope::new(record, "chatcmpl", "chat.completion.chunk", with_usage),
        progress: vec![ChoiceState::default(); n],
        with_logprobs: options.top_logprobs.is_some(),
        streams_calls: fields.take("stream_tool_calls")?.unwrap_or(state.settings.streams_tool_calls),
    };
    let mut conversation = messages::take_conversation(state, &mut fields)?;
    conversation.request.options = options;
    fields.only("modalities", &json!(["text"]))?;
    fields.only("verbosity", &json!("medium"))?;
    fields.only("do_preprocess", &json!(true))?;
    fields.only("add_special_tokens", &json!(false))?;
    fields.refuse(UNSUPPORTED_CHAT_FIELDS)?;
    fields.refuse(UNSUPPORTED_FIELDS)?;
    fields.finish(IGNORED_FIELDS);
    Ok(Decoded { endpoint, conversation, delivery, n })
}

fn add_reasoning(words: &mut Value, text: &str) {
    for key in REASONING_KEYS {
        words[key] = text.into();
    }
}

fn call_json(call: &ToolCall) -> Value {
    json!({ "id": call.id, "type": "function", "function": { "name": call.name, "arguments": call.arguments } })
}

/// `words` is a message or a delta, with its field's name.
fn choice(index: usize, words: (&'static str, Value), logprobs: Option<LazyJson>, finish: Option<&Finish>) -> LazyJson {
    LazyJson::object([
        ("index", json!(index).into()),
        (words.0, words.1.into()),
        ("logprobs", logprobs.unwrap_or_default()),
        ("finish_reason", finish_reason(finish).into()),
    ])
}

fn logprobs_json(state: &Arc<AppState>, scored: Vec<(TokenId, Logprobs)>) -> LazyJson {
    LazyJson::object([("content", logprobs_list(state, scored)), ("refusal", Value::Null.into())])
}
