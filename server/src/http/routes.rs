//! Which handler answers each path, and behind which checks.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::json;

use super::{guard, page};
use crate::api::{self, Chat, Completions, Messages, Responses};
use crate::error::ApiError;
use crate::metrics;
use crate::state::AppState;

pub fn router(state: &Arc<AppState>) -> Router {
    type Shared = State<Arc<AppState>>;
    let metrics = async |State(state): Shared| {
        ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], state.metrics.render(&state.model, state.admission.in_line()))
    };
    let no_route = "there is no such route; this server has /v1/chat/completions, /v1/completions, /v1/responses, \
                    /v1/messages, /v1/embeddings, /v1/models, /v1/encode, /tokenize and /detokenize";
    Router::new()
        .route("/v1/chat/completions", post(api::generate::<Chat>))
        .route("/v1/completions", post(api::generate::<Completions>))
        .route("/v1/responses", post(api::generate::<Responses>))
        .route("/v1/responses/{id}", get(api::get_response).delete(api::delete_response))
        .route("/v1/messages", post(api::generate::<Messages>))
        .route("/v1/messages/count_tokens", post(api::count_tokens))
        .route("/v1/chat/completions/render", post(api::render_chat))
        .route("/v1/completions/render", post(api::render_completions))
        .route("/v1/embeddings", post(api::embeddings))
        .route("/v1/encode", post(api::encode))
        .route("/tokenize", post(api::tokenize))
        .route("/detokenize", post(api::detokenize))
        .route("/v1/models", get(api::models))
        .route("/v1/models/{*id}", get(api::model))
        .route_layer(middleware::from_fn_with_state(Arc::clone(state), guard::attend))
        .route_layer(middleware::from_fn(guard::authorize))
        .route("/health", get(async |State(state): Shared| state.check_health()))
        .route("/version", get(async || Json(json!({ "version": env!("CARGO_PKG_VERSION") }))))
        .route("/metrics", get(metrics))
        .merge(page::routes())
        .fallback(async move || ApiError::new(StatusCode::NOT_FOUND, no_route))
        .method_not_allowed_fallback(async || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        .layer(middleware::from_fn(api::reshape_errors))
        .layer(guard::cors(&state.settings))
        .layer(middleware::from_fn_with_state(Arc::clone(state), guard::record))
        .with_state(Arc::clone(state))
}
