//! OpenAI's messages, in the form that chat templates expect.

use serde_json::{Map, Value, json};

use super::fields::Fields;
use crate::error::{ApiError, ApiResult};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// Clients send back whole replies with fields of their own, so unknown ones in a message are let through, unused.
pub fn take(fields: &mut Fields) -> ApiResult<Vec<Value>> {
    match fields.value("messages") {
        Some(Value::String(text)) => Ok(vec![json!({ "role": "user", "content": text })]),
        Some(Value::Array(all)) if !all.is_empty() => all
            .into_iter()
            .enumerate()
            .map(|(index, each)| message(Fields::at(&format!("messages[{index}]"), each)?))
            .collect(),
        _ => Err(ApiError::invalid("messages", "must be a list of at least one message")),
    }
}

fn message(mut fields: Fields) -> ApiResult<Value> {
    let role: String = fields.require("role")?;
    if !ROLES.contains(&role.as_str()) {
        return Err(fields.invalid("role", format_args!("must be one of {}", ROLES.join(", "))));
    }
    let content = match content(&mut fields)? {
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

fn content(fields: &mut Fields) -> ApiResult<Option<String>> {
    let parts = match fields.value("content") {
        None => return Ok(None),
        Some(Value::String(text)) => return Ok(Some(text)),
        Some(Value::Array(parts)) => parts,
        Some(_) => return Err(fields.invalid("content", "must be a string or a list of parts")),
    };
    let texts = parts.into_iter().enumerate().map(|(index, part)| {
        let mut part = Fields::at(&format!("{}[{index}]", fields.path("content")), part)?;
        match part.require::<String>("type")?.as_str() {
            kind @ ("text" | "refusal") => part.require::<String>(kind),
            kind => Err(part.invalid("type", format_args!("is `{kind}`, but this model takes only text"))),
        }
    });
    Ok(Some(texts.collect::<ApiResult<Vec<_>>>()?.join("\n")))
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
    let mut call = json!({ "type": "function", "function": { "name": function.require::<String>("name")?, "arguments": arguments } });
    if let Some(id) = fields.take::<String>("id")? {
        call["id"] = id.into();
    }
    Ok(call)
}
