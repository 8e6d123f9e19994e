//! `/v1/encode`, as lmdeploy has it, and how single tokens are written.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use halfbyte::Message;
use halfbyte_core::TokenId;
use serde_json::json;

use super::body::prepare;
use super::fields::Fields;
use super::options::Texts;
use crate::error::ApiResult;
use crate::state::AppState;

const MAX_TEXTS: usize = 1024;

pub async fn encode(State(state): State<Arc<AppState>>, body: Body) -> ApiResult<Response> {
    let _permit = state.admit(1)?;
    prepare(&state, body, encode_all).await
}

fn encode_all(state: &AppState, mut fields: Fields) -> ApiResult<Response> {
    let as_chat = fields.flag("do_preprocess")?;
    let add_bos = fields.take("add_bos")? != Some(false);
    let input = fields.require("input")?;
    if matches!(&input, Texts::Many(texts) if texts.len() > MAX_TEXTS) {
        return Err(fields.invalid("input", format_args!("may have at most {MAX_TEXTS} texts")));
    }
    fields.finish(&["model"])?;
    let encode = |text: String| match (as_chat, add_bos) {
        (true, _) => {
            Ok(state.model.chat_prompt(&[Message::user(text)])?.token_ids().iter().copied().map(TokenId).collect())
        }
        (false, true) => state.tokenizer().encode_raw_prompt(&text),
        (false, false) => state.tokenizer().encode(&text),
    };
    let answer = match input {
        Texts::One(text) => encode(text).map(|ids| json!({ "input_ids": ids, "length": ids.len() }))?,
        Texts::Many(texts) => {
            let all = texts.into_iter().map(encode).collect::<Result<Vec<_>, _>>()?;
            json!({ "input_ids": all, "length": Vec::from_iter(all.iter().map(Vec::len)) })
        }
    };
    Ok(Json(answer).into_response())
}

/// A token's text and bytes. As in OpenAI's API, part of a character is `bytes:` and escapes, so no two share a text.
pub fn token_text(state: &AppState, token: TokenId) -> (String, Vec<u8>) {
    let Some((bytes, _)) = state.tokenizer().token_bytes(token) else {
        return (format!("token:{}", token.0), Vec::new());
    };
    let text = str::from_utf8(&bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), str::to_owned);
    (text, bytes)
}
