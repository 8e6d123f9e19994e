//! OpenAI's messages, in the form that chat templates expect.

use halfbyte_core::chat::Content;
use serde_json::{Map, Value, json};

use super::fields::Fields;
use super::images::ImageSource;
use crate::error::{ApiError, ApiResult};
use crate::state::AppState;

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// Clients send back whole replies with fields of their own, so unknown ones in a message are let through, unused.
pub fn take(state: &AppState, fields: &mut Fields) -> ApiResult<(Vec<Value>, Vec<ImageSource>)> {
    let mut images = Vec::new();
    let messages = match fields.value("messages") {
        Some(Value::String(text)) => vec![json!({ "role": "user", "content": text })],
        Some(Value::Array(all)) if !all.is_empty() => all
            .into_iter()
            .enumerate()
            .map(|(index, each)| message(state, Fields::at(&format!("messages[{index}]"), each)?, &mut images))
            .collect::<ApiResult<_>>()?,
        _ => return Err(ApiError::invalid("messages", "must be a list of at least one message")),
    };
    Ok((messages, images))
}

fn message(state: &AppState, mut fields: Fields, images: &mut Vec<ImageSource>) -> ApiResult<Value> {
    let role: String = fields.require("role")?;
    if !ROLES.contains(&role.as_str()) {
        return Err(fields.invalid("role", format_args!("must be one of {}", ROLES.join(", "))));
    }
    let content = match content(state, &mut fields, images)? {
        Some(text) => text,
        // Some templates cannot take the `null` that goes with tool calls.
        None if role == "assistant" => String::new(),
        None => return Err(fields.invalid("content", "is required")),
    };
    // Templates that do not know `developer` skip such a message in silence.
    let mut message = json!({ "role": if role == "developer" { "system" } else { &role }, "content": content });
    for name in ["name", "tool_call_id", "reasoning_content"] {
        if let Some(text) = fields.take::<String>(name)? {
            message[name] = text.into();
        }
    }
    let calls = fields.children("tool_calls")?.into_iter().map(call).collect::<ApiResult<Vec<_>>>()?;
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    match ["audio", "function_call"].into_iter().find(|name| fields.value(name).is_some()) {
        Some(name) => Err(fields.invalid(name, "is not supported")),
        None => Ok(message),
    }
}

fn content(state: &AppState, fields: &mut Fields, images: &mut Vec<ImageSource>) -> ApiResult<Option<String>> {
    let parts = match fields.value("content") {
        None => return Ok(None),
        Some(Value::String(text)) => return Ok(Some(text)),
        Some(Value::Array(parts)) => parts,
        Some(_) => return Err(fields.invalid("content", "must be a string or a list of parts")),
    };
    // `None` stands for an image.
    let mut texts = Vec::new();
    for (index, part) in parts.into_iter().enumerate() {
        let mut part = Fields::at(&format!("{}[{index}]", fields.path("content")), part)?;
        match part.require::<String>("type")?.as_str() {
            kind @ ("text" | "refusal") => texts.push(Some(part.require::<String>(kind)?)),
            "image_url" => {
                images.push(ImageSource::take(state, &mut part)?);
                texts.push(None);
            }
            kind => {
                return Err(part.invalid("type", format_args!("is `{kind}`, but a part must be `text` or `image_url`")));
            }
        }
    }
    let parts = texts.iter().map(|text| text.as_deref().map_or(Content::Image, Content::Text));
    Ok(Some(state.model.prompter().content(&Vec::from_iter(parts))))
}

/// Clients send the arguments as a string, and templates want the object.
fn call(mut fields: Fields) -> ApiResult<Value> {
    let mut function = fields.required_child("function")?;
    let arguments: Map<String, Value> = match function.value("arguments") {
        Some(Value::Object(arguments)) => arguments,
        Some(Value::String(json)) if !json.trim().is_empty() => serde_json::from_str(&json)
            .map_err(|cause| function.invalid("arguments", format_args!("is not a JSON object: {cause}")))?,
        Some(Value::String(_)) | None => Map::new(),
        Some(_) => return Err(function.invalid("arguments", "must be a string of JSON")),
    };
    let name: String = function.require("name")?;
    let mut call = json!({ "type": "function", "function": { "name": name, "arguments": arguments } });
    if let Some(id) = fields.take::<String>("id")? {
        call["id"] = id.into();
    }
    Ok(call)
}
