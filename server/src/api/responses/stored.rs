//! Stored responses: as the history of a request, and on their own routes.

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, RawQuery};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde_json::{Value, json};

use super::output::parse_item_id;
use crate::api::body;
use crate::error::{ApiError, ApiResult};
use crate::record::Record;
use crate::store::{Item, StoredResponse};

const NOT_KEPT: &str = "it was not stored, was deleted, or has made room for newer ones";

/// Copies items out of the store for one request, which may recall only as much as it could have sent.
pub struct Recall<'a> {
    record: &'a Record,
    bytes: usize,
}

impl<'a> Recall<'a> {
    pub fn new(record: &'a Record) -> Self {
        Self { record, bytes: 0 }
    }

    /// The input and output of this response and of all before it, oldest first.
    pub fn history(&mut self, id: Option<&str>) -> ApiResult<Vec<Item>> {
        const FIELD: &str = "previous_response_id";
        let missing = || {
            let problem = format!("names a response whose history was not found: {NOT_KEPT}; send it all as `input`");
            ApiError::invalid(FIELD, problem).code("previous_response_not_found")
        };
        let mut items = Vec::new();
        let mut next = id.map(str::to_owned);
        while let Some(id) = next {
            let response = find(self.record, &id).ok_or_else(missing)?;
            for item in response.items().rev() {
                items.push(self.copy(item, FIELD)?);
            }
            next = response.previous.clone();
        }
        items.reverse();
        Ok(items)
    }

    /// The output item with this id, which came from `field`.
    pub fn item(&mut self, id: &str, field: &str) -> ApiResult<Item> {
        let missing = || {
            let problem = format!("`{field}` names an item that was not found: {NOT_KEPT}; send the item itself");
            ApiError::new(StatusCode::NOT_FOUND, problem).about(field)
        };
        let (response_id, index) = parse_item_id(id).ok_or_else(missing)?;
        let response = find(self.record, &response_id).ok_or_else(missing)?;
        self.copy(response.output.get(index).ok_or_else(missing)?, field)
    }

    fn copy(&mut self, item: &Item, field: &str) -> ApiResult<Item> {
        let limit = body::max_bytes(&self.record.state);
        self.bytes += item.bytes();
        if self.bytes > limit {
            return Err(ApiError::invalid(field, format_args!("recalls over {limit} bytes; shorten the conversation")));
        }
        Ok(item.clone())
    }
}

pub async fn get_response(
    Extension(record): Extension<Arc<Record>>,
    id: Result<Path<String>, PathRejection>,
    RawQuery(query): RawQuery,
) -> ApiResult<impl IntoResponse> {
    if query.is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(ApiError::invalid("stream", "is not supported for a stored response; leave it out"));
    }
    let response = id.ok().and_then(|id| find(&record, &id)).ok_or_else(not_found)?;
    Ok(([(header::CONTENT_TYPE, "application/json")], response.json.clone()))
}

pub async fn delete_response(
    Extension(record): Extension<Arc<Record>>,
    id: Result<Path<String>, PathRejection>,
) -> ApiResult<Json<Value>> {
    let Path(id) = id.map_err(|_| not_found())?;
    record.state.responses.remove(record.owner(), &id).ok_or_else(not_found)?;
    Ok(Json(json!({ "id": id, "object": "response.deleted", "deleted": true })))
}

fn find(record: &Record, id: &str) -> Option<Arc<StoredResponse>> {
    record.state.responses.get(record.owner(), id)
}

fn not_found() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, format_args!("the response was not found: {NOT_KEPT}"))
}
