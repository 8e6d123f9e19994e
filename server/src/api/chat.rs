//! `/v1/chat/completions`.

use halfbyte_core::TokenId;
use halfbyte_core::engine::{FinishReason, Logprobs};
use halfbyte_core::text;
use serde_json::{Map, Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::fields::Fields;
use super::generate::Endpoint;
use super::options::{Delivery, HARMLESS, MAX_TOP_LOGPROBS, Options};
use super::tools::Demands;
use super::vocabulary::spell;
use super::{images, messages};
use crate::choices::{Job, Piece};
use crate::error::{ApiError, ApiResult};
use crate::record::random_id;
use crate::reply::{Part, Reply};
use crate::served::Served;

pub struct Chat {
    cos_sin: Vec<Turn>,
    with_logprobs: bool,
    _tile_room: Vec<OwnedSemaphorePermit>,
}

/// One choice's progress.
#[derive(Clone)]
struct Turn {
    reply: Reply,
    calls: usize,
    announced: bool,
}

impl Endpoint for Chat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn prepare(served: &Served, mut fields: Fields) -> ApiResult<(Self, Vec<Job>, Delivery)> {
        let mut options = Options::take(served, &mut fields)?;
        options.top_logprobs = match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?) {
            (false, Some(1..)) => return Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
            (wanted, count) => wanted.then_some(count.unwrap_or(0)),
        };
        let (prompt, images, demands) = prompt(served, &mut fields)?;
        fields.only("modalities", &json!(["text"]))?;
        fields.only("verbosity", &json!("medium"))?;
        fields.finish(HARMLESS)?;

        let thinking = served.format.thinking_after(&prompt);
        options.grammar = demands.grammar(served, thinking)?;
        let (tiles, _tile_room) = images::load(served, images)?;
        let jobs = options.jobs(
            served,
            "messages",
            &served.model.prompter().encode(&prompt, tiles).map_err(about_messages)?,
        )?;
        let turn = Turn { reply: Reply::new(thinking, demands.has_tools()), calls: 0, announced: false };
        Ok((
            Self { cos_sin: vec![turn; jobs.len()], with_logprobs: options.top_logprobs.is_some(), _tile_room },
            jobs,
            options.delivery,
        ))
    }

    fn render(served: &Served, mut fields: Fields) -> ApiResult<Value> {
        let (prompt, ..) = prompt(served, &mut fields)?;
        Ok(json!({ "token_ids": served.tokenizer().encode(&prompt).map_err(about_messages)? }))
    }

    fn deltas(&mut self, served: &Served, piece: Piece) -> Vec<Value> {
        let turn = &mut self.cos_sin[piece.index];
        let mut deltas = Vec::new();
        if !std::mem::replace(&mut turn.announced, true) {
            deltas.push(json!({ "role": "assistant", "content": "" }));
        }
        for part in turn.reply.push(&piece.text, piece.finish_reason.is_some()) {
            deltas.push(match part {
                Part::Reasoning(text) => json!({ "reasoning_content": text }),
                Part::Content(text) => json!({ "content": text }),
                Part::Call { name, arguments } => {
                    let mut call = turn.call(&name, &arguments);
                    call["index"] = (turn.calls - 1).into();
                    json!({ "tool_calls": [call] })
                }
            });
        }
        if piece.finish_reason.is_some() || deltas.is_empty() && !piece.scored.is_empty() {
            deltas.push(json!({}));
        }
        let choice = |delta| json!({ "index": piece.index, "delta": delta, "logprobs": null, "finish_reason": null });
        let mut choices = Vec::from_iter(deltas.into_iter().map(choice));
        if let Some(last) = choices.last_mut() {
            last["finish_reason"] = turn.finish_reason(piece.finish_reason);
            if !piece.scored.is_empty() {
                last["logprobs"] = logprobs(served, &piece.scored);
            }
        }
        choices
    }

    fn choices(self, served: &Served, wholes: Vec<Piece>) -> Vec<Value> {
        let choices = self.cos_sin.into_iter().zip(wholes).map(|(mut turn, whole)| {
            let (mut reasoning, mut content, mut calls) = (String::new(), String::new(), Vec::new());
            for part in turn.reply.push(&whole.text, true) {
                match part {
                    Part::Reasoning(text) => reasoning += &text,
                    Part::Content(text) => content += &text,
                    Part::Call { name, arguments } => calls.push(turn.call(&name, &arguments)),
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
                "index": whole.index,
                "message": message,
                "logprobs": self.with_logprobs.then(|| logprobs(served, &whole.scored)),
                "finish_reason": turn.finish_reason(whole.finish_reason),
            })
        });
        choices.collect()
    }
}

impl Turn {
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
fn prompt(served: &Served, fields: &mut Fields) -> ApiResult<(String, Vec<images::Named>, Demands)> {
    let ((messages, images), demands) = (messages::take(served, fields)?, Demands::take_with_tools(served, fields)?);
    let variables = variables(fields)?;
    let (tools, now) = (demands.has_tools().then_some(&demands.offered[..]), chrono::Local::now().naive_local());
    let chat = text::Chat { messages: &messages, tools, variables: Some(&variables), now };
    let prompt = served.model.prompter().render(&chat).map_err(about_messages)?;
    served.check_length("messages", &prompt)?;
    Ok((prompt, images, demands))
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

fn logprobs(served: &Served, scored: &[(TokenId, Logprobs)]) -> Value {
    let entry = |token: TokenId, logprob: f32| {
        let (text, bytes) = spell(served, token);
        json!({ "token": text, "logprob": logprob, "bytes": bytes })
    };
    let content = scored.iter().map(|(token, odds)| {
        let mut chosen = entry(*token, odds.actual);
        chosen["top_logprobs"] = odds.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
        chosen
    });
    json!({ "content": Value::from_iter(content), "refusal": null })
}
