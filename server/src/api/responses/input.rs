//! `input`: a text, or a list of items.

use halfbyte_core::chat::{Message, ToolCall};
use serde_json::Value;

use super::stored::Recall;
use super::tools::qualified_name;
use crate::api::fields::Fields;
use crate::api::images::take_options;
use crate::api::opaque;
use crate::api::parts::{self, Part};
use crate::error::ApiResult;
use crate::image_source::ImageSource;
use crate::state::AppState;
use crate::store::Item;

const ROLES: [&str; 4] = ["system", "developer", "user", "assistant"];

pub fn take(state: &AppState, fields: &mut Fields, recall: &mut Recall) -> ApiResult<Vec<Item>> {
    if fields.peek("input").is_some_and(Value::is_string) {
        return Ok(vec![Message::user(fields.require::<String>("input")?).into()]);
    }
    fields.children("input")?.into_iter().map(|fields| item(state, fields, recall)).collect()
}

fn item(state: &AppState, mut fields: Fields, recall: &mut Recall) -> ApiResult<Item> {
    let is_bare_id = fields.peek("id").is_some() && fields.peek("role").is_none();
    let implied = if is_bare_id { "item_reference" } else { "message" };
    match fields.take::<String>("type")?.as_deref().unwrap_or(implied) {
        "message" => message(state, &mut fields),
        "reasoning" => reasoning(&mut fields).map(Item::from),
        "function_call" => function_call(&mut fields).map(Item::from),
        "function_call_output" => {
            let call_id: String = fields.require("call_id")?;
            let (output, images) = content(state, &mut fields, "output")?;
            Ok(Item { message: Message::tool_result(call_id, output), images })
        }
        "item_reference" => recall.item(&fields.require::<String>("id")?, &fields.path("id")),
        kind => {
            let known = "message, reasoning, function_call, function_call_output or item_reference";
            Err(fields.invalid("type", format_args!("is `{kind}`, but an item must be {known}")))
        }
    }
}

fn message(state: &AppState, fields: &mut Fields) -> ApiResult<Item> {
    let role: String = fields.require("role")?;
    if !ROLES.contains(&role.as_str()) {
        return Err(fields.invalid("role", format_args!("must be one of {}", ROLES.join(", "))));
    }
    let (text, images) = content(state, fields, "content")?;
    Ok(Item { message: Message::new(role, text), images })
}

/// Each client keeps another form of the thinking, so the fullest that is there counts.
fn reasoning(fields: &mut Fields) -> ApiResult<Message> {
    let mut texts = |name| {
        let parts = fields.children(name)?.into_iter().map(|mut part| part.require("text"));
        let joined = parts.collect::<ApiResult<Vec<String>>>()?.join("\n\n");
        ApiResult::Ok((!joined.is_empty()).then_some(joined))
    };
    let content = texts("content")?;
    let summary = texts("summary")?;
    let encrypted: Option<String> = fields.take("encrypted_content")?;
    let mut message = Message::assistant("");
    message.reasoning = content.or_else(|| opaque::unwrap(&encrypted?)).or(summary);
    Ok(message)
}

fn function_call(fields: &mut Fields) -> ApiResult<Message> {
    let id: String = fields.require("call_id")?;
    let namespace: Option<String> = fields.take("namespace")?;
    let name = qualified_name(namespace.as_deref(), &fields.require::<String>("name")?);
    let mut message = Message::assistant("");
    message.tool_calls.push(ToolCall::new(id, name, fields.require::<String>("arguments")?));
    Ok(message)
}

fn content(state: &AppState, fields: &mut Fields, name: &str) -> ApiResult<(String, Vec<ImageSource>)> {
    let given = fields.text_or_children(name, "input_text")?.ok_or_else(|| fields.missing(name))?;
    let all = given.into_iter().map(|fields| part(state, fields)).collect::<ApiResult<_>>()?;
    let mut images = Vec::new();
    let text = parts::join(state, all, &mut images);
    Ok((text, images))
}

fn part(state: &AppState, mut fields: Fields) -> ApiResult<Part> {
    match fields.require::<String>("type")?.as_str() {
        "input_text" | "output_text" | "text" => fields.require("text").map(Part::Text),
        "refusal" => fields.require("refusal").map(Part::Text),
        "input_image" => {
            fields.refuse(&["file_id"])?;
            let options = take_options(&mut fields)?;
            let url = fields.require("image_url")?;
            ImageSource::new(state, fields.path("image_url"), url, options).map(Part::Image)
        }
        kind if kind.contains("video") => Err(parts::refuse_video(&fields, kind)),
        kind => Err(fields.invalid("type", format_args!("is `{kind}`, but a part must be a text or `input_image`"))),
    }
}
