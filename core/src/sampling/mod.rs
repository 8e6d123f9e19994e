//! Samples a token from logits, in transformers' order: penalties, temperature, top-k, top-p, min-p, draw.

mod params;
mod penalties;

pub use params::SamplingParams;
pub use penalties::{Penalties, Penalty};

use std::cmp::Ordering;
use std::sync::Arc;

use crate::TokenId;
use crate::random::draw;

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

/// A token that is still in the running.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// Which token.
    pub token: TokenId,
    /// Its logit, after penalties.
    pub logit: f32,
}

impl Candidate {
    /// Best first. Equal logits go by token, so the order never depends on how candidates were found.
    fn rank(&self, other: &Self) -> Ordering {
        (other.logit + 0.0).total_cmp(&(self.logit + 0.0)).then(self.token.cmp(&other.token))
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
            None => above(logits, f32::MIN).collect(),
        })
    }

    /// Applies penalties, and sets the logits of tokens that are not allowed to minus infinity.
    pub fn adjust(&self, logits: &mut [f32]) {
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
    pub fn penalized(&self, token: TokenId, logit: f32) -> f32 {
        self.penalties.apply_to(token, logit)
    }

    /// Samples among penalized candidates. Any set that holds the whole [`Self::shortlist`] gives the same token.
    pub fn sample_among(&self, mut candidates: Vec<Candidate>) -> Option<TokenId> {
        if let Some(count) = self.shortlist() {
            keep_best(&mut candidates, count);
            candidates.sort_unstable_by(Candidate::rank);
        }
        let first = candidates.iter().copied().min_by(Candidate::rank)?;
        if candidates.len() == 1 {
            return Some(first.token);
        }
        // Subtracting before dividing keeps a tiny temperature from overflowing.
        let log_ratio = |candidate: &Candidate| (candidate.logit - first.logit) / self.temperature;
        if self.top_p < 1.0 {
            keep_nucleus(&mut candidates, self.top_p, |candidate| f64::from(log_ratio(candidate).exp()));
        }
        let floor = self.min_p.ln();
        let survivors = candidates.iter().map(|candidate| (candidate.token, log_ratio(candidate)));
        Some(gumbel_max(self.key, first.token, survivors.filter(|(_, log_ratio)| *log_ratio >= floor)))
    }
}

/// Whether no logit is NaN or infinite. It folds with no early exit, so that it vectorizes.
pub fn all_finite(logits: &[f32]) -> bool {
    logits.iter().fold(true, |all, logit| all & logit.is_finite())
}

/// The `count` best allowed tokens, in no order.
pub fn best(logits: &[f32], count: usize) -> Vec<Candidate> {
    let mut kept = Vec::new();
    let mut floor = f32::MIN;
    for (index, run) in logits.chunks(RUN).enumerate() {
        if reaches(run, floor) {
            kept.extend(run_above(index, run, floor));
            if kept.len() / 2 >= count {
                keep_best(&mut kept, count);
                floor = kept.iter().map(|candidate| candidate.logit).fold(f32::MAX, f32::min);
            }
        }
    }
    keep_best(&mut kept, count);
    kept
}

/// The tokens whose logit is at least `floor`.
pub fn above(logits: &[f32], floor: f32) -> impl Iterator<Item = Candidate> {
    let runs = logits.chunks(RUN).enumerate().filter(move |(_, run)| reaches(run, floor));
    runs.flat_map(move |(index, run)| run_above(index, run, floor))
}

/// Logits are scanned in runs of this length: most hold no candidate, and a few vector compares show it.
const RUN: usize = 64;

fn reaches(run: &[f32], floor: f32) -> bool {
    run.iter().fold(false, |any, &logit| any | (logit >= floor))
}

fn run_above(index: usize, run: &[f32], floor: f32) -> impl Iterator<Item = Candidate> {
    let tokens = ((index * RUN) as u32..).map(TokenId);
    tokens.zip(run).filter(move |(_, logit)| **logit >= floor).map(|(token, &logit)| Candidate { token, logit })
}

fn keep_best(candidates: &mut Vec<Candidate>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, Candidate::rank);
        candidates.truncate(count);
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

/// Samples by adding noise keyed by token and taking the maximum. Unlike a walk along cumulative probabilities this
/// needs no order, and a small error in one logit rarely changes the result, so backends agree.
fn gumbel_max(key: u64, first: TokenId, candidates: impl Iterator<Item = (TokenId, f32)>) -> TokenId {
    let bits_of = |token: TokenId| (draw(key, token.0.into()) >> 32) as u32;
    let noise = |bits: u32| -(-((f64::from(bits) + 0.5) / 2f64.powi(32)).ln()).ln();
    let mut winner = (noise(bits_of(first)), first);
    for (token, log_ratio) in candidates {
        let bits = bits_of(token);
        // The noise is below -ln(1 - u), which the leading ones bound: most tokens lose without a logarithm.
        if f64::from(log_ratio) + f64::from(bits.leading_ones() + 1) * std::f64::consts::LN_2 > winner.0 {
            let score = f64::from(log_ratio) + noise(bits);
            if score > winner.0 {
                winner = (score, token);
            }
        }
    }
    winner.1
}

#[cfg(test)]
mod tests;
