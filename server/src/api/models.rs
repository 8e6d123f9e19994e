//! `/v1/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde_json::{Value, json};

use super::fields::Fields;
use crate::error::{ApiError, ApiResult};
use crate::state::AppState;

pub async fn models(State(state): State<Arc<AppState>>) -> Json<Value> {
    let names = state.settings.names().chain(&state.model.summary().adapters);
    Json(json!({ "object": "list", "data": Vec::from_iter(names.map(|name| card(&state, name))) }))
}

pub async fn model(
    State(state): State<Arc<AppState>>,
    id: Result<Path<String>, PathRejection>,
) -> ApiResult<Json<Value>> {
    let name = id.as_deref().map_or("", String::as_str);
    check_name(&state, name).map(|()| Json(card(&state, name)))
}

/// Takes `model`, which may be left out. Returns it if it is an adapter's name.
pub fn take_name(state: &AppState, fields: &mut Fields) -> ApiResult<Option<String>> {
    let Some(name) = fields.take::<String>("model")? else { return Ok(None) };
    check_name(state, &name)?;
    Ok(state.model.summary().adapter(&name).map(|_| name))
}

fn check_name(state: &AppState, name: &str) -> ApiResult<()> {
    let adapters = &state.model.summary().adapters;
    if state.settings.names().chain(adapters).any(|own| own == name) {
        return Ok(());
    }
    let and_adapters = if adapters.is_empty() { String::new() } else { format!(" and its adapters {adapters:?}") };
    let problem = format!("this server has only the model `{}`{and_adapters}, not `{name}`", state.settings.name);
    Err(ApiError::quoting(StatusCode::NOT_FOUND, problem).about("model").code("model_not_found"))
}

fn card(state: &AppState, name: &str) -> Value {
    let summary = state.model.summary();
    json!({
        "id": name,
        "object": "model",
        "created": state.started,
        "owned_by": "halfbyte",
        "parent": summary.adapter(name).map(|_| &state.settings.name),
        "max_model_len": summary.context,
        "backend": summary.backend,
        "device": summary.device,
        "kernels": summary.kernels,
        "weight_bytes": summary.resident_bytes,
        "can_chat": state.model.can_chat(),
        "tool_call_parser": state.model.prompter().call_syntax(),
        "can_embed": state.model.can_embed(),
        "can_see": state.model.can_see(),
    })
}
