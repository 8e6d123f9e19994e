//! `/v1/chat/completions`.

use halfbyte_core::TokenId;
use halfbyte_core::engine::{FinishReason, Logprobs};
use halfbyte_core::text;
use serde::Serialize;
use serde_json::{Map, Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::fields::Fields;
use super::generate::Endpoint;
use super::options::{Delivery, IGNORED_FIELDS, MAX_TOP_LOGPROBS, Options};
use super::tools::Constraints;
use super::vocabulary::{Rendered, refuse_overlong, token_text};
use super::{images, messages};
use crate::choices::{Job, SequenceOutput};
use crate::error::{ApiError, ApiResult};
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

    fn prepare(state: &AppState, mut fields: Fields) -> ApiResult<(Self, Vec<Job>, Delivery)> {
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
        let (tiles, _tile_permits) = images::load(state, images)?;
        let prompt = state.model.prompter().encode(&prompt, tiles).map_err(about_messages)?;
        let jobs = options.jobs(state, "messages", &prompt)?;
        let progress =
            ChoiceState { reply: ReplyParser::new(thinking, constraints.has_tools()), calls: 0, sent_role: false };
        let chat =
            Self { progress: vec![progress; jobs.len()], with_logprobs: options.top_logprobs.is_some(), _tile_permits };
        Ok((chat, jobs, options.delivery))
    }

    fn render(state: &AppState, mut fields: Fields) -> ApiResult<impl Serialize> {
        let (prompt, ..) = prompt(state, &mut fields)?;
        Ok(Rendered { token_ids: state.tokenizer().encode(&prompt).map_err(about_messages)? })
    }

    fn deltas(&mut self, state: &AppState, output: SequenceOutput) -> Vec<Value> {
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
        let choice = |delta| json!({ "index": output.index, "delta": delta, "logprobs": null, "finish_reason": null });
        let mut choices = Vec::from_iter(deltas.into_iter().map(choice));
        if let Some(last) = choices.last_mut() {
            last["finish_reason"] = progress.finish_reason(output.finish_reason);
            if !output.scored.is_empty() {
                last["logprobs"] = logprobs_json(state, &output.scored);
            }
        }
        choices
    }

    fn choices(self, state: &AppState, outputs: Vec<SequenceOutput>) -> Vec<Value> {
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
            json!({
                "index": output.index,
                "message": message,
                "logprobs": self.with_logprobs.then(|| logprobs_json(state, &output.scored)),
                "finish_reason": progress.finish_reason(output.finish_reason),
            })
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

fn logprobs_json(state: &AppState, scored: &[(TokenId, Logprobs)]) -> Value {
    let entry = |token: TokenId, logprob: f32| {
        let (text, bytes) = token_text(state, token);
        json!({ "token": text, "logprob": logprob, "bytes": bytes })
    };
    let content = scored.iter().map(|(token, logprobs)| {
        let mut chosen = entry(*token, logprobs.actual);
        chosen["top_logprobs"] = logprobs.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
        chosen
    });
    json!({ "content": Value::from_iter(content), "refusal": null })
}
