//! The chats of other data sets, as `messages`.

use serde_json::{Value, json};

pub(super) fn message(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

/// A ShareGPT record, by LLaMA-Factory's rules: its `system` counts unless the turns start with one.
pub(super) fn from_sharegpt(turns: &[Value], system: Option<&str>) -> Result<Vec<Value>, String> {
    let mut messages = turns.iter().map(from_turn).collect::<Result<Vec<_>, _>>()?;
    let lacks_system = messages.first().is_some_and(|first| first["role"] != "system");
    if let Some(system) = system.filter(|system| lacks_system && !system.is_empty()) {
        messages.insert(0, message("system", system));
    }
    Ok(messages)
}

/// A `prompt` and its `completion`, each a string or, as in TRL, a list of messages.
pub(super) fn from_completion(record: &Value) -> Result<Vec<Value>, String> {
    let side = |name: &str, role: &str| match &record[name] {
        Value::String(text) => Ok(vec![message(role, text)]),
        Value::Array(turns) => turns.iter().map(from_turn).collect(),
        _ => Err(format!("its `{name}` must be a string or a list of messages")),
    };
    Ok([side("prompt", "user")?, side("completion", "assistant")?].concat())
}

fn from_turn(turn: &Value) -> Result<Value, String> {
    if turn["role"].is_string() {
        return Ok(turn.clone());
    }
    let (speaker, text) = Option::zip(turn["from"].as_str(), turn["value"].as_str())
        .ok_or("each turn must have the strings `from` and `value`, or `role` and `content`")?;
    Ok(match speaker.to_lowercase().as_str() {
        "system" => message("system", text),
        "human" | "user" => message("user", text),
        "gpt" | "assistant" | "chatgpt" | "bing" | "bard" | "model" => message("assistant", text),
        "observation" | "tool" => message("tool", text),
        "function_call" => from_calls(text),
        _ => {
            return Err(format!(
                "a turn is from `{}`; it must be from system, human, gpt, function_call or observation",
                speaker.escape_debug().take(40).collect::<String>()
            ));
        }
    })
}

/// One call or a list of them, as JSON with `name` and `arguments`. Other text is already as the assistant wrote it.
fn from_calls(text: &str) -> Value {
    let functions = match serde_json::from_str(text).unwrap_or_default() {
        Value::Array(functions) => functions,
        function => vec![function],
    };
    if !functions.iter().all(|function| function["name"].is_string()) {
        return message("assistant", text);
    }
    let calls = functions.into_iter().map(|function| json!({ "type": "function", "function": function }));
    json!({ "role": "assistant", "content": "", "tool_calls": Value::from_iter(calls) })
}
