//! A request's prompt as token ids, as vLLM has it. A router asks every replica, to learn which has seen that prefix.
//!
//! So rendering does as little as it can: it loads no image, compiles no schema, and leaves other fields to the request
//! itself.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};

use super::body::prepare;
use super::endpoint::Endpoint;
use crate::error::ApiResult;
use crate::presence::Presence;
use crate::state::AppState;

pub async fn render<E: Endpoint>(
    State(state): State<Arc<AppState>>,
    Extension(presence): Extension<Presence>,
    body: Body,
) -> ApiResult<Response> {
    let _ticket = state.admission.enter().await?;
    prepare(&state, body, move |state, fields| Ok(Json(E::render(state, fields, &presence)?).into_response())).await
}
