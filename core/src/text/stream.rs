//! Turns generated tokens into text as they arrive.

use std::sync::Arc;

use super::stop::StopFilter;
use super::tokenizer::{DecodeState, Tokenizer};
use crate::{Result, TokenId};

/// Decodes one answer token by token. Joined, the pieces equal [`Tokenizer::decode`] of all the tokens, cut before the
/// earliest stop string.
pub struct TextStream {
    tokenizer: Arc<Tokenizer>,
    decode_state: DecodeState,
    stops: StopFilter,
    shows_special_tokens: bool,
    spaces_special_tokens: bool,
    follows_special_token: bool,
}

impl TextStream {
    /// Starts an answer that ends before any of `stops`. Empty stop strings are ignored.
    pub fn new(tokenizer: Arc<Tokenizer>, stops: &[String]) -> Self {
        Self {
            tokenizer,
            decode_state: DecodeState::default(),
            stops: StopFilter::new(stops),
            shows_special_tokens: false,
            spaces_special_tokens: false,
            follows_special_token: false,
        }
    }

    /// Lets special tokens, and the stop string itself, into the text.
    pub fn showing(mut self, special_tokens: bool, stop_string: bool) -> Self {
        self.shows_special_tokens = special_tokens;
        self.stops.shows_match = stop_string;
        self
    }

    /// Puts a space between two special tokens that are shown one after the other.
    pub fn spacing(self, spaces_special_tokens: bool) -> Self {
        Self { spaces_special_tokens, ..self }
    }

    /// Makes the text go on from [`Tokenizer::decode_prompt`] of `prompt`, so that it keeps its first space. Stop strings
    /// are not sought in the prompt.
    pub fn continue_from(&mut self, prompt: &[TokenId]) {
        self.decode_state = self.tokenizer.state_after(prompt);
    }

    /// Takes the next token and returns the text that is now safe to show, which may be none.
    pub fn push(&mut self, token: TokenId) -> Result<String> {
        let text = self.decode(token, false);
        Ok(self.cut(&text, false))
    }

    /// Ends the answer and returns what was held back.
    pub fn finish(&mut self) -> Result<String> {
        let text = self.flush();
        Ok(self.cut(&text, true))
    }

    /// The first half of [`Self::push`]: the characters that `token` completes. A tag is shown even if it is special.
    pub fn decode(&mut self, token: TokenId, is_tag: bool) -> String {
        let mut text = String::new();
        if self.shows_special_tokens && self.spaces_special_tokens {
            let is_special = self.tokenizer.token_bytes(token).is_some_and(|(_, special)| special);
            let follows_special_token = std::mem::replace(&mut self.follows_special_token, is_special);
            text.extend((is_special && follows_special_token).then_some(' '));
        }
        self.tokenizer.decode_next(&mut self.decode_state, token, self.shows_special_tokens || is_tag, &mut text);
        text
    }

    /// U+FFFD, if a character never got its last byte.
    pub fn flush(&mut self) -> String {
        let mut text = String::new();
        self.tokenizer.decode_end(&mut self.decode_state, &mut text);
        text
    }

    /// The second half of [`Self::push`]: what is safe to show, given the stop strings.
    pub fn cut(&mut self, text: &str, is_last: bool) -> String {
        self.stops.push(text, is_last)
    }

    /// Whether `text` is one of the stop strings.
    pub fn stops_at(&self, text: &str) -> bool {
        self.stops.has(text)
    }

    /// The stop string that has ended the answer.
    pub fn stop_string(&self) -> Option<&str> {
        self.stops.matched.as_deref()
    }

    /// Whether a stop string has ended the answer. [`Self::finish`] can make this true: a match waits while a longer
    /// stop string that began before it is still possible.
    pub fn stopped(&self) -> bool {
        self.stops.matched.is_some()
    }
}
