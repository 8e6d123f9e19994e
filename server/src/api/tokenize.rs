//! `/tokenize` and `/detokenize`, as vLLM has them.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use halfbyte_core::TokenId;
use halfbyte_core::engine::Prompt;
use serde::Serialize;
use serde_json::json;

use super::fields::Fields;
use super::messages::take_conversation;
use super::models::take_name;
use super::{body, conversation};
use crate::error::{ApiError, ApiResult, FieldNames};
use crate::presence::Presence;
use crate::state::AppState;

/// The most tokens that get their strings, or that are decoded, if the context is shorter. Each may be a long text.
const MAX_SPELLED_TOKENS: usize = 1 << 20;

#[derive(Serialize)]
struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<TokenId>,
    token_strs: Option<Vec<String>>,
}

pub async fn tokenize(
    State(state): State<Arc<AppState>>,
    Extension(presence): Extension<Presence>,
    body: Body,
) -> ApiResult<Response> {
    let _ticket = state.admission.enter().await?;
    let read = |state: &AppState, mut fields: Fields| {
        take_name(state, &mut fields)?;
        let with_strings = fields.flag("return_token_strs")?;
        let prompt: Option<String> = fields.take("prompt")?;
        // A template writes its own special tokens.
        let adds_special_tokens = fields.take("add_special_tokens")?.unwrap_or(prompt.is_some());
        let (text, images) = match prompt {
            Some(text) => (text, Vec::new()),
            None => {
                let chat = take_conversation(state, &mut fields)?;
                (state.render(&chat.request).map_err(|problem| FieldNames::CHAT.refuse(problem))?, chat.images)
            }
        };
        fields.refuse(&["chat_template", "messages"])?;
        fields.finish(&[]);
        Ok((text, images, with_strings, adds_special_tokens))
    };
    let (bytes, _body_permit) = body::receive(&state, body).await?;
    let (text, images, with_strings, adds_special_tokens) = body::parse(&state, bytes, read).await?;
    let answer = move |state: &AppState, Prompt { mut tokens, .. }, _| {
        let tokenizer = state.tokenizer();
        if adds_special_tokens {
            tokens = tokenizer.add_special_tokens(tokens);
        }
        if with_strings {
            check_count(state, "return_token_strs", &tokens)?;
        }
        let piece = |&token: &TokenId| tokenizer.piece(token).map(|(piece, _)| piece).unwrap_or_default();
        let token_strs = with_strings.then(|| tokens.iter().map(piece).collect());
        let max_model_len = state.model.session_len();
        Ok(Json(Tokenized { count: tokens.len(), max_model_len, tokens, token_strs }).into_response())
    };
    conversation::encode(&state, text, images, FieldNames::CHAT, &presence, answer).await
}

pub async fn detokenize(State(state): State<Arc<AppState>>, body: Body) -> ApiResult<Response> {
    let _ticket = state.admission.enter().await?;
    let decode = |state: &AppState, mut fields: Fields| {
        take_name(state, &mut fields)?;
        let tokens: Vec<TokenId> = fields.require("tokens")?;
        fields.finish(&[]);
        check_count(state, "tokens", &tokens)?;
        if let Some(TokenId(id)) = tokens.iter().find(|&&token| state.tokenizer().piece(token).is_none()) {
            return Err(ApiError::invalid("tokens", format_args!("has {id}, which is no token of this model")));
        }
        Ok(Json(json!({ "prompt": state.tokenizer().decode_with_special_tokens(&tokens) })).into_response())
    };
    body::prepare(&state, body, decode).await
}

fn check_count(state: &AppState, field: &str, tokens: &[TokenId]) -> ApiResult<()> {
    let limit = MAX_SPELLED_TOKENS.max(state.model.session_len());
    if tokens.len() > limit {
        return Err(ApiError::invalid(field, format_args!("is limited to {limit} tokens; send them in parts")));
    }
    Ok(())
}
