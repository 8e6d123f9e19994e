//! A request's prompt as token ids, as vLLM has it. A router asks every replica, to learn which has seen that prefix.
//!
//! So rendering does as little as it can: it loads no image, compiles no schema, and leaves other fields to the request
//! itself.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};

use super::body::prepare;
use super::generate::Endpoint;
use crate::error::ApiResult;
use crate::state::AppState;

pub async fn render<E: Endpoint>(State(state): State<Arc<AppState>>, body: Body) -> ApiResult<Response> {
    let _permit = state.admit(1)?;
    prepare(&state, body, |state, fields| Ok(Json(E::render(state, fields)?).into_response())).await
}
