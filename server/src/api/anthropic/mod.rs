//! Anthropic's Messages API: `/v1/messages` and `/v1/messages/count_tokens`.

mod answer;
mod errors;
mod history;
mod request;

use std::sync::Arc;

use axum::body::Body;
use axum::{Extension, Json};
use serde_json::{Value, json};

pub use answer::Messages;
pub use errors::reshape_errors;

use super::conversation;
use super::endpoint::Endpoint;
use crate::error::ApiResult;
use crate::presence::Presence;
use crate::record::Record;

pub async fn count_tokens(
    Extension(record): Extension<Arc<Record>>,
    Extension(presence): Extension<Presence>,
    body: Body,
) -> ApiResult<Json<Value>> {
    let decode = |state: &_, fields| request::decode(state, fields).map(|request| request.conversation);
    let count = conversation::tokenize(&record.state, body, presence, Messages::FIELD_NAMES, decode, |prompt| {
        prompt.tokens.len()
    });
    Ok(Json(json!({ "input_tokens": count.await? })))
}
