//! A request's messages in the form that templates take. Tools, calls, results and later system messages that a
//! template would drop or refuse are written into the text of messages that it does take.

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::calls::{Offer, PLAIN_JSON, Syntax, spaced};
use super::dialect::Dialect;
use super::message::{Message, append_paragraph};
use super::thinking::MESSAGE_KEYS;
use super::tools::{Tool, ToolCall};

/// Templates need an object, so arguments that are none stand under this key.
const BROKEN_ARGUMENTS_KEY: &str = "INVALID_JSON";

/// Whether `messages` have anything that a template may be unable to write.
pub(super) fn needs_dialect(messages: &[Message]) -> bool {
    messages.iter().any(|message| message.role == "tool" || !message.tool_calls.is_empty())
        || messages.iter().skip(1).any(|message| message.template_role() == "system")
}

pub(super) fn for_template(messages: Vec<Message>, tools: &[Tool], dialect: &Dialect) -> Vec<Value> {
    let syntax = dialect.syntax.unwrap_or(&PLAIN_JSON);
    let mut messages = adapt(messages, syntax, dialect);
    if !tools.is_empty() && !dialect.shows_tools {
        offer(&mut messages, tools, syntax);
    }
    messages.iter().map(|message| to_json(message, syntax)).collect()
}

fn adapt(messages: Vec<Message>, syntax: &Syntax, dialect: &Dialect) -> Vec<Message> {
    let mut adapted: Vec<Message> = Vec::new();
    let mut called_names = HashMap::new();
    let mut follows_recast = false;
    for mut message in messages {
        called_names.extend(message.tool_calls.iter().map(|call| (call.id.clone(), call.name.clone())));
        if message.tool_calls.len() > dialect.max_calls {
            let written = syntax.write(message.tool_calls.iter().map(|call| (&call.name[..], arguments(call))));
            append_paragraph(&mut message.content, &written);
            message.tool_calls.clear();
        }
        let is_result = message.role == "tool";
        let is_late_system = message.template_role() == "system" && !adapted.is_empty() && !dialect.writes_late_system;
        if let [first] = &mut adapted[..]
            && is_late_system
            && first.template_role() == "system"
        {
            first.join(message);
            continue;
        }
        // What a template has no role for, the user says.
        let is_recast = is_late_system || (is_result && !dialect.writes_results);
        if is_recast {
            message.role = "user".into();
            message.content.insert_str(0, if is_result { "The tool's result: " } else { "" });
        } else if is_result {
            let called_name = || called_names.get(message.tool_call_id.as_ref()?).cloned();
            message.name = message.name.take().or_else(called_name);
            if let Some(role) = syntax.result_role.filter(|_| dialect.max_calls == 0) {
                message.role = role.into();
            }
        }
        // Such a template is likely to insist that turns alternate.
        let shares_turn = message.role == "user" && (is_recast || follows_recast);
        match adapted.last_mut() {
            Some(last) if shares_turn && last.role == "user" => last.join(message),
            _ => adapted.push(message),
        }
        follows_recast = is_recast;
    }
    adapted
}

fn offer(messages: &mut Vec<Message>, tools: &[Tool], syntax: &Syntax) {
    let listed = spaced(&tools.iter().map(|tool| tool.definition["function"].clone()).collect());
    let has_system = messages.first().is_some_and(|first| first.template_role() == "system");
    match syntax.offer {
        Offer::Turn(role) => messages.insert(usize::from(has_system), Message::new(role, listed)),
        Offer::InSystem([open, close]) => {
            if !has_system {
                messages.insert(0, Message::system("You can call tools."));
            }
            messages[0].content.extend([open, &listed, close]);
        }
        // Not every template takes a system message, and adding one would displace its default.
        Offer::Note => {
            let example = syntax.write([("NAME", Map::from_iter([("KEY".into(), "VALUE".into())]))]);
            let note = format!("You have these tools: {listed}\nTo call one, answer in this form: {example}\n\n");
            if let Some(first) = messages.first_mut() {
                first.content.insert_str(0, &note);
            }
        }
    }
}

fn to_json(message: &Message, syntax: &Syntax) -> Value {
    let mut json = json!({ "role": message.template_role(), "content": message.content });
    if let Some(name) = &message.name {
        json["name"] = name[..].into();
    }
    let id = message.tool_call_id.as_deref().unwrap_or_default();
    if let Some(id) = template_id(id, syntax).filter(|_| message.role == "tool" || !id.is_empty()) {
        json["tool_call_id"] = id.into();
    }
    if let Some(reasoning) = &message.reasoning {
        for key in MESSAGE_KEYS {
            json[key] = reasoning[..].into();
        }
    }
    let calls = message.tool_calls.iter().map(|call| {
        let mut json = json!({ "type": "function", "function": { "name": call.name, "arguments": arguments(call) } });
        if let Some(id) = template_id(&call.id, syntax) {
            json["id"] = id.into();
        }
        json
    });
    if !message.tool_calls.is_empty() {
        json["tool_calls"] = calls.collect();
    }
    json
}

/// A shortened id is a hash, so that a call and its result still agree, and a chat always has the same prefix.
fn template_id(id: &str, syntax: &Syntax) -> Option<String> {
    match syntax.id_length {
        Some(length) if id.len() != length => Some(format!("{:x}", Sha256::digest(id))[..length].to_owned()),
        _ => (!id.is_empty()).then(|| id.to_owned()),
    }
}

fn arguments(call: &ToolCall) -> Map<String, Value> {
    match serde_json::from_str(&call.arguments) {
        Ok(Value::Object(arguments)) => arguments,
        _ if call.arguments.trim().is_empty() => Map::new(),
        _ => Map::from_iter([(BROKEN_ARGUMENTS_KEY.into(), call.arguments[..].into())]),
    }
}
