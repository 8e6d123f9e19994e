//! Samples a token from logits, in transformers' order: penalties, temperature, top-k, top-p, min-p, draw.

pub(crate) mod candidates;
pub(crate) mod gumbel;
mod params;
mod penalties;

pub use candidates::{Candidate, all_finite, best};
pub use params::SamplingParams;
pub use penalties::{Penalties, Penalty};

use std::sync::Arc;

use crate::TokenId;
use candidates::{allowed, keep_best};
use gumbel::GumbelMax;

/// How one row samples its token. The default is greedy.
#[derive(Clone, Debug)]
pub struct RowSampling {
    /// 0 always takes the best token.
    pub temperature: f32,
    /// Keeps this many of the best tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest best tokens whose probabilities reach this sum.
    pub top_p: f32,
    /// Drops tokens less than this share as likely as the best.
    pub min_p: f32,
    /// Fixes the draw. The engine derives it from the request's seed and the position, and nothing else.
    pub key: u64,
    /// Changes to single logits.
    pub penalties: Penalties,
    /// If present, the only tokens that may be chosen.
    pub allowed: Option<TokenMask>,
}

impl Default for RowSampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            key: 0,
            penalties: Penalties::default(),
            allowed: None,
        }
    }
}

/// A set of tokens, one bit each.
#[derive(Clone, Debug)]
pub struct TokenMask(Arc<[u32]>);

impl TokenMask {
    /// From words laid out as [`Self::words`] are.
    pub fn from_words(words: &[u32]) -> Self {
        Self(words.into())
    }

    /// Token `t` is bit `t % 32` of word `t / 32`. Tokens past the last word are not in the set.
    pub fn words(&self) -> &[u32] {
        &self.0
    }
}

impl FromIterator<TokenId> for TokenMask {
    fn from_iter<Tokens: IntoIterator<Item = TokenId>>(tokens: Tokens) -> Self {
        let mut words = Vec::new();
        for token in tokens {
            words.resize(words.len().max(token.index() / 32 + 1), 0);
            words[token.index() / 32] |= 1 << (token.0 % 32);
        }
        Self(words.into())
    }
}

impl RowSampling {
    /// How many of the best tokens decide the result, if that is a fixed number.
    pub fn shortlist(&self) -> Option<usize> {
        if self.temperature == 0.0 { Some(1) } else { Some(self.top_k).filter(|&top_k| top_k > 0) }
    }

    /// Samples from a full row of logits, which it overwrites. `None` if one is not finite or no token is allowed.
    pub fn sample(&self, logits: &mut [f32]) -> Option<TokenId> {
        if !all_finite(logits) {
            return None;
        }
        self.adjust(logits);
        self.sample_among(match self.shortlist() {
            Some(count) => best(logits, count),
            None => allowed(logits),
        })
    }

    /// Applies penalties, and sets the logits of tokens that are not allowed to minus infinity.
    pub(crate) fn adjust(&self, logits: &mut [f32]) {
        self.penalties.apply_to_all(logits);
        let Some(TokenMask(words)) = &self.allowed else { return };
        let words = words.iter().copied().chain(std::iter::repeat(0));
        for (logits, word) in logits.chunks_mut(32).zip(words).filter(|(_, word)| *word != u32::MAX) {
            for (_, logit) in logits.iter_mut().enumerate().filter(|(bit, _)| word >> bit & 1 == 0) {
                *logit = f32::NEG_INFINITY;
            }
        }
    }

    /// One allowed token's logit after penalties. A higher logit never gives a lower result.
    pub(crate) fn penalized(&self, token: TokenId, logit: f32) -> f32 {
        self.penalties.apply_to(token, logit)
    }

    /// Samples among penalized candidates. Any set that holds the whole [`Self::shortlist`] gives the same token.
    pub(crate) fn sample_among(&self, mut candidates: Vec<Candidate>) -> Option<TokenId> {
        if let Some(count) = self.shortlist() {
            keep_best(&mut candidates, count);
            candidates.sort_unstable_by(Candidate::rank);
        }
        let first = candidates.iter().copied().min_by(Candidate::rank)?;
        if candidates.len() == 1 {
            return Some(first.token);
        }
        if self.top_p < 1.0 {
            keep_nucleus(&mut candidates, self.top_p, |candidate| self.mass(candidate.logit, first.logit));
        }
        let floor = self.min_p.ln();
        let mut draw = GumbelMax::new(self, first);
        for candidate in candidates.into_iter().filter(|each| self.log_ratio(each.logit, first.logit) >= floor) {
            draw.offer(candidate);
        }
        Some(draw.winner.token)
    }

    /// The log of a token's probability over the best token's. Subtracting before dividing keeps a tiny temperature
    /// from overflowing.
    pub(crate) fn log_ratio(&self, logit: f32, best_logit: f32) -> f32 {
        (logit - best_logit) / self.temperature
    }

    /// A token's probability over the best token's.
    pub(crate) fn mass(&self, logit: f32, best_logit: f32) -> f64 {
        self.log_ratio(logit, best_logit).exp().into()
    }
}

/// Top-p. `probability` is relative to the best candidate's.
fn keep_nucleus(candidates: &mut Vec<Candidate>, top_p: f32, probability: impl Fn(&Candidate) -> f64) {
    let total: f64 = candidates.iter().map(&probability).sum();
    // Tokens this unlikely cannot together fill the tail that is cut, so they need no sorting. The best has 1.
    let negligible = (total * f64::from(1.0 - top_p) / candidates.len() as f64).min(1.0);
    candidates.retain(|candidate| probability(candidate) >= negligible);
    candidates.sort_unstable_by(Candidate::rank);
    let mut sum = 0.0;
    let last = candidates.iter().position(|candidate| {
        sum += probability(candidate);
        sum >= total * f64::from(top_p)
    });
    candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
}

#[cfg(test)]
mod tests;
