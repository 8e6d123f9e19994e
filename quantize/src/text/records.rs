//! JSON records as text. A chat goes through the model's own template.

use std::io::Read;

use halfbyte_core::text::Chat;
use serde::de::IgnoredAny;
use serde_json::{Deserializer, Value, json};

use super::chats::{self, message};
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

/// Closes a list that was cut at a byte limit, after its last whole item. Any other text stays as it is.
pub(super) fn close_list(json: &mut String) {
    let mut rest = json.trim_start().strip_prefix('[');
    let mut end = None;
    while let Some(text) = rest {
        let mut items = Deserializer::from_str(text).into_iter::<IgnoredAny>();
        match items.next() {
            Some(Ok(_)) => {}
            Some(Err(cause)) if !cause.is_eof() => return,
            _ => break,
        }
        let after = &text[items.byte_offset()..];
        end = Some(json.len() - after.len());
        rest = after.trim_start().strip_prefix(',');
        if rest.is_none() && !after.trim_start().is_empty() {
            return;
        }
    }
    if let Some(end) = end {
        json.replace_range(end.., "]");
    }
}

/// Adds a record's text. One that has the fields of several forms is read as the first of them here.
pub(super) fn add(record: &Value, pool: &mut Pool) -> Result<(), String> {
    let field = |name: &str| record[name].as_str();
    let text = if let Some(list) = record.as_array().or(record["messages"].as_array()) {
        let is_chat = list.first().is_some_and(|first| first["role"].is_string());
        if !is_chat {
            return add_all(list, pool);
        }
        render_chat(list, pool)?
    } else if let Some((instruction, answer)) = field("instruction").zip(field("output")) {
        let question = format!("{instruction} {}", field("input").unwrap_or_default());
        render_chat(&[message("user", question.trim_end()), message("assistant", answer)], pool)?
    } else if let Some(text) = record.as_str().or(field("text")).or(field("question")) {
        format!("{}\n\n", text.trim_end())
    } else if let Some(turns) = record["conversations"].as_array() {
        render_chat(&chats::from_sharegpt(turns, field("system"))?, pool)?
    } else if record.get("prompt").is_some() {
        render_chat(&chats::from_completion(record)?, pool)?
    } else {
        let forms = "`text`, `messages`, `conversations`, `prompt` and `completion`, or `instruction` and `output`";
        return Err(format!("it has no text; give each record {forms}"));
    };
    if text.trim().is_empty() { Ok(()) } else { pool.add(&text).map_err(|error| error.to_string()) }
}

fn add_all(records: &[Value], pool: &mut Pool) -> Result<(), String> {
    for (number, record) in (1..).zip(records) {
        if pool.is_full() {
            break;
        }
        add(record, pool).map_err(|problem| format!("item {number}: {problem}"))?;
    }
    Ok(())
}

fn render_chat(messages: &[Value], pool: &Pool) -> Result<String, String> {
    if messages.is_empty() || !pool.prompter.can_chat() {
        let contents = messages.iter().filter_map(|message| message["content"].as_str());
        return Ok(contents.flat_map(|text| [text, "\n\n"]).collect());
    }
    let variables = json!({ "add_generation_prompt": false });
    let chat = Chat { messages, tools: None, variables: variables.as_object(), now: Default::default() };
    pool.prompter.template().and_then(|template| template.render(&chat)).map_err(|error| error.to_string())
}

#[test]
fn a_list_that_is_cut_at_any_byte_keeps_the_whole_items_before_it() {
    let items = [r#"{"a": ["],", {}]}"#, r#""b\"]""#, "[[], {}]"];
    let list = format!(" [\r\n{}\r\n]", items.join(" ,\n"));
    let ends = items.map(|item| list.find(item).unwrap() + item.len());
    for cut in ends[0]..=list.len() {
        let mut json = list[..cut].to_owned();
        close_list(&mut json);
        let whole = format!("[{}]", items[..ends.partition_point(|&end| end <= cut)].join(","));
        assert_eq!(json.parse::<Value>().unwrap(), whole.parse::<Value>().unwrap(), "cut at {cut}");
    }
    for other in ["[1, 2]\n[3, ", "{\"a\": [1, ", "[1, oops, 3, "] {
        let mut json = other.to_owned();
        close_list(&mut json);
        assert_eq!(json, other);
    }
}
