//! Repetition, presence and frequency penalties, and logit bias.

use std::sync::Arc;

use super::params::SamplingParams;
use crate::TokenId;

/// What is done to single logits before a token is sampled.
///
/// It holds counts rather than finished offsets, so that a device can add the tokens that the host has not read yet and
/// get the same bits as if it had.
#[derive(Clone, Debug)]
pub struct Penalties {
    /// Divides a positive logit and multiplies a negative one, for tokens in the prompt or the answer. Above zero.
    pub repetition: f32,
    /// Subtracted once for a token in the answer.
    pub presence: f32,
    /// Subtracted for each time that a token is in the answer.
    pub frequency: f32,
    /// Sorted by token. Shared, so that a step does not copy it.
    entries: Arc<Vec<Penalty>>,
}

/// What [`Penalties`] knows of one token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalty {
    /// Whose logit it changes.
    pub token: TokenId,
    /// Whether the prompt has the token.
    pub in_prompt: bool,
    /// How often the answer has it.
    pub count: u32,
    /// Added to its logit.
    pub bias: f32,
}

impl Penalty {
    fn neutral(token: TokenId) -> Self {
        Self { token, in_prompt: false, count: 0, bias: 0.0 }
    }
}

impl Default for Penalties {
    fn default() -> Self {
        Self { repetition: 1.0, presence: 0.0, frequency: 0.0, entries: Arc::default() }
    }
}

impl Penalties {
    /// The penalties for the first token after `prompt`. A token that is in `bias` twice gets the sum.
    pub fn new(params: &SamplingParams, prompt: &[TokenId], bias: &[(TokenId, f32)]) -> Self {
        let mut penalties = Self {
            repetition: params.repetition_penalty,
            presence: params.presence_penalty,
            frequency: params.frequency_penalty,
            entries: Arc::default(),
        };
        let mut entries = Vec::from_iter(bias.iter().map(|&(token, bias)| Penalty { bias, ..Penalty::neutral(token) }));
        if penalties.counts_tokens() {
            entries.extend(prompt.iter().map(|&token| Penalty { in_prompt: true, ..Penalty::neutral(token) }));
        }
        entries.sort_by_key(|entry| entry.token);
        entries.dedup_by(|later, first| {
            let is_same = later.token == first.token;
            if is_same {
                first.in_prompt |= later.in_prompt;
                first.bias += later.bias;
            }
            is_same
        });
        penalties.entries = Arc::new(entries);
        penalties
    }

    /// Whether earlier tokens change any logit.
    pub fn counts_tokens(&self) -> bool {
        self.repetition != 1.0 || self.presence != 0.0 || self.frequency != 0.0
    }

    /// The tokens whose logits change, in order.
    pub fn entries(&self) -> &[Penalty] {
        &self.entries
    }

    /// Counts one more token of the answer.
    pub fn count(&mut self, token: TokenId) {
        if self.counts_tokens() {
            self.entry_mut(token).count += 1;
        }
    }

    /// Adds to a token's bias.
    pub fn add_bias(&mut self, token: TokenId, bias: f32) {
        self.entry_mut(token).bias += bias;
    }

    /// Penalizes a full row of logits.
    pub(super) fn apply_to_all(&self, logits: &mut [f32]) {
        for entry in self.entries() {
            if let Some(logit) = logits.get_mut(entry.token.index()) {
                *logit = self.apply(entry, *logit);
            }
        }
    }

    /// Penalizes one token's logit.
    pub(super) fn apply_to(&self, token: TokenId, logit: f32) -> f32 {
        self.find(token).map_or(logit, |index| self.apply(&self.entries[index], logit))
    }

    fn apply(&self, entry: &Penalty, logit: f32) -> f32 {
        let in_answer = entry.count > 0;
        let repetition = if entry.in_prompt || in_answer { self.repetition } else { 1.0 };
        let scaled = if logit > 0.0 { logit / repetition } else { logit * repetition };
        let offset = if in_answer { -self.presence - self.frequency * entry.count as f32 } else { 0.0 };
        (scaled + (offset + entry.bias)).clamp(f32::MIN, f32::MAX)
    }

    fn find(&self, token: TokenId) -> Result<usize, usize> {
        self.entries.binary_search_by_key(&token, |entry| entry.token)
    }

    fn entry_mut(&mut self, token: TokenId) -> &mut Penalty {
        let found = self.find(token);
        let entries = Arc::make_mut(&mut self.entries);
        match found {
            Ok(index) => &mut entries[index],
            Err(index) => entries.insert_mut(index, Penalty::neutral(token)),
        }
    }
}
