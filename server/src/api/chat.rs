//! `/v1/chat/completions`.

use std::sync::Arc;

use axum::body::Body;
use halfbyte_core::TokenId;
use halfbyte_core::engine::{FinishReason, Logprobs};
use halfbyte_core::text;
use serde::Serialize;
use serde_json::{Map, Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::endpoint::{Endpoint, Prepared};
use super::fields::Fields;
use super::lazy_json::LazyJson;
use super::options::{IGNORED_FIELDS, MAX_TOP_LOGPROBS, Options};
use super::tools::Constraints;
use super::vocabulary::{Rendered, refuse_overlong, token_text};
use super::{body, images, messages};
use crate::choices::SequenceOutput;
use crate::error::{ApiError, ApiResult};
use crate::presence::Presence;
use crate::record::random_id;
use crate::reply::{Part, ReplyParser};
use crate::state::AppState;

pub struct Chat {
    progress: Vec<ChoiceState>,
    with_logprobs: bool,
    _tile_permits: Vec<OwnedSemaphorePermit>,
}

/// One choice's progress.
#[derive(Clone)]
struct ChoiceState {
    reply: ReplyParser,
    calls: usize,
    sent_role: bool,
}

impl Endpoint for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    async fn prepare(state: &Arc<AppState>, body: Body, presence: Presence) -> ApiResult<Prepared<Self>> {
        let (bytes, _body_permit) = body::receive(state, body).await?;
        let Reading { options, prompt, images, reply } = body::parse(state, bytes, read).await?;
        let (tiles, _tile_permits) = images::load(state, images, &presence).await?;
        let prompt_bytes = prompt.len();
        let tokenize = move |state: &AppState| {
            let prompt = state.model.prompter().encode(&prompt, tiles).map_err(about_messages)?;
            let jobs = options.jobs(state, "messages", &prompt)?;
            let progress = vec![ChoiceState { reply, calls: 0, sent_role: false }; jobs.len()];
            let endpoint = Self { progress, with_logprobs: options.top_logprobs.is_some(), _tile_permits };
            Ok(Prepared { endpoint, jobs, options })
        };
        state.compute(prompt_bytes, tokenize).await
    }

    fn render(state: &AppState, mut fields: Fields, _: &Presence) -> ApiResult<impl Serialize> {
        let (prompt, ..) = prompt(state, &mut fields)?;
        Ok(Rendered { token_ids: state.tokenizer().encode(&prompt).map_err(about_messages)? })
    }

    fn deltas(&mut self, state: &Arc<AppState>, output: SequenceOutput) -> Vec<LazyJson> {
        let progress = &mut self.progress[output.index];
        let mut deltas = Vec::new();
        if !progress.sent_role {
            progress.sent_role = true;
            deltas.push(json!({ "role": "assistant", "content": "" }));
        }
        for part in progress.reply.push(&output.text, output.finish_reason.is_some()) {
            deltas.push(match part {
                Part::Reasoning(text) => json!({ "reasoning_content": text }),
                Part::Content(text) => json!({ "content": text }),
                Part::Call { name, arguments } => {
                    let mut call = progress.call(&name, &arguments);
                    call["index"] = (progress.calls - 1).into();
                    json!({ "tool_calls": [call] })
                }
            });
        }
        // The finish reason has a chunk of its own, and logprobs need one to go in.
        let has_only_logprobs = deltas.is_empty() && !output.scored.is_empty();
        if output.finish_reason.is_some() || has_only_logprobs {
            deltas.push(json!({}));
        }
        let Some(last_delta) = deltas.pop() else { return Vec::new() };
        let logprobs = (!output.scored.is_empty()).then(|| logprobs_json(state, output.scored));
        let last = choice(output.index, ("delta", last_delta), logprobs, progress.finish_reason(output.finish_reason));
        let earlier = deltas.into_iter().map(|delta| choice(output.index, ("delta", delta), None, Value::Null));
        earlier.chain([last]).collect()
    }

    fn choices(self, state: &Arc<AppState>, outputs: Vec<SequenceOutput>) -> Vec<LazyJson> {
        let choices = self.progress.into_iter().zip(outputs).map(|(mut progress, output)| {
            let mut reasoning = String::new();
            let mut content = String::new();
            let mut calls = Vec::new();
            for part in progress.reply.push(&output.text, true) {
                match part {
                    Part::Reasoning(text) => reasoning += &text,
                    Part::Content(text) => content += &text,
                    Part::Call { name, arguments } => calls.push(progress.call(&name, &arguments)),
                }
            }
            let content = (calls.is_empty() || !content.is_empty()).then_some(content);
            let mut message = json!({ "role": "assistant", "content": content, "refusal": null });
            if !reasoning.is_empty() {
                message["reasoning_content"] = reasoning.into();
            }
            if !calls.is_empty() {
                message["tool_calls"] = calls.into();
            }
            let logprobs = self.with_logprobs.then(|| logprobs_json(state, output.scored));
            choice(output.index, ("message", message), logprobs, progress.finish_reason(output.finish_reason))
        });
        choices.collect()
    }
}

impl ChoiceState {
    fn call(&mut self, name: &str, arguments: &str) -> Value {
        self.calls += 1;
        let function = json!({ "name": name, "arguments": arguments });
        json!({ "id": format!("call_{}", random_id()), "type": "function", "function": function })
    }

    fn finish_reason(&self, reason: Option<FinishReason>) -> Value {
        if reason == Some(FinishReason::Stop) && self.calls > 0 { "tool_calls".into() } else { json!(reason) }
    }
}

/// A request whose fields are checked, before its images are loaded and its prompt is tokenized.
struct Reading {
    options: Options,
    prompt: String,
    images: Vec<images::ImageSource>,
    reply: ReplyParser,
}

fn read(state: &AppState, mut fields: Fields) -> ApiResult<Reading> {
    let mut options = Options::take(state, &mut fields)?;
    options.top_logprobs = match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?) {
        (false, Some(1..)) => return Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
        (wanted, count) => wanted.then_some(count.unwrap_or(0)),
    };
    let (prompt, images, constraints) = prompt(state, &mut fields)?;
    fields.only("modalities", &json!(["text"]))?;
    fields.only("verbosity", &json!("medium"))?;
    fields.finish(IGNORED_FIELDS)?;

    // An image's placeholder may have more tokens than the image.
    if images.is_empty() {
        refuse_overlong(state, "messages", &prompt)?;
    }
    let thinking = state.format.thinking_after(&prompt);
    options.grammar = constraints.grammar(state, thinking)?;
    Ok(Reading { options, prompt, images, reply: ReplyParser::new(thinking, constraints.has_tools()) })
}

/// The chat in the model's format, the images that it marks, and what the answer must be like.
fn prompt(state: &AppState, fields: &mut Fields) -> ApiResult<(String, Vec<images::ImageSource>, Constraints)> {
    let (messages, images) = messages::take(state, fields)?;
    let constraints = Constraints::take_with_tools(state, fields)?;
    let variables = variables(fields)?;
    let tools = constraints.has_tools().then_some(&constraints.offered[..]);
    let now = chrono::Local::now().naive_local();
    let chat = text::Chat { messages: &messages, tools, variables: Some(&variables), now };
    let prompt = state.model.prompter().render(&chat).map_err(about_messages)?;
    state.check_length("messages", &prompt)?;
    Ok((prompt, images, constraints))
}

fn about_messages(error: halfbyte::Error) -> ApiError {
    ApiError::from(error).about("messages")
}

/// The template's variables, with the two other ways of turning thinking off.
fn variables(fields: &mut Fields) -> ApiResult<Map<String, Value>> {
    let mut variables: Map<String, Value> = fields.take("chat_template_kwargs")?.unwrap_or_default();
    let no_effort = match fields.take::<String>("reasoning_effort")?.as_deref() {
        None => None,
        Some("none") => Some(false),
        Some(_) => return Err(fields.invalid("reasoning_effort", "is supported only as \"none\"")),
    };
    if let Some(thinks) = fields.take::<bool>("enable_thinking")?.or(no_effort) {
        variables.entry("enable_thinking").or_insert(thinks.into());
    }
    Ok(variables)
}

/// `words` is a message or a delta, with its field's name.
fn choice(index: usize, words: (&'static str, Value), logprobs: Option<LazyJson>, finish_reason: Value) -> LazyJson {
    LazyJson::object([
        ("index", json!(index).into()),
        (words.0, words.1.into()),
        ("logprobs", logprobs.unwrap_or_default()),
        ("finish_reason", finish_reason.into()),
    ])
}

fn logprobs_json(state: &Arc<AppState>, scored: Vec<(TokenId, Logprobs)>) -> LazyJson {
    let state = Arc::clone(state);
    let content = scored.into_iter().map(move |(token, logprobs)| {
        let entry = |token: TokenId, logprob: f32| {
            let (text, bytes) = token_text(&state, token);
            json!({ "token": text, "logprob": logprob, "bytes": bytes })
        };
        let mut chosen = entry(token, logprobs.actual);
        chosen["top_logprobs"] = logprobs.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
        chosen
    });
    LazyJson::object([("content", LazyJson::list(content)), ("refusal", Value::Null.into())])
}
