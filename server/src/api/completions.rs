//! `/v1/completions`.

use std::sync::Arc;

use axum::body::Body;
use halfbyte_core::TokenId;
use halfbyte_core::chat::{ChatRequest, Message, token_text};
use halfbyte_core::engine::Logprobs;
use halfbyte_core::text::TextOffsets;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::body::prepare;
use super::delivery::{Delivery, Events};
use super::endpoint::{Endpoint, Prepared};
use super::envelope::{Envelope, finish_reason};
use super::fields::Fields;
use super::lazy_json::LazyJson;
use super::options::{self, IGNORED_FIELDS, MAX_SEQUENCES, MAX_TOP_LOGPROBS, Manner, UNSUPPORTED_FIELDS};
use super::tools::take_format;
use super::vocabulary::refuse_overlong;
use crate::choices::SequenceOutput;
use crate::error::{ApiError, ApiResult, FieldNames};
use crate::presence::Presence;
use crate::record::Record;
use crate::state::AppState;

const NAMES: FieldNames = FieldNames { prompt: "prompt", ..FieldNames::CHAT };
const OBJECT: &str = "text_completion";
/// OpenAI's default.
const DEFAULT_MAX_TOKENS: usize = 16;
/// The prefix cache cannot serve a prompt that is scored, so each of its `n` sequences computes all of it.
const MAX_PROMPT_ENTRIES: usize = 4 << 20;

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Prompt {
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
    envelope: Envelope,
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
    fn read(record: Arc<Record>, mut fields: Fields, presence: &Presence) -> ApiResult<Prepared<Self>> {
        let state = &record.state;
        let mut request = ChatRequest::default();
        request.options = options::take(state, &mut fields)?;
        let Manner { delivery, with_usage, n } = Manner::take(&mut fields)?;
        let top_logprobs = fields.within("logprobs", 0..=MAX_TOP_LOGPROBS)?;
        let best_of = fields.within("best_of", n..=MAX_SEQUENCES)?.unwrap_or(n);
        if best_of > n && delivery != Delivery::Whole {
            return Err(fields.invalid("best_of", "cannot be streamed"));
        }
        let echo = fields.flag("echo")?;
        request.options.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
        request.options.top_logprobs = top_logprobs.or((best_of > n).then_some(0));
        request.options.prompt_logprobs = echo && top_logprobs.is_some();
        request.schema = take_format(&mut fields)?;
        let prompts = take_prompts(&mut fields, best_of)?;
        fields.only("add_special_tokens", &json!(true))?;
        fields.refuse(&["suffix", "continue_final_message"])?;
        fields.refuse(UNSUPPORTED_FIELDS)?;
        fields.finish(IGNORED_FIELDS);
        let (plan, grammar) = state.plan_reply(&request, None, NAMES)?;

        let options = &request.options;
        let mut jobs = Vec::new();
        let mut progress = Vec::new();
        let mut entries = 0;
        for prompt in prompts {
            presence.check()?;
            if let Prompt::Text(text) = &prompt {
                refuse_overlong(state, text).map_err(|problem| NAMES.refuse(problem))?;
            }
            let (text, tokens) = prompt.read(state)?;
            if options.prompt_logprobs {
                let entries_per_token = 2 + top_logprobs.unwrap_or(0);
                entries += best_of * tokens.len() * entries_per_token;
            }
            if entries > MAX_PROMPT_ENTRIES {
                return Err(ApiError::invalid(
                    "logprobs",
                    format_args!("would list over {MAX_PROMPT_ENTRIES} entries"),
                ));
            }
            let choices = options::jobs(state, &tokens.clone().into(), options, best_of);
            for mut job in choices.map_err(|problem| NAMES.refuse(problem))? {
                job.answer.continue_from(&tokens);
                job.answer.follow(&plan);
                jobs.push(job);
            }
            let echoed = options.prompt_logprobs.then_some(text.as_str());
            let offsets = TextOffsets::new(state.tokenizer(), &tokens, echoed, options.show_special_tokens);
            progress.extend(vec![ChoiceState { echo: echo.then_some((text, tokens)), offsets }; best_of]);
        }
        let envelope = Envelope::new(Arc::clone(&record), "cmpl", OBJECT, with_usage);
        let endpoint = Self { envelope, progress, with_logprobs: top_logprobs.is_some(), best_of, n };
        Ok(Prepared { endpoint, jobs, grammar, delivery, permits: Vec::new() })
    }
}

impl Endpoint for Completions {
    const FIELD_NAMES: FieldNames = NAMES;

    async fn prepare(record: &Arc<Record>, body: Body, presence: Presence) -> ApiResult<Prepared<Self>> {
        let for_envelope = Arc::clone(record);
        prepare(&record.state, body, move |_, fields| Self::read(for_envelope, fields, &presence)).await
    }

    fn events(&mut self, output: SequenceOutput) -> Events {
        let index = output.index;
        let echoes = self.progress[index].echo.is_some();
        let says_something = echoes || !output.deltas.is_empty() || !output.scored.is_empty();
        let choice = says_something.then(|| self.choice(output, index));
        self.envelope.chunks(choice)
    }

    fn close(&mut self) -> Events {
        self.envelope.close()
    }

    fn fail(&mut self, error: &ApiError) -> Events {
        Envelope::fail(error)
    }

    fn whole(mut self, mut outputs: Vec<SequenceOutput>) -> LazyJson {
        if self.best_of > self.n {
            for candidates in outputs.chunks_mut(self.best_of) {
                candidates.sort_by(|a, b| self.mean_logprob(b).total_cmp(&self.mean_logprob(a)));
            }
        }
        let mut choices = Vec::new();
        for (place, output) in outputs.into_iter().enumerate() {
            if place % self.best_of < self.n {
                choices.push(self.choice(output, choices.len()));
            }
        }
        self.envelope.whole(OBJECT, choices)
    }
}

/// The request's prompts, each of which is to run `n` times.
pub fn take_prompts(fields: &mut Fields, n: usize) -> ApiResult<Vec<Prompt>> {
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
    pub fn read(self, state: &AppState) -> ApiResult<(String, Vec<TokenId>)> {
        match self {
            Self::Text(text) => {
                state.check_length(&text).map_err(|problem| NAMES.refuse(problem))?;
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

    fn choice(&mut self, output: SequenceOutput, index: usize) -> LazyJson {
        let state = self.envelope.state();
        let finish_reason = finish_reason(output.finish());
        let progress = &mut self.progress[output.index];
        let (prompt, tokens) = progress.echo.take().unwrap_or_default();
        // Nothing comes before the first token, so it has no logprobs.
        let scored = tokens.first().map(|&first| (first, None)).into_iter();
        let scored = scored.chain(output.scored.into_iter().map(|(token, logprobs)| (token, Some(logprobs))));
        let logprobs = self.with_logprobs.then(|| logprobs_json(state, scored.collect(), &mut progress.offsets));
        let text = prompt + &Message::from_iter(output.deltas).content;
        LazyJson::object([
            ("index", json!(index).into()),
            ("text", Value::from(text).into()),
            ("logprobs", logprobs.unwrap_or_default()),
            ("finish_reason", finish_reason.into()),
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
    let text = move |token| token_text(state.tokenizer(), token).0;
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
