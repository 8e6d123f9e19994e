//! What a caller can ask of one answer.

use crate::TokenId;
use crate::random::draw;
use crate::sampling::SamplingParams;

/// How to answer. Start from `default()` and set fields; `None` follows the model's `generation_config.json`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens in the answer. By default it may run to the end of the context.
    pub max_tokens: Option<usize>,
    /// 0 always takes the best token. For a model that is greedy by default, any of the next three makes this 1.
    pub temperature: Option<f32>,
    /// Keeps this many of the best tokens. 0 keeps all.
    pub top_k: Option<usize>,
    /// Keeps the fewest best tokens whose probabilities reach this sum.
    pub top_p: Option<f32>,
    /// Drops tokens less than this share as likely as the best.
    pub min_p: Option<f32>,
    /// Divides the logits of tokens in the prompt or the answer. 1 is off.
    pub repetition_penalty: Option<f32>,
    /// Subtracted once from the logits of tokens in the answer. From -2 to 2.
    pub presence_penalty: Option<f32>,
    /// Subtracted for each time that a token is in the answer. From -2 to 2.
    pub frequency_penalty: Option<f32>,
    /// The same seed gives the same answer. By default each answer gets a new one.
    pub seed: Option<u64>,
    /// The answer ends before the first of these strings.
    pub stop: Vec<String>,
    /// The answer ends before the first of these tokens, as well as at the model's own end tokens.
    pub stop_token_ids: Vec<u32>,
    /// Goes on past the model's end tokens.
    pub ignore_eos: bool,
    /// The name of one of the LoRA adapters that the model was loaded with. By default the base model answers.
    pub adapter: Option<String>,
    #[doc(hidden)]
    pub show_special_tokens: bool,
    #[doc(hidden)]
    pub show_stop_string: bool,
    #[doc(hidden)]
    pub space_special_tokens: bool,
    /// False is greedy, whatever the temperature. True samples even if the model's default is not to.
    #[doc(hidden)]
    pub do_sample: Option<bool>,
    #[doc(hidden)]
    pub bias: Vec<(TokenId, f32)>,
    #[doc(hidden)]
    pub min_tokens: usize,
    /// How many of the likeliest tokens to report, if log-probabilities are wanted.
    #[doc(hidden)]
    pub top_logprobs: Option<usize>,
    #[doc(hidden)]
    pub prompt_logprobs: bool,
}

impl GenerateOptions {
    /// For one of several answers to a prompt. The first is the one that the seed gives alone.
    #[doc(hidden)]
    pub fn of_choice(&self, choice: usize) -> Self {
        let seed = self.seed.map(|seed| if choice == 0 { seed } else { draw(seed, choice as u64) });
        Self { seed, ..self.clone() }
    }

    #[doc(hidden)]
    pub fn sampling(&self, defaults: SamplingParams) -> SamplingParams {
        use std::hash::BuildHasher;

        let truncates = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let samples = truncates || self.do_sample == Some(true);
        let usual_temperature = if samples && defaults.temperature == 0.0 { 1.0 } else { defaults.temperature };
        SamplingParams {
            temperature: if self.do_sample == Some(false) {
                0.0
            } else {
                self.temperature.unwrap_or(usual_temperature)
            },
            top_k: self.top_k.unwrap_or(defaults.top_k),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            min_p: self.min_p.unwrap_or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            seed: self.seed.unwrap_or_else(|| std::hash::RandomState::new().hash_one(())),
        }
    }
}
