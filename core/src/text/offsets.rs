//! Where each token starts in the text of a completion.

use super::tokenizer::{DecodeState, Tokenizer};
use crate::TokenId;

/// Counts the characters that begin before each token. A token that the text leaves out takes up none.
#[derive(Clone, Default)]
pub struct TextOffsets {
    /// The offsets of the echoed prompt's tokens that have not been asked for.
    echoed: std::vec::IntoIter<usize>,
    decode_state: DecodeState,
    shows_special_tokens: bool,
    /// The whole characters so far.
    characters: usize,
    /// Whether any token has been counted. Before that, an unfinished character is the prompt's and not the text's.
    has_begun: bool,
}

impl TextOffsets {
    /// Starts at the first token after `prompt`, or at the prompt's own first if the text starts with its `echo`.
    pub fn new(tokenizer: &Tokenizer, prompt: &[TokenId], echo: Option<&str>, shows_special_tokens: bool) -> Self {
        let decode_state = tokenizer.state_after(prompt);
        let mut offsets = Self { decode_state, shows_special_tokens, ..Self::default() };
        if let Some(echo) = echo {
            let echoed = if echo == tokenizer.decode_prompt(prompt) {
                let mut decoded = Self::default();
                prompt.iter().map(|&token| decoded.next(tokenizer, token)).collect()
            } else {
                align(tokenizer, prompt, echo)
            };
            offsets.echoed = echoed.into_iter();
            offsets.characters = echo.chars().count();
            offsets.has_begun = true;
        }
        offsets
    }

    /// The offset of the next token.
    pub fn next(&mut self, tokenizer: &Tokenizer, token: TokenId) -> usize {
        if let Some(offset) = self.echoed.next() {
            return offset;
        }
        let shown = tokenizer.token_bytes(token).filter(|(_, special)| self.shows_special_tokens || !special);
        let starts_character = shown.is_some_and(|(bytes, _)| bytes.first().is_some_and(is_leading));
        let mut text = String::new();
        if starts_character {
            tokenizer.decode_end(&mut self.decode_state, &mut text);
        }
        let unfinished = usize::from(self.has_begun && self.decode_state.is_inside_character());
        let offset = self.characters + text.chars().count() + unfinished;
        tokenizer.decode_next(&mut self.decode_state, token, self.shows_special_tokens, &mut text);
        self.characters += text.chars().count();
        self.has_begun = true;
        offset
    }
}

/// The offsets of `tokens` in the `text` that they were encoded from, which may spell special tokens, and lacks the BOS
/// and the spaces that encoding added. Where it was normalized, they are approximate.
fn align(tokenizer: &Tokenizer, tokens: &[TokenId], text: &str) -> Vec<usize> {
    let mut rest = text.as_bytes();
    let mut characters = 0;
    let offset = |&token: &TokenId| {
        let (bytes, special) = tokenizer.token_bytes(token).unwrap_or_default();
        let length = match bytes.strip_prefix(b" ") {
            _ if rest.starts_with(&bytes) => bytes.len(),
            Some(word) if rest.starts_with(word) => word.len(),
            _ if special => 0,
            _ => bytes.len().min(rest.len()),
        };
        let start = characters;
        characters += rest[..length].iter().filter(|byte| is_leading(byte)).count();
        rest = &rest[length..];
        start
    };
    tokens.iter().map(offset).collect()
}

/// Every character has one byte that is not a continuation.
fn is_leading(byte: &u8) -> bool {
    byte & 0xC0 != 0x80
}
