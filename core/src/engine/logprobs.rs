//! Log-probabilities. A row of logits is reduced at once, so that a long prompt's take little memory.

use crate::TokenId;
use crate::sampling::best;

/// What the model thought of the token after one position, before any penalty, mask or temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The log-probability of the token that does follow.
    pub actual: f32,
    /// The likeliest tokens with theirs, best first.
    pub top: Vec<(TokenId, f32)>,
}

impl Logprobs {
    pub(super) fn new(logits: &[f32], actual: TokenId, count: usize) -> Self {
        let max = logits.iter().copied().fold(f32::MIN, f32::max);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - max).exp())).sum();
        let logprob = |logit: f32| (f64::from(logit - max) - sum.ln()) as f32;
        let mut top = if count == 0 { Vec::new() } else { best(logits, count) };
        top.sort_unstable_by(|a, b| b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token)));
        Self {
            actual: logprob(logits[actual.index()]),
            // `into_iter` would keep the spare capacity of the search, for as long as the answer is held.
            top: top.iter().map(|candidate| (candidate.token, logprob(candidate.logit))).collect(),
        }
    }
}
