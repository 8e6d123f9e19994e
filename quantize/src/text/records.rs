//! JSON records as text. A chat goes through the model's own template.

use std::io::Read;

use halfbyte_core::text::Chat;
use serde_json::{Deserializer, Value, json};

use super::pool::Pool;

/// Takes records until the pool is full. `is_cut` says whether the input was cut at a byte limit, so may end
/// mid-record.
pub(super) fn read(json: impl Read, is_cut: impl Fn() -> bool, pool: &mut Pool) -> Result<(), String> {
    for (number, record) in (1..).zip(Deserializer::from_reader(json).into_iter()) {
        match record {
            Ok(record) => add(&record, pool).map_err(|problem| format!("record {number}: {problem}"))?,
            Err(cause) if cause.is_eof() && is_cut() && number > 1 => break,
            Err(cause) if cause.is_io() => return Err(std::io::Error::from(cause).to_string()),
            Err(cause) => return Err(format!("cannot be read: {cause}; it must have one JSON record on each line")),
        }
        if pool.is_full() {
            break;
        }
    }
    Ok(())
}

/// Adds a record's text: a chat, a list of records, an instruction with its output, or plain text.
pub(super) fn add(record: &Value, pool: &mut Pool) -> Result<(), String> {
    let field = |name: &str| record[name].as_str();
    let text = if let Some(list) = record.as_array().or(record["messages"].as_array()) {
        let is_chat = list.first().is_some_and(|first| first["role"].is_string());
        if !is_chat {
            return list.iter().try_for_each(|record| add(record, pool));
        }
        render_chat(list, pool)?
    } else if let Some((instruction, answer)) = field("instruction").zip(field("output")) {
        let question = format!("{instruction} {}", field("input").unwrap_or_default());
        let messages = [
            json!({ "role": "user", "content": question.trim_end() }),
            json!({ "role": "assistant", "content": answer }),
        ];
        render_chat(&messages, pool)?
    } else {
        let text = record.as_str().or(field("text")).or(field("question"));
        let text = text.ok_or("it has neither `text` nor `messages`; give each record one of them")?;
        format!("{}\n\n", text.trim_end())
    };
    if text.trim().is_empty() { Ok(()) } else { pool.add(&text).map_err(|error| error.to_string()) }
}

fn render_chat(messages: &[Value], pool: &Pool) -> Result<String, String> {
    if !pool.prompter.can_chat() {
        let contents = messages.iter().filter_map(|message| message["content"].as_str());
        return Ok(contents.flat_map(|text| [text, "\n\n"]).collect());
    }
    let variables = json!({ "add_generation_prompt": false });
    let chat = Chat { messages, tools: None, variables: variables.as_object(), now: Default::default() };
    pool.prompter.template().and_then(|template| template.render(&chat)).map_err(|error| error.to_string())
}
