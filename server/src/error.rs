//! Errors in OpenAI's shape.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use halfbyte::Error;
use serde_json::{Value, json};

/// The limit on a message. Messages quote what the client sent, which can be megabytes.
const MAX_CHARACTERS: usize = 600;

pub type ApiResult<T> = Result<T, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

fn shortened(text: impl Display) -> String {
    text.to_string().chars().take(MAX_CHARACTERS).collect()
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: shortened(message), param: None, code: None }
    }

    /// A 400, whose message is the field's name and then `problem`.
    pub fn invalid(field: &str, problem: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format_args!("`{field}` {problem}")).about(field)
    }

    pub fn too_long(field: &str, message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message).about(field).code("context_length_exceeded")
    }

    pub fn about(self, field: &str) -> Self {
        Self { param: Some(shortened(field)), ..self }
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": self.message, "type": kind, "param": self.param, "code": self.code } })
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let is_clients_fault = matches!(error, Error::Request(_));
        Self::new(if is_clients_fault { StatusCode::BAD_REQUEST } else { StatusCode::INTERNAL_SERVER_ERROR }, error)
    }
}

impl From<tokio::task::JoinError> for ApiError {
    fn from(_: tokio::task::JoinError) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the server has a bug, which stopped this request")
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        // An API with another shape of error writes the body again from this.
        response.extensions_mut().insert(self);
        response
    }
}
