//! What callers ask of the engine, and what they hear back.

use super::logprobs::Logprobs;
use crate::graph::AdapterId;
use crate::image::Tile;
use crate::sampling::{SamplingParams, TokenMask};
use crate::{Error, TokenId};

/// Why an embedding model with no head refuses to generate.
pub const EMBEDS_ONLY: &str = "this is an embedding model, saved without a head, and generates no text; \
                               use /v1/embeddings or `Model::embed`, or load a chat model";

/// Names a request. The caller picks it, and does not reuse it while the request lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub u64);

/// Names the requests that one caller made together, which share the batch as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupId(pub u64);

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
    /// How to sample them.
    pub sampling: SamplingParams,
    /// Tokens that end the answer. They are not part of it.
    pub end_tokens: Vec<TokenId>,
    /// If present, the only tokens that may be chosen.
    pub allowed: Option<TokenMask>,
    /// Report the logits of this position and all later ones. The prefix cache serves only earlier positions.
    pub logits_from: Option<usize>,
    /// If present, those logits are reported as [`Logprobs`], with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Added to these tokens' logits.
    pub bias: Vec<(TokenId, f32)>,
    /// End tokens are not chosen until the answer has this many tokens.
    pub min_tokens: usize,
    /// Each token waits for a mask from [`super::Engine::guide`]. Other requests run meanwhile.
    pub guided: bool,
    /// `None` for a request that came alone.
    pub group: Option<GroupId>,
    /// Ends with the prompt's [`Event::Embedding`], in place of an answer. `max_tokens` is then 0.
    pub embeds: bool,
    /// One of the adapters that the model was loaded with. `None` is the base model.
    pub adapter: Option<AdapterId>,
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
            return Err(format!("the prompt has {length} tokens{need}, but the context holds {context}; shorten it"));
        }
        let mut named = self.prompt.iter().chain(self.bias.iter().map(|(token, _)| token));
        if let Some(TokenId(id)) = named.find(|token| token.index() >= vocabulary) {
            return Err(format!("token id {id} is outside the model's vocabulary of {vocabulary}"));
        }
        self.sampling.check()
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
    /// Those logits in brief, for a request that asked for logprobs.
    Logprobs(Logprobs),
    /// The answer's next token.
    Token(TokenId),
    /// For a request that embeds, the prompt's last row after the final norm.
    Embedding(Vec<f32>),
    /// The answer is whole.
    Finished(FinishReason),
    /// This request cannot go on. Others are unaffected.
    Failed(Error),
}
