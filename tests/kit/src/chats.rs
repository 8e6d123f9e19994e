//! Puts upstream's chats to a compiled model, on any backend.

use halfbyte::Image;
use halfbyte::internal::Compiled;
use halfbyte_core::TokenId;
use halfbyte_core::chat::{ChatRequest, Content, Message, Prompter, Tool, ToolCall};
use halfbyte_core::conformance::row_error;
use halfbyte_core::engine::{Engine, Event, Prompt, Request, RequestId};
use halfbyte_core::image::Tile;
use serde_json::Value;

use crate::checkpoints::{checkpoint, open};
use crate::expected::{Expected, ExpectedChat};

/// The tiles of an image in `tests/checkpoints`.
pub fn tiles(prompter: &Prompter, image: &str) -> Vec<Tile> {
    let image = Image::decode(&std::fs::read(checkpoint(image)).unwrap()).unwrap();
    prompter.pictures().unwrap().tiling.cut(&image).unwrap()
}

fn message(prompter: &Prompter, json: &Value, images: &mut Vec<Vec<Tile>>) -> Message {
    let mut message = Message::new(json["role"].as_str().unwrap(), json["content"].as_str().unwrap_or_default());
    message.reasoning = json["reasoning_content"].as_str().map(String::from);
    if let Some(parts) = json["content"].as_array() {
        images.extend(parts.iter().filter_map(|part| Some(tiles(prompter, part["image"].as_str()?))));
        let parts = parts.iter().map(|part| part["text"].as_str().map_or(Content::Image, Content::Text));
        message.content = prompter.content(&Vec::from_iter(parts));
    }
    for function in json["tool_calls"].as_array().into_iter().flatten().map(|call| &call["function"]) {
        message.tool_calls.push(ToolCall::new(
            "",
            function["name"].as_str().unwrap(),
            function["arguments"].to_string(),
        ));
    }
    message
}

/// Our own prompt for a chat, which must be upstream's.
fn prompt(prompter: &Prompter, chat: &ExpectedChat) -> Prompt {
    let mut images = Vec::new();
    let mut request = ChatRequest::new(chat.messages.iter().map(|json| message(prompter, json, &mut images)).collect());
    for definition in chat.tools.iter().flat_map(|tools| tools.as_array().unwrap()) {
        let tool = Tool::new(definition["function"]["name"].as_str().unwrap(), "", Default::default());
        request.tools.offered.push(tool.defined_as(definition.clone()));
    }
    if let Some(variables) = &chat.chat_template_kwargs {
        request.template_variables = variables.as_object().unwrap().clone();
    }
    let text = prompter.render(&request, Default::default()).unwrap();
    assert!(text == chat.prompt || !images.is_empty(), "{text}");

    let prompt = prompter.encode(&text, images).unwrap();
    let mut theirs = chat.prompt_ids.clone();
    if chat.spells_image_path() {
        for (first, tile) in &prompt.tiles {
            theirs[*first..][..tile.tokens].fill(prompt.tokens[*first]);
        }
    }
    assert_eq!(prompt.tokens, theirs, "{text}");
    prompt
}

/// Checks the prompt, logits and answer of each chat that `keep` takes, and returns the worst error.
pub fn worst_chat_error(name: &str, model: Compiled, keep: impl Fn(&ExpectedChat) -> bool) -> f64 {
    Chatter::new(name, model).worst_error(&Expected::of(name), usize::MAX, keep)
}

/// An engine that keeps its caches from chat to chat.
pub(crate) struct Chatter<'a> {
    name: &'a str,
    prompter: Prompter,
    engine: Engine,
}

impl<'a> Chatter<'a> {
    pub fn new(name: &'a str, model: Compiled) -> Self {
        Self { name, prompter: open(name).prompter().unwrap(), engine: model.into_engine().0 }
    }

    /// See [`worst_chat_error`]. An answer must end by itself, unless upstream's was cut off at `max_tokens`.
    pub fn worst_error(&mut self, expected: &Expected, max_tokens: usize, keep: impl Fn(&ExpectedChat) -> bool) -> f64 {
        let mut errors = Vec::new();
        for (index, chat) in expected.chats.iter().enumerate().filter(|(_, chat)| keep(chat)) {
            let (tokens, logits) = self.answer(chat, max_tokens.min(chat.output_ids.len() + 1));
            assert_eq!(tokens, chat.output_ids, "{}, chat {index}", self.name);
            // Where upstream has every step's logits, they show that an answer's positions go on from an image's.
            let [first, all] = ["logits", "steps"].map(|kind| expected.tensors.get(&format!("chat.{index}.{kind}")));
            let theirs = all.or(first).unwrap().floats();
            let steps = logits.iter().zip(theirs.chunks(logits[0].len()));
            errors.extend(steps.map(|(ours, theirs)| row_error(ours, theirs)));
        }
        errors.into_iter().reduce(f64::max).unwrap()
    }

    /// The tokens, and each step's logits.
    fn answer(&mut self, chat: &ExpectedChat, max_tokens: usize) -> (Vec<TokenId>, Vec<Vec<f32>>) {
        let Prompt { tokens: prompt, tiles } = prompt(&self.prompter, chat);
        let logits_from = Some(prompt.len() - 1);
        let end_tokens = self.prompter.end_tokens().into();
        let request = Request { prompt, tiles, max_tokens, end_tokens, logits_from, ..Request::default() };
        self.engine.add(RequestId(0), request).unwrap();
        let mut tokens = Vec::new();
        let mut logits = Vec::new();
        while self.engine.stats().requests > 0 {
            for (_, event) in pollster::block_on(self.engine.step()).unwrap() {
                match event {
                    Event::Logits(row) => logits.push(row),
                    Event::Token(token) => tokens.push(token),
                    Event::Reused(_) => {}
                    last => assert!(matches!(last, Event::Finished(_)), "{last:?}"),
                }
            }
        }
        (tokens, logits)
    }
}
