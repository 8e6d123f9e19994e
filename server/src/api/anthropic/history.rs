//! `system` and `messages`, whose content is text or a list of blocks.

use halfbyte::ImageOptions;
use halfbyte_core::chat::{ChatRequest, Ending, Message, ToolCall};
use serde_json::{Map, Value};

use crate::api::conversation::Conversation;
use crate::api::fields::Fields;
use crate::api::opaque;
use crate::api::parts::{self, Part};
use crate::error::ApiResult;
use crate::image_source::ImageSource;
use crate::state::AppState;

/// Claude Code starts its system prompt with a block for Anthropic's accounts. The block varies, and would make the prefix
/// cache miss all that follows.
const BILLING_BLOCK: &str = "x-anthropic-billing-header:";

pub fn take(state: &AppState, fields: &mut Fields) -> ApiResult<Conversation> {
    let mut history = History { state, request: ChatRequest::default(), images: Vec::new() };
    let mut system = history.content(fields, "system")?;
    system.retain(|part| !matches!(part, Part::Text(text) if text.starts_with(BILLING_BLOCK)));
    history.say("system", system);

    fields.children("messages")?.into_iter().try_for_each(|message| history.message(message))?;

    let History { mut request, images, .. } = history;
    // An empty prefill begins nothing.
    request.messages.pop_if(|last| *last == Message::assistant(""));
    if request.messages.iter().all(|message| message.role == "system") {
        return Err(fields.invalid("messages", "must be a list of at least one message with content"));
    }
    let is_prefill = |last: &Message| last.role == "assistant" && last.tool_calls.is_empty();
    if request.messages.last().is_some_and(is_prefill) {
        request.ending = Ending::Open;
    }
    Ok(Conversation { request, images })
}

struct History<'a> {
    state: &'a AppState,
    request: ChatRequest,
    images: Vec<ImageSource>,
}

impl History<'_> {
    fn message(&mut self, mut fields: Fields) -> ApiResult<()> {
        let role: String = fields.require("role")?;
        if !["user", "assistant", "system"].contains(&role.as_str()) {
            return Err(fields.invalid("role", "must be user, assistant or system"));
        }
        let blocks = fields.text_or_children("content", "text")?;
        let mut said = Vec::new();
        for mut block in blocks.ok_or_else(|| fields.missing("content"))? {
            let kind: String = block.require("type")?;
            let message = match (role.as_str(), kind.as_str()) {
                ("assistant", "thinking") => thinking(&mut block)?,
                ("assistant", "tool_use") => tool_use(&mut block)?,
                // Only Anthropic can read it.
                ("assistant", "redacted_thinking") => continue,
                ("user", "tool_result") => {
                    self.say(&role, std::mem::take(&mut said));
                    self.tool_result(&mut block)?
                }
                (_, "thinking" | "redacted_thinking" | "tool_use" | "tool_result") => {
                    return Err(block.invalid("type", format_args!("is `{kind}`, which the role `{role}` cannot have")));
                }
                _ => {
                    said.extend(self.parts(&kind, &mut block)?);
                    continue;
                }
            };
            self.request.push_joined(message);
        }
        self.say(&role, said);
        Ok(())
    }

    fn say(&mut self, role: &str, said: Vec<Part>) {
        if !said.is_empty() {
            self.request.push_joined(Message::new(role, parts::join(self.state, said, &mut self.images)));
        }
    }

    fn tool_result(&mut self, block: &mut Fields) -> ApiResult<Message> {
        let id: String = block.require("tool_use_id")?;
        let has_failed = match block.take::<String>("status")?.as_deref() {
            None | Some("completed") => block.flag("is_error")?,
            Some("failed") => true,
            Some(_) => return Err(block.invalid("status", "must be completed or failed")),
        };
        let content = parts::join(self.state, self.content(block, "content")?, &mut self.images);
        // No template has a flag for a failure, so the model is told in words.
        Ok(Message::tool_result(id, if has_failed { format!("Error: {content}") } else { content }))
    }

    fn content(&self, fields: &mut Fields, name: &str) -> ApiResult<Vec<Part>> {
        let mut all = Vec::new();
        for mut block in fields.text_or_children(name, "text")?.unwrap_or_default() {
            all.extend(self.parts(&block.require::<String>("type")?, &mut block)?);
        }
        Ok(all)
    }

    fn parts(&self, kind: &str, block: &mut Fields) -> ApiResult<Vec<Part>> {
        match kind {
            "text" => Ok(vec![Part::Text(block.require("text")?)]),
            "image" => Ok(vec![Part::Image(self.image(block)?)]),
            "video" => Err(parts::refuse_video(block, kind)),
            "document" => self.document(block),
            // What a search for tools found. The model is shown every tool from the start, so a name is enough.
            "tool_reference" => Ok(vec![Part::Text(block.require("tool_name")?)]),
            _ => Err(block.invalid("type", format_args!("is `{kind}`, which is not supported; send text or an image"))),
        }
    }

    fn image(&self, block: &mut Fields) -> ApiResult<ImageSource> {
        let mut source = block.required_child("source")?;
        let url = match source.require::<String>("type")?.as_str() {
            // A file is told by its content, whatever its media type says.
            "base64" => format!("data:image/*;base64,{}", source.require::<String>("data")?),
            "url" => source.require("url")?,
            _ => return Err(source.invalid("type", "must be base64 or url")),
        };
        ImageSource::new(self.state, block.path("source"), url, ImageOptions::default())
    }

    fn document(&self, block: &mut Fields) -> ApiResult<Vec<Part>> {
        if let Some(mut citations) = block.child("citations")? {
            citations.only("enabled", &false.into())?;
        }
        let mut source = block.required_child("source")?;
        let body = match source.require::<String>("type")?.as_str() {
            "text" => vec![Part::Text(source.require("data")?)],
            "content" => self.content(&mut source, "content")?,
            _ => return Err(source.invalid("type", "must be text or content; send a PDF as its text, or as images")),
        };
        let headings = [block.take("title")?, block.take("context")?];
        Ok(headings.into_iter().flatten().map(Part::Text).chain(body).collect())
    }
}

fn thinking(block: &mut Fields) -> ApiResult<Message> {
    let shown = block.take::<String>("thinking")?.filter(|thought| !thought.is_empty());
    let signature: Option<String> = block.take("signature")?;
    let mut message = Message::assistant("");
    message.reasoning = shown.or_else(|| opaque::unwrap(&signature?));
    Ok(message)
}

fn tool_use(block: &mut Fields) -> ApiResult<Message> {
    let input: Map<String, Value> = block.take("input")?.unwrap_or_default();
    let id: String = block.require("id")?;
    let name: String = block.require("name")?;
    let mut message = Message::assistant("");
    message.tool_calls.push(ToolCall::new(id, name, Value::Object(input).to_string()));
    Ok(message)
}
