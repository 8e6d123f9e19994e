//! Errors in Anthropic's shape.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::record::Record;

/// Where Anthropic's clients look for the id that others find in `x-request-id`.
const REQUEST_ID: HeaderName = HeaderName::from_static("request-id");
/// Anthropic's tool runner asks the server to keep its history. This code makes it send the whole history instead.
pub const NO_THREADS: &str = "thread_unsupported_request";

pub fn body(error: &ApiError, record: &Record) -> Value {
    let kind = match error.status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::REQUEST_TIMEOUT => "timeout_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        status if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    };
    let mut described = json!({ "type": kind, "message": error.message() });
    if error.has_code(NO_THREADS) {
        described["details"] = json!({ "error_code": NO_THREADS });
    }
    json!({ "type": "error", "error": described, "request_id": record.request_id })
}

/// Gives that shape to every error under `/v1/messages`, whichever layer it came from.
pub async fn reshape_errors(Extension(record): Extension<Arc<Record>>, request: Request, next: Next) -> Response {
    let is_anthropics = request.uri().path().starts_with("/v1/messages");
    let mut response = next.run(request).await;
    if !is_anthropics {
        return response;
    }
    response.headers_mut().extend(HeaderValue::from_str(&record.request_id).map(|id| (REQUEST_ID, id)));
    if let Some(reshaped) = response.extensions().get().map(|error| body(error, &record)) {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = Body::from(reshaped.to_string());
    }
    response
}
