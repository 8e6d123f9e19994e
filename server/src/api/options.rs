//! The fields that both kinds of completion take, and the sequences that they ask for.

use std::collections::BTreeMap;

use halfbyte::GenerateOptions;
use halfbyte_core::TokenId;
use halfbyte_core::engine::Prompt;
use halfbyte_core::random::draw;
use serde::Deserialize;
use serde_json::{Number, Value};

use super::fields::Fields;
use super::models::check_name;
use crate::choices::Job;
use crate::error::{ApiError, ApiResult};
use crate::grammar::Grammar;
use crate::state::AppState;

/// The most sequences in one request.
pub const MAX_SEQUENCES: usize = 128;
pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
const MAX_BIASES: usize = 1024;

/// Fields that change nothing for a local model.
pub const IGNORED_FIELDS: &[&str] = &[
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "session_id",
    "store",
    "user",
];

/// Fields that vllm-router adds to what a client sent, with the values that ask for what happens anyway.
const ROUTERS_DEFAULTS: [(&str, bool); 6] = [
    ("continue_final_message", false),
    ("include_reasoning", true),
    ("no_stop_trim", false),
    ("return_hidden_states", false),
    ("separate_reasoning", true),
    ("stream_reasoning", true),
];

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Texts {
    One(String),
    Many(Vec<String>),
}

impl From<Texts> for Vec<String> {
    fn from(texts: Texts) -> Self {
        match texts {
            Texts::One(text) => vec![text],
            Texts::Many(texts) => texts,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Whole,
    Stream { with_usage: bool },
}

pub struct Options {
    pub generate: GenerateOptions,
    pub delivery: Delivery,
    /// Sequences for each prompt.
    pub n: usize,
    /// How many of the likeliest tokens to report, if log-probabilities are wanted.
    pub top_logprobs: Option<usize>,
    pub prompt_logprobs: bool,
    pub grammar: Option<Grammar>,
    bias: Vec<(TokenId, f32)>,
    min_tokens: usize,
}

impl Options {
    pub fn take(state: &AppState, fields: &mut Fields) -> ApiResult<Self> {
        if let Some(name) = fields.take::<String>("model")? {
            check_name(state, &name)?;
        }
        let mut generate = GenerateOptions::default();
        generate.max_tokens = fields.take("max_tokens")?;
        generate.max_tokens = fields.take("max_completion_tokens")?.or(generate.max_tokens);
        generate.temperature = fields.within("temperature", 0.0..=1000.0)?;
        generate.top_p = fields.within("top_p", 0.0..=1.0)?;
        generate.min_p = fields.within("min_p", 0.0..=1.0)?;
        // vLLM's clients turn top-k off with -1.
        generate.top_k = fields.within("top_k", -1..=i32::MAX)?.map(|count| count.max(0) as usize);
        generate.repetition_penalty = fields.within("repetition_penalty", 0.001..=1000.0)?;
        generate.presence_penalty = fields.within("presence_penalty", -2.0..=2.0)?;
        generate.frequency_penalty = fields.within("frequency_penalty", -2.0..=2.0)?;
        generate.seed = fields.take("seed")?.map(seed).transpose()?;
        generate.stop = stop_strings(fields)?;
        generate.ignore_eos = fields.flag("ignore_eos")?;
        generate.show_special_tokens = fields.take("skip_special_tokens")? == Some(false);
        generate.show_stop_string = fields.flag("include_stop_str_in_output")?;
        for (name, default) in ROUTERS_DEFAULTS {
            fields.only(name, &default.into())?;
        }

        let mut with_usage = false;
        if let Some(mut options) = fields.child("stream_options")? {
            with_usage = options.flag("include_usage")?;
            options.finish(&["include_obfuscation", "continuous_usage_stats"])?;
        }
        Ok(Self {
            generate,
            delivery: if fields.flag("stream")? { Delivery::Stream { with_usage } } else { Delivery::Whole },
            n: fields.within("n", 1..=MAX_SEQUENCES)?.unwrap_or(1),
            top_logprobs: None,
            prompt_logprobs: false,
            grammar: None,
            bias: bias(state, fields)?,
            min_tokens: fields.take("min_new_tokens")?.or(fields.take("min_tokens")?).unwrap_or(0),
        })
    }

    /// The sequences for one prompt, which came from `field`.
    pub fn jobs(&self, state: &AppState, field: &str, prompt: &Prompt) -> ApiResult<Vec<Job>> {
        if self.grammar.is_some() && (self.generate.ignore_eos || self.min_tokens > 0) {
            let name = if self.generate.ignore_eos { "ignore_eos" } else { "min_new_tokens" };
            return Err(ApiError::invalid(name, "cannot go with a schema or a forced call, which must be able to end"));
        }
        let job = |choice: usize| {
            let mut options = self.generate.clone();
            // The first choice has the answer that the seed gives alone.
            options.seed = options.seed.map(|seed| if choice == 0 { seed } else { draw(seed, choice as u64) });
            let started = state.model.prompter().start(prompt.clone(), &options, state.model.summary());
            let (mut request, answer) =
                started.map_err(|error| match prompt.tokens.len() >= state.model.session_len() {
                    true => ApiError::too_long(field, error),
                    false => ApiError::from(error).about(field),
                })?;
            request.bias = self.bias.clone();
            request.min_tokens = self.min_tokens;
            request.logprobs = self.top_logprobs;
            request.guided = self.grammar.is_some();
            request.logits_from =
                self.top_logprobs.map(|_| if self.prompt_logprobs { 0 } else { prompt.tokens.len() - 1 });
            Ok(Job { request, answer, repeats_prompt: choice > 0 })
        };
        (0..self.n).map(job).collect()
    }
}

fn seed(number: Number) -> ApiResult<u64> {
    let bits = number.as_u64().or(number.as_i64().map(i64::cast_unsigned));
    bits.ok_or_else(|| ApiError::invalid("seed", "must be a whole number of at most 64 bits"))
}

fn stop_strings(fields: &mut Fields) -> ApiResult<Vec<String>> {
    let stops: Vec<String> = fields.take::<Texts>("stop")?.map(Vec::from).unwrap_or_default();
    if stops.len() > MAX_STOP_STRINGS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        return Err(
            fields.invalid("stop", format!("may have {MAX_STOP_STRINGS} strings of {MAX_STOP_BYTES} bytes each"))
        );
    }
    Ok(stops)
}

fn bias(state: &AppState, fields: &mut Fields) -> ApiResult<Vec<(TokenId, f32)>> {
    let given: BTreeMap<String, Value> = fields.take("logit_bias")?.unwrap_or_default();
    let vocabulary = state.tokenizer().vocabulary().min(state.model.summary().vocabulary);
    let entry = |(token, bias): (&String, &Value)| {
        let token = token.parse().map(TokenId).ok().filter(|token| token.index() < vocabulary);
        token.zip(bias.as_f64().filter(|bias| bias.abs() <= 100.0).map(|bias| bias as f32))
    };
    match given.iter().map(entry).collect() {
        Some(entries) if given.len() <= MAX_BIASES => Ok(entries),
        _ => {
            let wanted =
                format!("must map at most {MAX_BIASES} token ids below {vocabulary} to numbers from -100 to 100");
            Err(fields.invalid("logit_bias", wanted))
        }
    }
}
