//! Collects tokens, one document after another, until there are enough.

use halfbyte_core::chat::Prompter;
use halfbyte_core::{Result, TokenId};

/// Tokenizing takes about a hundred times a text's size, so it goes in chunks.
const MAX_CHUNK_BYTES: usize = 32 << 10;

pub(super) struct Pool<'a> {
    pub prompter: &'a Prompter,
    pub tokens: Vec<TokenId>,
    pub wanted: usize,
}

impl Pool<'_> {
    pub fn is_full(&self) -> bool {
        self.tokens.len() >= self.wanted
    }

    pub fn add(&mut self, mut text: &str) -> Result<()> {
        while !text.is_empty() && !self.is_full() {
            let end = chunk_end(text);
            self.tokens.extend(self.prompter.tokenizer().encode(&text[..end])?);
            text = &text[end..];
        }
        Ok(())
    }
}

/// Where the first chunk of `text` ends: before a space if it can, so that no word is split.
fn chunk_end(text: &str) -> usize {
    let limit = text.floor_char_boundary(MAX_CHUNK_BYTES);
    if limit == text.len() {
        return limit;
    }
    text[..limit].rfind(' ').filter(|&space| space > 0).unwrap_or(limit)
}
