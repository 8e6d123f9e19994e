//! The fields of a chat completion that make its prompt.

use halfbyte_core::chat::{ChatRequest, Effort, Ending, Message, ToolCall};
use serde_json::Value;

use super::conversation::Conversation;
use super::fields::Fields;
use super::images::take_request_options;
use super::parts::{self, Part};
use super::tools::{take_format, take_tools};
use crate::error::{ApiError, ApiResult};
use crate::image_source::ImageSource;
use crate::state::AppState;

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
const REASONING_KEYS: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];

/// All of a chat but its options.
pub fn take_conversation(state: &AppState, fields: &mut Fields) -> ApiResult<Conversation> {
    let mut images = Vec::new();
    let mut request = ChatRequest::new(match fields.value("messages") {
        Some(Value::String(text)) => vec![Message::user(text)],
        Some(Value::Array(all)) if !all.is_empty() => all
            .into_iter()
            .enumerate()
            .map(|(index, each)| message(state, Fields::at(&format!("messages[{index}]"), each)?, &mut images))
            .collect::<ApiResult<_>>()?,
        _ => return Err(ApiError::invalid("messages", "must be a list of at least one message")),
    });
    take_request_options(fields, &mut images)?;
    request.schema = take_format(fields)?;
    request.tools = take_tools(fields)?;
    request.template_variables = fields.take("chat_template_kwargs")?.unwrap_or_default();
    (request.thinking, request.effort) = thinking(fields)?;
    request.ending = match (fields.flag("continue_final_message")?, fields.take("add_generation_prompt")?) {
        (true, Some(true)) => {
            return Err(fields.invalid("continue_final_message", "cannot go with `add_generation_prompt`"));
        }
        (true, _) => Ending::Open,
        (false, Some(false)) => Ending::Closed,
        (false, _) => Ending::NewTurn,
    };
    Ok(Conversation { request, images })
}

/// Whether and how hard to think, in the spellings of OpenAI, Qwen, OpenRouter, DeepSeek and Ollama.
fn thinking(fields: &mut Fields) -> ApiResult<(Option<bool>, Option<Effort>)> {
    let mut thinks = fields.take("enable_thinking")?;
    let mut effort = fields.take("reasoning_effort")?;
    for name in ["reasoning", "thinking", "think"] {
        match fields.value(name) {
            None => {}
            Some(Value::Bool(wanted)) => thinks = thinks.or(Some(wanted)),
            Some(level @ Value::String(_)) => effort = effort.or(Some(fields.parse(name, level)?)),
            Some(object) => {
                let mut wish = Fields::at(name, object)?;
                let by_type = wish.take::<String>("type")?.map(|kind| kind != "disabled");
                thinks = thinks.or(wish.take("enabled")?).or(by_type);
                effort = effort.or(wish.take("effort")?);
                wish.refuse(&["exclude"])?;
            }
        }
    }
    Ok((thinks, effort))
}

/// Clients send back whole replies with fields of their own, so unknown ones in a message are let through, unused.
fn message(state: &AppState, mut fields: Fields, images: &mut Vec<ImageSource>) -> ApiResult<Message> {
    let role: String = fields.require("role")?;
    if !ROLES.contains(&role.as_str()) {
        return Err(fields.invalid("role", format_args!("must be one of {}", ROLES.join(", "))));
    }
    let mut message = Message::new(role, "");
    match fields.value("content") {
        Some(Value::String(text)) => message.content = text,
        Some(Value::Array(parts)) => add_parts(state, &fields.path("content"), parts, &mut message, images)?,
        Some(_) => return Err(fields.invalid("content", "must be a string or a list of parts")),
        None if message.role == "assistant" => {}
        None => return Err(fields.missing("content")),
    }
    message.name = fields.take("name")?;
    message.tool_call_id = fields.take("tool_call_id")?;
    let reasoning = REASONING_KEYS.iter().find_map(|key| Some(fields.value(key)?.as_str()?.to_owned()));
    message.reasoning = reasoning.or(message.reasoning);
    message.tool_calls = fields.children("tool_calls")?.into_iter().map(call).collect::<ApiResult<_>>()?;
    fields.refuse(&["audio", "function_call"])?;
    Ok(message)
}

fn add_parts(
    state: &AppState,
    path: &str,
    parts: Vec<Value>,
    message: &mut Message,
    images: &mut Vec<ImageSource>,
) -> ApiResult<()> {
    let mut said = Vec::new();
    for (index, part) in parts.into_iter().enumerate() {
        let mut part = Fields::at(&format!("{path}[{index}]"), part)?;
        match part.require::<String>("type")?.as_str() {
            kind @ ("text" | "refusal") => said.push(Part::Text(part.require(kind)?)),
            kind @ ("thinking" | "reasoning") => {
                let thought: Option<String> = part.take(kind)?.or(part.take("text")?);
                message.reasoning.get_or_insert_default().extend(thought);
            }
            "image_url" => said.push(Part::Image(ImageSource::take(state, &mut part)?)),
            kind if kind.contains("video") => return Err(parts::refuse_video(&part, kind)),
            kind => {
                return Err(part.invalid("type", format_args!("is `{kind}`, but a part must be `text` or `image_url`")));
            }
        }
    }
    message.content = parts::join(state, said, images);
    Ok(())
}

fn call(mut fields: Fields) -> ApiResult<ToolCall> {
    let mut function = fields.required_child("function")?;
    let arguments = match function.value("arguments") {
        Some(Value::String(json)) => json,
        value => value.map(|value| value.to_string()).unwrap_or_default(),
    };
    Ok(ToolCall::new(fields.take::<String>("id")?.unwrap_or_default(), function.require::<String>("name")?, arguments))
}
