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
use crate::served::Served;

const MAX_TEXTS: usize = 1024;

pub async fn encode(State(served): State<Arc<Served>>, body: Body) -> ApiResult<Response> {
    let _seat = served.seats(1)?;
    prepare(&served, body, encode_all).await
}

fn encode_all(served: &Served, mut fields: Fields) -> ApiResult<Response> {
    let (as_chat, add_bos) = (fields.flag("do_preprocess")?, fields.take("add_bos")? != Some(false));
    let input = fields.require("input")?;
    if matches!(&input, Texts::Many(texts) if texts.len() > MAX_TEXTS) {
        return Err(fields.invalid("input", format_args!("may have at most {MAX_TEXTS} texts")));
    }
    fields.finish(&["model"])?;
    let encode = |text: String| match (as_chat, add_bos) {
        (true, _) => {
            Ok(served.model.chat_prompt(&[Message::user(text)])?.token_ids().iter().copied().map(TokenId).collect())
        }
        (false, true) => served.tokenizer().encode_raw_prompt(&text),
        (false, false) => served.tokenizer().encode(&text),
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
pub fn spell(served: &Served, token: TokenId) -> (String, Vec<u8>) {
    let Some((bytes, _)) = served.tokenizer().token_bytes(token) else {
        return (format!("token:{}", token.0), Vec::new());
    };
    let text = str::from_utf8(&bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), str::to_owned);
    (text, bytes)
}
