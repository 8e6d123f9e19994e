//! Puts upstream's chats to a compiled model, on any backend.

use halfbyte::Image;
use halfbyte::internal::Compiled;
use halfbyte_core::chat::{ChatRequest, Content, Message, Prompter, Tool, ToolCall};
use halfbyte_core::conformance::row_error;
use halfbyte_core::engine::{Event, FinishReason, Prompt, Request, RequestId};
use halfbyte_core::image::Tile;
use serde_json::Value;

use crate::checkpoints::{checkpoint, open};
use crate::expected::{Expected, ExpectedChat};

/// The tiles of an image in `tests/checkpoints`.
pub fn tiles(prompter: &Prompter, image: &str) -> Vec<Tile> {
    let image = Image::decode(&std::fs::read(checkpoint(image)).unwrap()).unwrap();
    prompter.pictures().unwrap().tiling.cut(&image, None)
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

/// Checks the prompt, first logits and answer of each chat that `keep` takes, and returns the worst error.
pub fn worst_chat_error(name: &str, model: Compiled, keep: impl Fn(&ExpectedChat) -> bool) -> f64 {
    let expected = Expected::of(name);
    let prompter = open(name).prompter().unwrap();
    let (mut engine, _) = model.into_engine();
    let mut errors = Vec::new();
    for (index, chat) in expected.chats.iter().enumerate().filter(|(_, chat)| keep(chat)) {
        let Prompt { tokens: prompt, tiles } = prompt(&prompter, chat);
        let logits_from = Some(prompt.len() - 1);
        let end_tokens = prompter.end_tokens().into();
        let request = Request { prompt, tiles, max_tokens: 200, end_tokens, logits_from, ..Request::default() };
        engine.add(RequestId(0), request).unwrap();
        let mut tokens = Vec::new();
        let mut logits = Vec::new();
        while engine.stats().requests > 0 {
            for (_, event) in pollster::block_on(engine.step()).unwrap() {
                match event {
                    Event::Logits(row) => logits.push(row),
                    Event::Token(token) => tokens.push(token),
                    Event::Reused(_) => {}
                    last => assert!(matches!(last, Event::Finished(FinishReason::Stop)), "{last:?}"),
                }
            }
        }
        assert_eq!(tokens, chat.output_ids, "{name}, chat {index}");
        errors.push(row_error(&logits[0], &expected.tensors[&format!("chat.{index}.logits")].floats()));
    }
    errors.into_iter().reduce(f64::max).unwrap()
}

/// Checks the vision tower's rows for one image, and a chat about it. Returns the worst error.
pub fn worst_vision_error(name: &str, mut model: Compiled) -> f64 {
    let encoder = model.vision_encoder.as_mut().unwrap();
    let mut ours = Vec::new();
    for tile in tiles(&open(name).prompter().unwrap(), "images/wide.png") {
        ours.extend(pollster::block_on(encoder.rows(&mut *model.backend, &tile)).unwrap());
    }
    let features = &Expected::of(name).tensors["wide.features"];
    let width = *features.shape.last().unwrap();
    let theirs = features.floats();
    assert_eq!(ours.len(), theirs.len());
    let errors = ours.chunks(width).zip(theirs.chunks(width)).map(|(ours, theirs)| row_error(ours, theirs));
    errors.fold(worst_chat_error(name, model, |chat| chat.text == "A red ellipse."), f64::max)
}
