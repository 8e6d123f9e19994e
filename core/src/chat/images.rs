//! Images in a prompt. Each goes through the chat template as a mark, whose place its tiles then take.

use crate::engine::Prompt;
use crate::image::{Markup, Tile, Tiling, check_count};
use crate::models::Vision;
use crate::text::Tokenizer;
use crate::{Error, Result, TokenId};

const MARK: &str = "<|halfbyte image|>";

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
pub struct Pictures {
    /// How it wants them cut.
    pub tiling: Tiling,
    label: Option<&'static str>,
    /// See [`Markup::tokens`].
    tokens: [TokenId; 3],
}

impl Pictures {
    pub(super) fn new(vision: &dyn Vision, tokenizer: &Tokenizer) -> Result<Self, String> {
        let Markup { tokens, label } = vision.markup();
        let [before, slot, after] = tokens.map(|text| {
            tokenizer
                .token_id(text)
                .ok_or_else(|| format!("has a tokenizer without `{text}`; copy its files from the original model"))
        });
        Ok(Self { tiling: vision.tiling(), label, tokens: [before?, slot?, after?] })
    }

    /// Puts each image where `text` has its mark.
    pub(super) fn encode(&self, tokenizer: &Tokenizer, text: &str, images: Vec<Vec<Tile>>) -> Result<Prompt> {
        check_count(images.len())?;
        if text.matches(MARK).count() != images.len() {
            return Err(Error::Request(format!(
                "the chat template lost an image, or a message spells `{MARK}`; take that out"
            )));
        }
        let (mut prompt, mut images, [before, slot, after]) = (Prompt::default(), images.into_iter(), self.tokens);
        for text in text.split(MARK) {
            prompt.tokens.extend(tokenizer.encode(text)?);
            let Some(tiles) = images.next() else { break };
            prompt.tokens.push(before);
            for tile in tiles {
                let first = prompt.tokens.len();
                prompt.tokens.resize(first + tile.tokens, slot);
                prompt.tiles.push((first, tile));
            }
            prompt.tokens.push(after);
        }
        Ok(prompt)
    }
}

/// A message's parts as the one text that a template takes, a line for each.
pub(super) fn join(pictures: Option<&Pictures>, parts: &[Content]) -> String {
    let (label, mut number) = (pictures.and_then(|pictures| pictures.label), 0);
    let lines = parts.iter().map(|part| match part {
        Content::Text(text) => (*text).to_owned(),
        Content::Image => {
            number += 1;
            label.map_or(MARK.into(), |label| format!("{label} {number}: {MARK}"))
        }
    });
    Vec::from_iter(lines).join("\n")
}
