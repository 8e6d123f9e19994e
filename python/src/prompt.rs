//! One prompt, from the form in which Python sends it to its tokens and tiles.

use anyhow::{Result, ensure};
use halfbyte::{ChatRequest, ImageOptions, Message, Model, Prompt, ToolCall};
use halfbyte_core::TokenId;
use halfbyte_core::chat::Content;
use halfbyte_core::image::{MAX_SETTABLE_PIXELS, MAX_TILES, Tile, check_count};
use pyo3::FromPyObject;
use serde::Deserialize;

use crate::images::Source;
use crate::job::Worker;
use crate::json;
use crate::manner::explain;

/// A [`Body`] as JSON, and the images that it shows, in order.
#[derive(FromPyObject)]
pub struct Sent(String, Vec<Source>);

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Body {
    Messages(Vec<Turn>),
    Text(String),
    InputIds(Vec<u32>),
}

#[derive(Deserialize)]
struct Turn {
    role: Role,
    content: Vec<Part>,
    name: Option<String>,
    reasoning_content: Option<String>,
    tool_calls: Vec<Call>,
    tool_call_id: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
struct Call {
    id: String,
    name: String,
    arguments: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Part {
    Text(String),
    Image(Picture),
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Picture {
    inline: bool,
    detail: Option<String>,
    min_pixels: Option<usize>,
    max_pixels: Option<usize>,
    max_dynamic_patch: Option<usize>,
}

impl Sent {
    /// Gives `request` the prompt's messages. Images are fetched only from `hosts`, if those are given.
    pub fn encode(
        &mut self,
        model: &Model,
        request: &mut ChatRequest,
        hosts: Option<&[String]>,
        worker: &Worker,
    ) -> Result<Prompt> {
        let Self(body, sources) = self;
        let turns = match json::decode(body)? {
            Body::Messages(turns) => turns,
            Body::Text(text) => return Ok(model.raw_prompt(&text)?),
            Body::InputIds(ids) => return Ok(Prompt::new(Vec::from_iter(ids.into_iter().map(TokenId)).into(), None)),
        };
        check_count(sources.len())?;
        let parts = turns.iter().flat_map(|turn| &turn.content);
        let pictures = parts.filter_map(|part| if let Part::Image(picture) = part { Some(picture) } else { None });
        let tiles = pictures.zip(sources).map(|(picture, source)| -> Result<Vec<Tile>> {
            worker.stop_if_cancelled();
            let tiling = model.prompter().pictures()?.tiling;
            Ok(tiling.cut(&source.decode(hosts, worker)?.with_options(picture.options()?))?)
        });
        let tiles = tiles.collect::<Result<_>>()?;
        request.messages = turns.into_iter().map(|turn| turn.into_message(model)).collect();
        Ok(model.marked_prompt(request, tiles).map_err(explain)?)
    }
}

impl Turn {
    fn into_message(self, model: &Model) -> Message {
        let parts = self.content.iter().map(|part| match part {
            Part::Text(text) => Content::Text(text),
            Part::Image(Picture { inline: true, .. }) => Content::InlineImage,
            Part::Image(_) => Content::Image,
        });
        let role = match self.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let mut message = Message::new(role, model.prompter().content(&Vec::from_iter(parts)));
        message.name = self.name;
        message.reasoning = self.reasoning_content;
        message.tool_call_id = self.tool_call_id;
        let calls = self.tool_calls.into_iter();
        message.tool_calls = calls.map(|call| ToolCall::new(call.id, call.name, call.arguments)).collect();
        message
    }
}

impl Picture {
    fn options(&self) -> Result<ImageOptions> {
        for (name, value, least, most) in [
            ("min_pixels", self.min_pixels, 0, MAX_SETTABLE_PIXELS),
            ("max_pixels", self.max_pixels, 1, MAX_SETTABLE_PIXELS),
            ("max_dynamic_patch", self.max_dynamic_patch, 1, MAX_TILES),
        ] {
            ensure!(
                value.is_none_or(|value| (least..=most).contains(&value)),
                "`{name}` must be from {least} to {most}"
            );
        }
        let mut options = ImageOptions::default();
        options.low_detail = self.detail.as_deref() == Some("low");
        options.min_pixels = self.min_pixels;
        options.max_pixels = self.max_pixels;
        options.max_tiles = self.max_dynamic_patch;
        Ok(options)
    }
}
