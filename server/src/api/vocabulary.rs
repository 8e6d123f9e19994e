//! `/v1/encode`, as lmdeploy has it, and how tokens are counted and listed.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use halfbyte::Message;
use halfbyte::internal::encode_chat;
use halfbyte_core::TokenId;
use halfbyte_core::chat::{Problem, logprobs_entry};
use halfbyte_core::engine::Logprobs;
use serde::Serialize;

use super::body::prepare;
use super::fields::Fields;
use super::lazy_json::LazyJson;
use super::options::Texts;
use crate::error::ApiResult;
use crate::presence::Presence;
use crate::state::AppState;

const MAX_TEXTS: usize = 1024;
/// A prompt up to this size is tokenized whole, so that its refusal can give the exact count.
const MAX_UNCHECKED_BYTES: usize = 64 << 10;
/// Few texts average more bytes to a token, so a prompt that fits is seldom tokenized twice.
const MAX_USUAL_TOKEN_BYTES: usize = 6;

/// It is written straight from the ids, because a tree of JSON values takes 72 bytes for each.
#[derive(Serialize)]
struct Encoded<Ids, Length> {
    input_ids: Ids,
    length: Length,
}

pub async fn encode(
    State(state): State<Arc<AppState>>,
    Extension(presence): Extension<Presence>,
    body: Body,
) -> ApiResult<Response> {
    let _ticket = state.admission.enter().await?;
    prepare(&state, body, move |state, fields| encode_all(state, fields, &presence)).await
}

fn encode_all(state: &AppState, mut fields: Fields, presence: &Presence) -> ApiResult<Response> {
    let as_chat = fields.flag("do_preprocess")?;
    let add_bos = fields.take("add_bos")? != Some(false);
    let input = fields.require("input")?;
    if matches!(&input, Texts::Many(texts) if texts.len() > MAX_TEXTS) {
        return Err(fields.invalid("input", format_args!("may have at most {MAX_TEXTS} texts")));
    }
    fields.finish(&["model"]);
    let encode = |text: String| match (as_chat, add_bos) {
        (true, _) => encode_chat(state.model.prompter(), &[Message::user(text)]).map(|prompt| prompt.tokens),
        (false, true) => state.tokenizer().encode_raw_prompt(&text),
        (false, false) => state.tokenizer().encode(&text),
    };
    let encode = |text| presence.check().and_then(|()| Ok(encode(text)?));
    Ok(match input {
        Texts::One(text) => {
            let input_ids = encode(text)?;
            Json(Encoded { length: input_ids.len(), input_ids }).into_response()
        }
        Texts::Many(texts) => {
            let input_ids = texts.into_iter().map(encode).collect::<Result<Vec<_>, _>>()?;
            Json(Encoded { length: Vec::from_iter(input_ids.iter().map(Vec::len)), input_ids }).into_response()
        }
    })
}

/// Refuses a prompt that is far past the context, after tokenizing only as much of it as would fit.
pub fn refuse_overlong(state: &AppState, text: &str) -> Result<(), Problem> {
    let context = state.model.session_len();
    let is_suspect = text.len() > MAX_UNCHECKED_BYTES.max(context * MAX_USUAL_TOKEN_BYTES);
    if is_suspect && state.tokenizer().has_more_tokens(text, context)? {
        return Err(Problem::ContextFull { tokens: format!("over {context} tokens"), context });
    }
    Ok(())
}

/// Each token with its log-probability and the likeliest others, as chats and responses list them.
pub fn logprobs_list(state: &Arc<AppState>, scored: Vec<(TokenId, Logprobs)>) -> LazyJson {
    let state = Arc::clone(state);
    LazyJson::list(scored.into_iter().map(move |(token, logprobs)| logprobs_entry(state.tokenizer(), token, &logprobs)))
}
