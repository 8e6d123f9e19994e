//! `/v1/completions`.

use std::sync::Arc;

use axum::body::Body;
use halfbyte_core::TokenId;
use halfbyte_core::engine::Logprobs;
use halfbyte_core::text::TextOffsets;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::body::prepare;
use super::endpoint::{Endpoint, Prepared};
use super::fields::Fields;
use super::lazy_json::LazyJson;
use super::options::{Delivery, IGNORED_FIELDS, MAX_SEQUENCES, MAX_TOP_LOGPROBS, Options};
use super::tools::Constraints;
use super::vocabulary::{Rendered, refuse_overlong, token_text};
use crate::choices::SequenceOutput;
use crate::error::{ApiError, ApiResult};
use crate::format::Thinking;
use crate::presence::Presence;
use crate::state::AppState;

/// OpenAI's default.
const DEFAULT_MAX_TOKENS: usize = 16;
/// The prefix cache cannot serve a prompt that is scored, so each of its `n` sequences computes all of it.
const MAX_PROMPT_ENTRIES: usize = 4 << 20;

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Tokens(Vec<TokenId>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    One(Prompt),
    Many(Vec<Prompt>),
}

pub struct Completions {
    progress: Vec<ChoiceState>,
    with_logprobs: bool,
    /// For each prompt: how many sequences run, and how many of them are returned.
    best_of: usize,
    n: usize,
}

/// One sequence's progress.
#[derive(Clone, Default)]
struct ChoiceState {
    /// The prompt's text and its tokens, until they have been sent.
    echo: Option<(String, Vec<TokenId>)>,
    offsets: TextOffsets,
}

impl Completions {
    fn read(state: &AppState, mut fields: Fields, presence: &Presence) -> ApiResult<Prepared<Self>> {
        let mut options = Options::take(state, &mut fields)?;
        options.generate.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
        let n = options.n;
        let top_logprobs = fields.within("logprobs", 0..=MAX_TOP_LOGPROBS)?;
        options.n = fields.within("best_of", n..=MAX_SEQUENCES)?.unwrap_or(n);
        if options.n > n && options.delivery != Delivery::Whole {
            return Err(fields.invalid("best_of", "cannot be streamed"));
        }
        let echo = fields.flag("echo")?;
        options.top_logprobs = top_logprobs.or((options.n > n).then_some(0));
        options.prompt_logprobs = echo && top_logprobs.is_some();
        options.grammar = Constraints::take_format(&mut fields)?.grammar(state, Thinking::Off)?;
        let prompts = prompts(&mut fields, options.n)?;
        fields.only("suffix", &json!(""))?;
        fields.finish(IGNORED_FIELDS)?;

        let mut jobs = Vec::new();
        let mut progress = Vec::new();
        let mut entries = 0;
        for prompt in prompts {
            presence.check()?;
            if let Prompt::Text(text) = &prompt {
                refuse_overlong(state, "prompt", text)?;
            }
            let (text, tokens) = prompt.read(state)?;
            if options.prompt_logprobs {
                let entries_per_token = 2 + top_logprobs.unwrap_or(0);
                entries += options.n * tokens.len() * entries_per_token;
            }
            if entries > MAX_PROMPT_ENTRIES {
                return Err(ApiError::invalid(
                    "logprobs",
                    format_args!("would list over {MAX_PROMPT_ENTRIES} entries"),
                ));
            }
            let mut choices = options.jobs(state, "prompt", &tokens.clone().into())?;
            choices.iter_mut().for_each(|job| job.answer.continue_from(&tokens));
            jobs.extend(choices);
            let echoed = options.prompt_logprobs.then_some(text.as_str());
            let offsets = TextOffsets::new(state.tokenizer(), &tokens, echoed, options.generate.show_special_tokens);
            progress.extend(vec![ChoiceState { echo: echo.then_some((text, tokens)), offsets }; options.n]);
        }
        let endpoint = Self { progress, with_logprobs: top_logprobs.is_some(), best_of: options.n, n };
        Ok(Prepared { endpoint, jobs, options })
    }
}

impl Endpoint for Completions {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;

    async fn prepare(state: &Arc<AppState>, body: Body, presence: Presence) -> ApiResult<Prepared<Self>> {
        prepare(state, body, move |state, fields| Self::read(state, fields, &presence)).await
    }

    fn render(state: &AppState, mut fields: Fields, presence: &Presence) -> ApiResult<impl Serialize> {
        let render = |prompt: Prompt| {
            presence.check()?;
            Ok(Rendered { token_ids: prompt.read(state)?.1 })
        };
        prompts(&mut fields, 1)?.into_iter().map(render).collect::<ApiResult<Vec<_>>>()
    }

    fn deltas(&mut self, state: &Arc<AppState>, output: SequenceOutput) -> Vec<LazyJson> {
        let index = output.index;
        let echoes = self.progress[index].echo.is_some();
        let says_something =
            echoes || !output.text.is_empty() || !output.scored.is_empty() || output.finish_reason.is_some();
        Vec::from_iter(says_something.then(|| self.choice(state, output, index)))
    }

    fn choices(mut self, state: &Arc<AppState>, mut outputs: Vec<SequenceOutput>) -> Vec<LazyJson> {
        if self.best_of > self.n {
            for candidates in outputs.chunks_mut(self.best_of) {
                candidates.sort_by(|a, b| self.mean_logprob(b).total_cmp(&self.mean_logprob(a)));
            }
        }
        let mut choices = Vec::new();
        for (place, output) in outputs.into_iter().enumerate() {
            if place % self.best_of < self.n {
                choices.push(self.choice(state, output, choices.len()));
            }
        }
        choices
    }
}

/// The request's prompts, each of which is to run `n` times.
fn prompts(fields: &mut Fields, n: usize) -> ApiResult<Vec<Prompt>> {
    let prompts = match fields.require("prompt")? {
        Prompts::One(prompt) => vec![prompt],
        Prompts::Many(prompts) => prompts,
    };
    if prompts.len() * n > MAX_SEQUENCES {
        return Err(fields.invalid("prompt", format_args!("times `n` may ask for at most {MAX_SEQUENCES} sequences")));
    }
    Ok(prompts)
}

impl Prompt {
    fn read(self, state: &AppState) -> ApiResult<(String, Vec<TokenId>)> {
        match self {
            Self::Text(text) => {
                state.check_length("prompt", &text)?;
                let tokens = state.tokenizer().encode_raw_prompt(&text)?;
                Ok((text, tokens))
            }
            // A prompt that is too long is refused next, so it need not be decoded.
            Self::Tokens(tokens) if tokens.len() > state.model.session_len() => Ok((String::new(), tokens)),
            Self::Tokens(tokens) => Ok((state.tokenizer().decode_prompt(&tokens), tokens)),
        }
    }
}

impl Completions {
    /// What `best_of` ranks a sequence by. An echoed prompt does not count.
    fn mean_logprob(&self, output: &SequenceOutput) -> f32 {
        let scored_prompt_tokens = match &self.progress[output.index].echo {
            Some((_, tokens)) if self.with_logprobs => tokens.len() - 1,
            _ => 0,
        };
        let answer = &output.scored[scored_prompt_tokens..];
        answer.iter().map(|(_, logprobs)| logprobs.actual).sum::<f32>() / answer.len().max(1) as f32
    }

    fn choice(&mut self, state: &Arc<AppState>, output: SequenceOutput, index: usize) -> LazyJson {
        let progress = &mut self.progress[output.index];
        let (prompt, tokens) = progress.echo.take().unwrap_or_default();
        // Nothing comes before the first token, so it has no logprobs.
        let scored = tokens.first().map(|&first| (first, None)).into_iter();
        let scored = scored.chain(output.scored.into_iter().map(|(token, logprobs)| (token, Some(logprobs))));
        let logprobs = self.with_logprobs.then(|| logprobs_json(state, scored.collect(), &mut progress.offsets));
        let text = prompt + &output.text;
        LazyJson::object([
            ("index", json!(index).into()),
            ("text", Value::from(text).into()),
            ("logprobs", logprobs.unwrap_or_default()),
            ("finish_reason", json!(output.finish_reason).into()),
        ])
    }
}

fn logprobs_json(
    state: &Arc<AppState>,
    scored: Vec<(TokenId, Option<Logprobs>)>,
    text_offsets: &mut TextOffsets,
) -> LazyJson {
    let mut tokens = Vec::new();
    let mut token_logprobs = Vec::new();
    let mut offsets = Vec::new();
    for (token, logprobs) in &scored {
        offsets.push(text_offsets.next(state.tokenizer(), *token));
        tokens.push(*token);
        token_logprobs.push(logprobs.as_ref().map(|logprobs| logprobs.actual));
    }
    let state = Arc::clone(state);
    let text = move |token| token_text(&state, token).0;
    let texts = tokens.into_iter().map(text.clone());
    let top_logprobs = scored.into_iter().map(move |(token, logprobs)| {
        // As OpenAI's does, the list always has the actual token.
        let listed = logprobs.map(|Logprobs { actual, top }| top.into_iter().chain([(token, actual)]));
        Value::from(listed.map(|all| Map::from_iter(all.map(|(token, logprob)| (text(token), logprob.into())))))
    });
    LazyJson::object([
        ("tokens", LazyJson::list(texts.map(Value::from))),
        ("token_logprobs", LazyJson::list(token_logprobs.into_iter().map(Value::from))),
        ("top_logprobs", LazyJson::list(top_logprobs)),
        ("text_offset", LazyJson::list(offsets.into_iter().map(Value::from))),
    ])
}
