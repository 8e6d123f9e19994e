//! One request of the engine's, and its events as the `Update`s of `src/protocol.ts`.

use halfbyte_core::chat::{Answer, Delta, Finish, VectorShape, logprobs_entry};
use halfbyte_core::engine::{Engine, Event, RequestId};
use halfbyte_core::text::Tokenizer;
use halfbyte_core::{Result, TokenId};
use serde_json::{Value, json};

use crate::grammars::Guide;
use crate::question::explain;

pub enum Sequence {
    Answer(Box<Answer>, Option<Guide>),
    Embedding(VectorShape),
}

impl Sequence {
    /// Lets a sequence under a grammar sample what follows `token`, or its first token.
    pub fn guide(&self, engine: &mut Engine, id: RequestId, token: Option<TokenId>) -> Result<()> {
        if let Self::Answer(_, Some(guide)) = self {
            engine.guide(id, guide.next_mask(token)?);
        }
        Ok(())
    }

    /// The update for an event, if it has any news, and whether the sequence has ended.
    pub fn take(&mut self, event: Event, tokenizer: &Tokenizer) -> Result<(Option<Value>, bool)> {
        match (self, event) {
            (Self::Answer(answer, _), event) => {
                let update = advance(answer, event, tokenizer)?;
                Ok((update, answer.finish_reason.is_some()))
            }
            (Self::Embedding(shape), Event::Embedding(vector)) => {
                Ok((Some(json!({ "vector": shape.apply(vector) })), true))
            }
            (Self::Embedding(_), Event::Failed(error)) => Err(error),
            (Self::Embedding(_), _) => Ok((None, false)),
        }
    }
}

fn advance(answer: &mut Answer, event: Event, tokenizer: &Tokenizer) -> Result<Option<Value>> {
    let known = answer.token_ids.len();
    let deltas = answer.take(event).map_err(explain)?;
    if deltas.is_empty() && answer.token_ids.len() == known {
        return Ok(None);
    }
    let mut said = Vec::new();
    let mut logprobs = Vec::new();
    let mut finish_reason = None;
    for delta in deltas {
        match delta {
            Delta::Reasoning(text) => said.push(json!({ "reasoning": text })),
            Delta::Text(text) => said.push(json!({ "text": text })),
            Delta::Call(call) => said.push(json!({ "call": call })),
            Delta::Logprobs(scored) => {
                logprobs.extend(scored.iter().map(|(token, logprobs)| logprobs_entry(tokenizer, *token, logprobs)));
            }
            Delta::Done(Finish::ToolCalls) => finish_reason = Some("tool_calls"),
            Delta::Done(Finish::Length) => finish_reason = Some("length"),
            Delta::Done(_) => finish_reason = Some("stop"),
            _ => {}
        }
    }
    Ok(Some(json!({
        "deltas": said,
        "logprobs": logprobs,
        "tokens": answer.token_ids[known..],
        "cachedTokens": answer.cached_tokens,
        "reasoningTokens": answer.reasoning_tokens(),
        "finishReason": finish_reason,
    })))
}
