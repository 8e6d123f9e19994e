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
}

impl TextStream {
    /// Starts an answer that ends before any of `stops`. Empty stop strings are ignored.
    pub fn new(tokenizer: Arc<Tokenizer>, stops: &[String]) -> Self {
        Self {
            tokenizer,
            decode_state: DecodeState::default(),
            stops: StopFilter::new(stops),
            shows_special_tokens: false,
        }
    }

    /// Lets special tokens, and the stop string itself, into the text.
    pub fn showing(mut self, special_tokens: bool, stop_string: bool) -> Self {
        self.shows_special_tokens = special_tokens;
        self.stops.shows_match = stop_string;
        self
    }

    /// Makes the text go on from [`Tokenizer::decode_prompt`] of `prompt`, so that it keeps its first space. Stop strings
    /// are not sought in the prompt.
    pub fn continue_from(&mut self, prompt: &[TokenId]) {
        self.decode_state = self.tokenizer.state_after(prompt);
    }

    /// Takes the next token and returns the text that is now safe to show, which may be none.
    pub fn push(&mut self, token: TokenId) -> Result<String> {
        let mut text = String::new();
        self.tokenizer.decode_next(&mut self.decode_state, token, self.shows_special_tokens, &mut text);
        Ok(self.stops.push(&text, false))
    }

    /// Ends the answer and returns what was held back. A character that never got its last byte becomes U+FFFD.
    pub fn finish(&mut self) -> Result<String> {
        let mut text = String::new();
        self.tokenizer.decode_end(&mut self.decode_state, &mut text);
        Ok(self.stops.push(&text, true))
    }

    /// Whether a stop string has ended the answer. [`Self::finish`] can make this true: a match waits while a longer
    /// stop string that began before it is still possible.
    pub fn stopped(&self) -> bool {
        self.stops.stopped()
    }
}
