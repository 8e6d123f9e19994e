//! The fields of a request for a response.

use std::sync::Arc;

use halfbyte_core::chat::{ChatRequest, Message, Schema};
use serde_json::{Map, Value};

use super::output::Style;
use super::stored::Recall;
use super::{input, tools};
use crate::api::conversation::Conversation;
use crate::api::delivery::Delivery;
use crate::api::fields::Fields;
use crate::api::options::{self, MAX_TOP_LOGPROBS, UNSUPPORTED_FIELDS};
use crate::error::ApiResult;
use crate::record::Record;
use crate::store::Item;

/// The fields that a response repeats, each with its JSON for a request that lacks it.
const ECHOED: [(&str, &str); 15] = [
    ("instructions", "null"),
    ("max_output_tokens", "null"),
    ("metadata", "{}"),
    ("parallel_tool_calls", "true"),
    ("previous_response_id", "null"),
    ("reasoning", r#"{"effort":null,"summary":null}"#),
    ("store", "true"),
    ("temperature", "null"),
    ("text", r#"{"format":{"type":"text"}}"#),
    ("tool_choice", r#""auto""#),
    ("tools", "[]"),
    ("top_logprobs", "0"),
    ("top_p", "null"),
    ("truncation", r#""disabled""#),
    ("user", "null"),
];

/// Fields that change no answer here. `max_tool_calls` counts hosted tools, and a prompt that `truncation` would cut is
/// refused.
const HARMLESS: &[&str] = &[
    "client_metadata",
    "max_tool_calls",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "stream_options",
    "truncation",
    "user",
];
/// Fields that ask for work on OpenAI's side.
const HOSTED: &[&str] = &["background", "context_management", "conversation", "moderation", "prompt"];

/// Names, each with its value as JSON.
pub type Echo = Vec<(&'static str, Arc<str>)>;

pub struct Request {
    pub conversation: Conversation,
    pub delivery: Delivery,
    pub echo: Echo,
    pub style: Style,
    /// `None` if the response is not to be stored.
    pub turn: Option<Turn>,
}

/// The request's part of a stored response. Its instructions hold for it alone, and are left out.
pub struct Turn {
    pub previous: Option<String>,
    pub input: Vec<Item>,
}

pub fn decode(record: &Record, mut fields: Fields) -> ApiResult<Request> {
    let state = &record.state;
    let as_json =
        |(name, absent): (_, &str)| (name, fields.peek(name).map_or(absent.into(), |value| value.to_string().into()));
    let echo = ECHOED.map(as_json).into();

    let mut request = ChatRequest::default();
    request.options = options::take(state, &mut fields)?;
    request.options.max_tokens = fields.take("max_output_tokens")?.or(request.options.max_tokens);
    request.template_variables = fields.take("chat_template_kwargs")?.unwrap_or_default();
    request.schema = schema(&mut fields)?;
    if let Some(mut reasoning) = fields.child("reasoning")? {
        request.effort = reasoning.take("effort")?;
        reasoning.only("mode", &"standard".into())?;
        reasoning.finish(&["context", "generate_summary", "summary"]);
    }
    let (tools, namespaces) = tools::take(&mut fields)?;
    request.tools = tools;

    let included: Vec<String> = fields.take("include")?.unwrap_or_default();
    let includes = |name: &str| included.iter().any(|each| each == name);
    let top_logprobs = fields.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    let wants_logprobs = top_logprobs > 0 || includes("message.output_text.logprobs");
    request.options.top_logprobs = wants_logprobs.then_some(top_logprobs);
    let style = Style { namespaces, with_encrypted_content: includes("reasoning.encrypted_content") };

    let delivery = if fields.flag("stream")? { Delivery::Stream } else { Delivery::Whole };
    fields.refuse(HOSTED)?;
    fields.refuse(UNSUPPORTED_FIELDS)?;
    let mut conversation = Conversation { request, images: Vec::new() };
    let turn = take_messages(record, &mut fields, &mut conversation)?;
    fields.finish(HARMLESS);
    Ok(Request { conversation, delivery, echo, style, turn })
}

fn take_messages(record: &Record, fields: &mut Fields, conversation: &mut Conversation) -> ApiResult<Option<Turn>> {
    let mut recall = Recall::new(record);
    let instructions = fields.take::<String>("instructions")?.filter(|text| !text.is_empty());
    let previous: Option<String> = fields.take("previous_response_id")?;
    let history = recall.history(previous.as_deref())?;
    let input = input::take(&record.state, fields, &mut recall)?;
    let turn = (fields.take("store")? != Some(false)).then(|| Turn { previous, input: input.clone() });

    let items = instructions.map(|text| Message::system(text).into()).into_iter().chain(history).chain(input);
    // Thinking that only another service can read leaves nothing, and must not start a turn.
    for Item { message, images } in items.filter(|item| item.message != Message::assistant("")) {
        conversation.request.push_joined(message);
        conversation.images.extend(images);
    }
    if conversation.request.messages.is_empty() {
        return Err(fields.invalid("input", "must be a text, or a list with at least one message"));
    }
    Ok(turn)
}

fn schema(fields: &mut Fields) -> ApiResult<Option<Map<String, Value>>> {
    let Some(mut text) = fields.child("text")? else { return Ok(None) };
    text.only("verbosity", &"medium".into())?;
    let format = text.child("format")?;
    text.finish(&[]);
    let Some(mut format) = format else { return Ok(None) };
    match format.require::<String>("type")?.as_str() {
        "text" => Ok(None),
        "json_object" => Ok(Some(Schema::any_object())),
        "json_schema" => format.require("schema").map(Some),
        _ => Err(format.invalid("type", "must be text, json_object or json_schema")),
    }
}
