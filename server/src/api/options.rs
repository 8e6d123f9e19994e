//! The fields that say how to generate, and the sequences that they ask for.

use std::collections::BTreeMap;

use halfbyte::GenerateOptions;
use halfbyte_core::TokenId;
use halfbyte_core::chat::Problem;
use halfbyte_core::engine::Prompt;
use serde::Deserialize;
use serde_json::{Number, Value};

use super::delivery::Delivery;
use super::fields::Fields;
use super::models::take_name;
use crate::choices::Job;
use crate::error::{ApiError, ApiResult};
use crate::state::AppState;

/// The most sequences in one request.
pub const MAX_SEQUENCES: usize = 128;
pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
const MAX_STOP_TOKENS: usize = 1024;
const MAX_BIASES: usize = 1024;

/// Fields that change nothing for a local model.
pub const IGNORED_FIELDS: &[&str] = &[
    "kwargs",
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

/// The fields of vLLM, lmdeploy, SGLang and llama.cpp that would change the answer, and that we cannot honour.
pub const UNSUPPORTED_FIELDS: &[&str] = &[
    "allowed_token_ids",
    "bad_words",
    "cache_salt",
    "ebnf",
    "grammar",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "json_schema",
    "logits_processors",
    "lora_path",
    "mm_processor_kwargs",
    "prompt_embeds",
    "prompt_logprobs",
    "regex",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "structural_tag",
    "structured_outputs",
    "truncate_prompt_tokens",
    "use_beam_search",
];

/// Fields that vllm-router adds to what a client sent, with the values that ask for what happens anyway.
const ROUTERS_DEFAULTS: [(&str, bool); 5] = [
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

/// How a completion of either kind is to be answered.
pub struct Manner {
    pub delivery: Delivery,
    pub with_usage: bool,
    /// Sequences for each prompt.
    pub n: usize,
}

impl Manner {
    pub fn take(fields: &mut Fields) -> ApiResult<Self> {
        for (name, default) in ROUTERS_DEFAULTS {
            fields.only(name, &default.into())?;
        }
        let mut with_usage = false;
        if let Some(mut options) = fields.child("stream_options")? {
            with_usage = options.flag("include_usage")?;
            options.finish(&["include_obfuscation", "continuous_usage_stats"]);
        }
        let delivery = if fields.flag("stream")? { Delivery::Stream } else { Delivery::Whole };
        Ok(Self { delivery, with_usage, n: fields.within("n", 1..=MAX_SEQUENCES)?.unwrap_or(1) })
    }
}

/// Takes `model`, and the fields of sampling and stopping. A `max_tokens` of -1 is `usize::MAX`.
pub fn take(state: &AppState, fields: &mut Fields) -> ApiResult<GenerateOptions> {
    let mut options = GenerateOptions::default();
    options.adapter = take_name(state, fields)?;
    options.max_tokens = token_limit(fields, "max_tokens")?;
    options.max_tokens = token_limit(fields, "max_completion_tokens")?.or(options.max_tokens);
    options.min_tokens = fields.take("min_new_tokens")?.or(fields.take("min_tokens")?).unwrap_or(0);
    options.do_sample = fields.take("do_sample")?;
    options.temperature = fields.within("temperature", 0.0..=1000.0)?;
    options.top_p = fields.within("top_p", 0.0..=1.0)?;
    options.min_p = fields.within("min_p", 0.0..=1.0)?;
    // vLLM's clients turn top-k off with -1.
    options.top_k = fields.within("top_k", -1..=i32::MAX)?.map(|count| count.max(0) as usize);
    options.repetition_penalty = fields.within("repetition_penalty", 0.001..=1000.0)?;
    options.presence_penalty = fields.within("presence_penalty", -2.0..=2.0)?;
    options.frequency_penalty = fields.within("frequency_penalty", -2.0..=2.0)?;
    options.bias = bias(state, fields)?;
    options.seed = fields.take("seed")?.map(seed).transpose()?;
    options.stop = stop_strings(fields, "stop")?;
    options.stop_token_ids = fields.take("stop_token_ids")?.unwrap_or_default();
    if options.stop_token_ids.len() > MAX_STOP_TOKENS {
        return Err(fields.invalid("stop_token_ids", format_args!("may have at most {MAX_STOP_TOKENS}")));
    }
    options.ignore_eos = fields.flag("ignore_eos")?;
    options.show_special_tokens = fields.take("skip_special_tokens")? == Some(false);
    options.space_special_tokens = fields.flag("spaces_between_special_tokens")?;
    options.show_stop_string = fields.flag("include_stop_str_in_output")?;
    Ok(options)
}

/// The `n` sequences of one prompt.
pub fn jobs(state: &AppState, prompt: &Prompt, options: &GenerateOptions, n: usize) -> Result<Vec<Job>, Problem> {
    let job = |choice: usize| {
        let mut options = options.of_choice(choice);
        options.max_tokens = options.max_tokens.into_iter().chain(state.settings.max_tokens).min();
        let (request, answer) = state.model.prompter().start(prompt.clone(), &options, state.model.summary())?;
        Ok(Job { request, answer, repeats_prompt: choice > 0 })
    };
    (0..n).map(job).collect()
}

fn token_limit(fields: &mut Fields, name: &str) -> ApiResult<Option<usize>> {
    fields.value(name).map(|value| if value == -1 { Ok(usize::MAX) } else { fields.parse(name, value) }).transpose()
}

fn seed(number: Number) -> ApiResult<u64> {
    let bits = number.as_u64().or(number.as_i64().map(i64::cast_unsigned));
    bits.ok_or_else(|| ApiError::invalid("seed", "must be a whole number of at most 64 bits"))
}

pub fn stop_strings(fields: &mut Fields, name: &str) -> ApiResult<Vec<String>> {
    let stops: Vec<String> = fields.take::<Texts>(name)?.map(Vec::from).unwrap_or_default();
    if stops.len() > MAX_STOP_STRINGS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        return Err(fields.invalid(name, format!("may have {MAX_STOP_STRINGS} strings of {MAX_STOP_BYTES} bytes each")));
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
