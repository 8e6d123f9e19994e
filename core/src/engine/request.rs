//! What callers ask of the engine, and what they hear back.

use super::Odds;
use crate::image::Tile;
use crate::sampling::TokenMask;
use crate::{Error, TokenId};

/// Names a request. The caller picks it, and does not reuse it while the request lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub u64);

/// What a model reads.
#[derive(Clone, Debug, Default)]
pub struct Prompt {
    /// With a stand-in for each row of an image.
    pub tokens: Vec<TokenId>,
    /// See [`Request::tiles`].
    pub tiles: Vec<(usize, Tile)>,
}

impl From<Vec<TokenId>> for Prompt {
    fn from(tokens: Vec<TokenId>) -> Self {
        Self { tokens, tiles: Vec::new() }
    }
}

/// A sequence to continue.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// At least one token.
    pub prompt: Vec<TokenId>,
    /// Each tile of an image, with the position from which its rows take the place of the prompt's.
    pub tiles: Vec<(usize, Tile)>,
    /// The most tokens to add. The context may end sooner.
    pub max_tokens: usize,
    /// How to choose them.
    pub sampling: Sampling,
    /// Tokens that end the answer. They are not part of it.
    pub end_tokens: Vec<TokenId>,
    /// If present, the only tokens that may be chosen.
    pub allowed: Option<TokenMask>,
    /// Report the logits of this position and all later ones. The prefix cache serves only earlier positions.
    pub logits_from: Option<usize>,
    /// If present, those logits are reported as [`Odds`], with this many of the likeliest tokens.
    pub odds: Option<usize>,
    /// Added to these tokens' logits.
    pub bias: Vec<(TokenId, f32)>,
    /// End tokens are not chosen until the answer has this many tokens.
    pub min_tokens: usize,
    /// Each token waits for a mask from [`super::Engine::guide`]. Other requests run meanwhile.
    pub guided: bool,
}

impl Request {
    /// Says why a model with this context and vocabulary cannot serve the request, if it cannot.
    pub fn check(&self, context: usize, vocabulary: usize) -> Result<(), String> {
        let length = self.prompt.len();
        if length == 0 {
            return Err("the prompt is empty; give some text to continue".into());
        }
        if length + self.max_tokens.min(1) > context {
            let need = if self.max_tokens > 0 { " and needs one more to answer" } else { "" };
            return Err(format!(
                "the prompt has {length} tokens{need}, but the context holds {context}; \
                 shorten the prompt or raise --session-len"
            ));
        }
        let mut named = self.prompt.iter().chain(self.bias.iter().map(|(token, _)| token));
        if let Some(TokenId(id)) = named.find(|token| token.index() >= vocabulary) {
            return Err(format!("token id {id} is outside the model's vocabulary of {vocabulary}"));
        }
        self.sampling.check()
    }
}

/// How a request chooses its tokens. The default is greedy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// 0 always takes the best token.
    pub temperature: f32,
    /// Keeps this many of the best tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest best tokens whose probabilities reach this sum.
    pub top_p: f32,
    /// Drops tokens less than this share as likely as the best.
    pub min_p: f32,
    /// Divides the logits of tokens in the prompt or the answer, as transformers does.
    pub repetition_penalty: f32,
    /// Subtracted once from the logits of tokens in the answer, as OpenAI's API does.
    pub presence_penalty: f32,
    /// Subtracted for each time that a token is in the answer, as OpenAI's API does.
    pub frequency_penalty: f32,
    /// The same seed gives the same answer.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: 0,
        }
    }
}

impl Sampling {
    /// Says which setting is out of range, if one is.
    pub fn check(&self) -> Result<(), String> {
        let ranges = [
            ("temperature", self.temperature, 0.0..=f32::MAX, "0 or more"),
            ("top_p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min_p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("repetition_penalty", self.repetition_penalty, f32::MIN_POSITIVE..=f32::MAX, "above 0"),
            ("presence_penalty", self.presence_penalty, -2.0..=2.0, "from -2 to 2"),
            ("frequency_penalty", self.frequency_penalty, -2.0..=2.0, "from -2 to 2"),
        ];
        match ranges.into_iter().find(|(_, value, range, _)| !range.contains(value)) {
            Some((name, value, _, wanted)) => Err(format!("`{name}` is {value}; it must be a number {wanted}")),
            None => Ok(()),
        }
    }

    pub(super) fn penalizes(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// The model chose an end token, or wrote a stop string.
    Stop,
    /// The token limit or the end of the context was reached.
    Length,
}

/// News of one request. `Finished` or `Failed` is the last.
#[derive(Clone, Debug)]
pub enum Event {
    /// The prefix cache had this many of the prompt's tokens. It comes first, and only if it had any.
    Reused(usize),
    /// The logits that follow one position, each position once and in order.
    Logits(Vec<f32>),
    /// The same, for a request that asked for odds.
    Odds(Odds),
    /// The answer's next token.
    Token(TokenId),
    /// The answer is whole.
    Finished(FinishReason),
    /// This request cannot go on. Others are unaffected.
    Failed(Error),
}
