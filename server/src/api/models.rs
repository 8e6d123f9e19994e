//! `/v1/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::error::{ApiError, ApiResult};
use crate::served::Served;

pub async fn models(State(served): State<Arc<Served>>) -> Json<Value> {
    Json(json!({ "object": "list", "data": [card(&served)] }))
}

pub async fn model(
    State(served): State<Arc<Served>>,
    id: Result<Path<String>, PathRejection>,
) -> ApiResult<Json<Value>> {
    check_name(&served, id.as_deref().map_or("", String::as_str)).map(|()| Json(card(&served)))
}

pub fn check_name(served: &Served, name: &str) -> ApiResult<()> {
    if name == served.settings.name {
        return Ok(());
    }
    let problem = format!("this server has only the model `{}`, not `{name}`", served.settings.name);
    Err(ApiError::new(StatusCode::NOT_FOUND, problem).about("model").code("model_not_found"))
}

fn card(served: &Served) -> Value {
    let summary = served.model.summary();
    json!({
        "id": served.settings.name,
        "object": "model",
        "created": served.started,
        "owned_by": "halfbyte",
        "max_model_len": summary.context,
        "backend": summary.backend,
        "device": summary.device,
        "kernels": summary.kernels,
        "weight_bytes": summary.resident_bytes,
        "can_chat": served.model.can_chat(),
        "can_see": served.model.can_see(),
    })
}
