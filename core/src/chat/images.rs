//! Images in a prompt. Each goes through the chat template as a placeholder, which its tiles then replace.

use crate::engine::Prompt;
use crate::image::{Markup, Tile, Tiling, check_count};
use crate::models::Vision;
use crate::text::Tokenizer;
use crate::{Error, Result, TokenId};

const PLACEHOLDER: &str = "<|halfbyte image|>";

/// Part of a message.
#[derive(Clone, Copy, Debug)]
pub enum Content<'a> {
    /// Words.
    Text(&'a str),
    /// The conversation's next image.
    Image,
}

/// How a vision model takes images.
#[derive(Clone, Copy, Debug)]
pub struct ImageProcessor {
    /// How the model wants them cut.
    pub tiling: Tiling,
    label: Option<&'static str>,
    /// See [`Markup::tokens`].
    tokens: [TokenId; 3],
}

impl ImageProcessor {
    pub(super) fn new(vision: &dyn Vision, tokenizer: &Tokenizer) -> Result<Self, String> {
        let Markup { tokens, label } = vision.markup();
        let [before, image_token, after] = tokens.map(|text| {
            tokenizer
                .token_id(text)
                .ok_or_else(|| format!("has a tokenizer without `{text}`; copy its files from the original model"))
        });
        Ok(Self { tiling: vision.tiling(), label, tokens: [before?, image_token?, after?] })
    }

    /// Puts each image where `text` has its placeholder.
    pub(super) fn encode(&self, tokenizer: &Tokenizer, text: &str, images: Vec<Vec<Tile>>) -> Result<Prompt> {
        check_count(images.len())?;
        if text.matches(PLACEHOLDER).count() != images.len() {
            return Err(Error::Request(format!(
                "the chat template lost an image, or a message spells `{PLACEHOLDER}`; take that out"
            )));
        }
        let mut prompt = Prompt::default();
        let mut images = images.into_iter();
        let [before, image_token, after] = self.tokens;
        for text in text.split(PLACEHOLDER) {
            prompt.tokens.extend(tokenizer.encode(text)?);
            let Some(tiles) = images.next() else { break };
            prompt.tokens.push(before);
            for tile in tiles {
                let first = prompt.tokens.len();
                prompt.tokens.resize(first + tile.tokens, image_token);
                prompt.tiles.push((first, tile));
            }
            prompt.tokens.push(after);
        }
        Ok(prompt)
    }
}

/// A message's parts as the one text that a template takes, a line for each.
pub(super) fn join(pictures: Option<&ImageProcessor>, parts: &[Content]) -> String {
    let label = pictures.and_then(|pictures| pictures.label);
    let mut lines = Vec::new();
    let mut number = 0;
    for part in parts {
        match part {
            Content::Text(text) => lines.push((*text).to_owned()),
            Content::Image => {
                number += 1;
                lines.push(label.map_or(PLACEHOLDER.into(), |label| format!("{label} {number}: {PLACEHOLDER}")));
            }
        }
    }
    lines.join("\n")
}
