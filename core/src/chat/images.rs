//! Images in a prompt. Each goes through the chat template as a placeholder, which its tiles then replace. So a token
//! that a user spells never stands for an image.

use std::sync::OnceLock;

use serde_json::{Value, json};

use crate::engine::Prompt;
use crate::image::{Markup, Placement, Tile, Tiling, check_count};
use crate::models::Vision;
use crate::text::{Chat, ChatTemplate, Tokenizer};
use crate::{Error, Result, TokenId};

const PLACEHOLDER: &str = "<|halfbyte image|>";

/// Part of a message.
#[derive(Clone, Copy, Debug)]
pub enum Content<'a> {
    /// Words.
    Text(&'a str),
    /// The conversation's next image.
    Image,
    /// That image in the middle of a line, where its caller has placed it: it gets no label and no line of its own.
    InlineImage,
}

/// How a vision model takes images.
#[derive(Clone, Debug)]
pub struct ImageProcessor {
    /// How the model wants them cut.
    pub tiling: Tiling,
    markup: Markup,
    /// Stands for each of an image's rows.
    image_token: TokenId,
    /// Found when first needed.
    lists: OnceLock<Lists>,
}

/// Which messages a template gets as a list of parts, and not as one text.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Lists {
    /// It writes no mark for an image.
    None,
    WithImages,
    /// It loses a plain text.
    All,
}

impl ImageProcessor {
    pub(super) fn new(&Vision { tiling, markup, .. }: &Vision, tokenizer: &Tokenizer) -> Result<Self, String> {
        let [before, image_token, after] = markup.tokens.map(|text| {
            tokenizer
                .token_id(text)
                .ok_or_else(|| format!("has a tokenizer without `{text}`; copy its files from the original model"))
        });
        Ok(Self { tiling, markup, image_token: before.and(after).and(image_token)?, lists: OnceLock::new() })
    }

    /// Gives `template` the messages' parts, if it places images itself. The placeholder then follows its mark.
    pub(super) fn split_into_parts(&self, template: &ChatTemplate, messages: &mut [Value]) {
        let Placement::AtMark(mark) = self.markup.placement else { return };
        let lists = *self.lists.get_or_init(|| probe(template, mark));
        for content in messages.iter_mut().map(|message| &mut message["content"]) {
            let text = content.as_str().unwrap_or_default();
            if lists == Lists::All || (lists == Lists::WithImages && text.contains(PLACEHOLDER)) {
                *content = parts(text);
            }
        }
    }

    /// Puts each image where `text` has its placeholder.
    pub(super) fn encode(&self, tokenizer: &Tokenizer, text: &str, images: Vec<Vec<Tile>>) -> Result<Prompt> {
        check_count(images.len())?;
        if text.matches(PLACEHOLDER).count() != images.len() {
            return Err(Error::Request(format!(
                "the chat template lost an image, or a message spells `{PLACEHOLDER}`; take that out"
            )));
        }
        let mark = match self.markup.placement {
            Placement::AtMark(mark) if self.lists.get() != Some(&Lists::None) => mark,
            _ => "",
        };
        let mut prompt = Prompt::default();
        let mut pieces = text.split(PLACEHOLDER);
        // The text since the last tile is tokenized whole, since a token may join a message's text to the markup's.
        let mut unread = String::new();
        for (tiles, piece) in images.into_iter().zip(&mut pieces) {
            unread += piece.strip_suffix(mark).unwrap_or(piece);
            for (index, tile) in tiles.into_iter().enumerate() {
                prompt
                    .tokens
                    .extend(tokenizer.encode(&(std::mem::take(&mut unread) + &self.markup.before(index, &tile)))?);
                let first = prompt.tokens.len();
                prompt.tokens.resize(first + tile.tokens, self.image_token);
                prompt.tiles.push((first, tile));
            }
            unread = self.markup.after();
        }
        prompt.tokens.extend(tokenizer.encode(&(unread + pieces.next().unwrap_or_default()))?);
        Ok(prompt)
    }
}

/// Renders samples, to learn what `template` does with a list and with a text.
fn probe(template: &ChatTemplate, mark: &str) -> Lists {
    let writes = |content: Value, expected: &str| {
        let messages = &[json!({ "role": "user", "content": content })];
        let chat = Chat { messages, tools: None, variables: None, now: Default::default() };
        template.render(&chat).is_ok_and(|text| text.contains(expected))
    };
    if !writes(parts(PLACEHOLDER), &format!("{mark}{PLACEHOLDER}")) {
        return Lists::None;
    }
    if writes(PLACEHOLDER.into(), PLACEHOLDER) { Lists::WithImages } else { Lists::All }
}

/// A text as transformers' list of parts, with an image before each placeholder.
fn parts(text: &str) -> Value {
    let mut pieces = text.split(PLACEHOLDER);
    let of_text = |text: &str| json!({ "type": "text", "text": text });
    let first = pieces.next().filter(|first| !first.is_empty() || text.is_empty()).map(of_text);
    let rest = pieces.flat_map(|piece| [json!({ "type": "image" }), of_text(&format!("{PLACEHOLDER}{piece}"))]);
    first.into_iter().chain(rest).collect()
}

/// A message's parts as one text. Each has a line, unless the model's template joins them with nothing between.
pub(super) fn join(pictures: Option<&ImageProcessor>, parts: &[Content]) -> String {
    let has_image = parts.iter().any(|part| matches!(part, Content::Image));
    let (label, separator) = match pictures.map(|pictures| pictures.markup.placement) {
        Some(Placement::OwnLine(label)) => (label, "\n"),
        Some(Placement::AtMark(_)) if has_image => (None, ""),
        _ => (None, "\n"),
    };
    let mut joined = String::new();
    let mut number = 0;
    let mut runs_on = true;
    for part in parts {
        let is_inline = matches!(part, Content::InlineImage);
        if !(runs_on || is_inline) {
            joined += separator;
        }
        runs_on = is_inline;
        match part {
            Content::Text(text) => joined += text,
            Content::InlineImage => joined += PLACEHOLDER,
            Content::Image => {
                number += 1;
                joined.extend(label.map(|label| format!("{label} {number}: ")));
                joined += PLACEHOLDER;
            }
        }
    }
    joined
}
