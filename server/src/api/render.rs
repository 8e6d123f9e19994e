//! A request's prompt as token ids, as vLLM has it. A router asks every replica, to learn which has seen that prefix.
//!
//! So rendering does as little as it can: it loads no image, compiles no schema, and leaves other fields to the request
//! itself.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use halfbyte_core::TokenId;
use serde::Serialize;

use super::body::prepare;
use super::completions::{Prompt, take_prompts};
use super::conversation;
use super::messages::take_conversation;
use crate::error::{ApiResult, FieldNames};
use crate::presence::Presence;
use crate::state::AppState;

/// It is written straight from the ids, because a tree of JSON values takes 72 bytes for each.
#[derive(Serialize)]
struct Rendered {
    token_ids: Vec<TokenId>,
}

pub async fn render_chat(State(state): State<Arc<AppState>>, body: Body) -> ApiResult<Response> {
    let _ticket = state.admission.enter().await?;
    let render = |state: &AppState, mut fields| {
        let request = take_conversation(state, &mut fields)?.request;
        let text = conversation::render(state, &request, FieldNames::CHAT)?;
        let token_ids = state.tokenizer().encode(&text).map_err(|error| FieldNames::CHAT.refuse(error.into()))?;
        Ok(Json(Rendered { token_ids }).into_response())
    };
    prepare(&state, body, render).await
}

pub async fn render_completions(
    State(state): State<Arc<AppState>>,
    Extension(presence): Extension<Presence>,
    body: Body,
) -> ApiResult<Response> {
    let _ticket = state.admission.enter().await?;
    let render = move |state: &AppState, mut fields| {
        let render = |prompt: Prompt| {
            presence.check()?;
            Ok(Rendered { token_ids: prompt.read(state)?.1 })
        };
        let rendered = take_prompts(&mut fields, 1)?.into_iter().map(render).collect::<ApiResult<Vec<_>>>()?;
        Ok(Json(rendered).into_response())
    };
    prepare(&state, body, render).await
}
