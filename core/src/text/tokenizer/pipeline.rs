//! Runs an encoder's stages on one word at a time.
//!
//! The crate holds every word of a text at once, each with its offsets: about 400 bytes for each digit.

use std::borrow::Cow;

use tokenizers::pre_tokenizers::metaspace::PrependScheme;

use super::bpe::Bpe;
use super::encoder::Encoder;
use super::matcher::{Matcher, Segment};
use super::merging::Merger;
use super::normalizer::Normalizer;
use super::pre_tokenizer::{PreTokenizer, words};
use crate::TokenId;

/// Each pre-tokenizer calls the next, so this bounds the stack. Real tokenizers have up to seven.
const MAX_PRE_TOKENIZERS: usize = 64;

pub(super) struct Pipeline {
    raw_tokens: Matcher,
    normalizers: Vec<Normalizer>,
    normalized_tokens: Matcher,
    pre_tokenizers: Vec<PreTokenizer>,
}

/// Ends every stage early.
#[derive(Debug, thiserror::Error)]
#[error("the text has more tokens than were asked for")]
struct PastLimit;

impl Pipeline {
    /// `None` if the encoder has a step that only the crate can run.
    pub fn new(encoder: &Encoder) -> tokenizers::Result<Option<Self>> {
        let mut normalizers = Vec::new();
        let mut pre_tokenizers = Vec::new();
        let is_known = encoder.get_normalizer().map_or(Ok(true), |stage| Normalizer::add(&mut normalizers, stage))?
            && encoder.get_pre_tokenizer().map_or(Ok(true), |stage| PreTokenizer::add(&mut pre_tokenizers, stage))?;
        if !is_known || pre_tokenizers.len() > MAX_PRE_TOKENIZERS || needs_offsets(&normalizers, &pre_tokenizers) {
            return Ok(None);
        }
        let added = encoder.get_added_vocabulary();
        Ok(Some(Self {
            raw_tokens: Matcher::new(added, false)?,
            normalizers,
            normalized_tokens: Matcher::new(added, true)?,
            pre_tokenizers,
        }))
    }

    /// The ids of `text`, as far as the word that takes their number past `limit`.
    pub fn encode(&self, model: &Bpe, text: &str, limit: usize) -> tokenizers::Result<Vec<TokenId>> {
        let mut ids = Vec::new();
        let mut merger = Merger::default();
        let check = |ids: &[TokenId]| if ids.len() > limit { Err(PastLimit.into()) } else { Ok(()) };
        let outcome = self.segments(text, |segment| match segment {
            Segment::Token(id) => {
                ids.push(id);
                check(&ids)
            }
            Segment::Text(text, is_first) => words(&self.pre_tokenizers, text, is_first, &mut |word| {
                model.encode(word, &mut merger, &mut ids)?;
                check(&ids)
            }),
        });
        match outcome {
            Err(cause) if !cause.is::<PastLimit>() => Err(cause),
            _ => Ok(ids),
        }
    }

    /// Gives `take` the added tokens of `text`, and the normalized text between them.
    fn segments(&self, text: &str, mut take: impl FnMut(Segment) -> tokenizers::Result<()>) -> tokenizers::Result<()> {
        self.raw_tokens.split(text, |segment| {
            let Segment::Text(raw, starts_text) = segment else { return take(segment) };
            let normalized = self.normalizers.iter().try_fold(Cow::from(raw), |text, step| step.apply(text))?;
            self.normalized_tokens.split(&normalized, |segment| match segment {
                Segment::Text(text, is_first) => take(Segment::Text(text, starts_text && is_first)),
                token => take(token),
            })
        })
    }
}

/// Whether a step asks which word starts the text after another has rewritten it. Only the crate's offsets can tell.
fn needs_offsets(normalizers: &[Normalizer], pre_tokenizers: &[PreTokenizer]) -> bool {
    let asks = |step: &PreTokenizer| matches!(step, PreTokenizer::Mark { scheme: PrependScheme::First, .. });
    let rewrites = |step: &PreTokenizer| !matches!(step, PreTokenizer::Split { .. });
    let last_to_ask = pre_tokenizers.iter().rposition(asks);
    last_to_ask.is_some_and(|at| !normalizers.is_empty() || pre_tokenizers[..at].iter().any(rewrites))
}
