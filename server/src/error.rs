//! Errors in OpenAI's shape.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use halfbyte::Error;
use halfbyte_core::chat::{Hint, Problem, Subject};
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
    /// Whether the message may hold some of a prompt or an answer, and so must stay out of the log.
    may_quote: bool,
}

fn shortened(text: impl Display) -> String {
    text.to_string().chars().take(MAX_CHARACTERS).collect()
}

impl ApiError {
    /// An error in the server's own words.
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: shortened(message), param: None, code: None, may_quote: false }
    }

    /// An error whose message may quote the request.
    pub fn quoting(status: StatusCode, message: impl Display) -> Self {
        Self { may_quote: true, ..Self::new(status, message) }
    }

    pub fn quoting_nothing(self) -> Self {
        Self { may_quote: false, ..self }
    }

    /// A 400, whose message is the field's name and then `problem`.
    pub fn invalid(field: &str, problem: impl Display) -> Self {
        Self::quoting(StatusCode::BAD_REQUEST, format_args!("`{field}` {problem}")).about(field)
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

    /// As much of the message as may be logged.
    pub fn cause(&self) -> String {
        if !self.may_quote {
            return self.message.clone();
        }
        let subject = self.param.as_ref().map_or("the request".into(), |field| format!("`{field}`"));
        let code = self.code.map(|code| format!(": {code}")).unwrap_or_default();
        format!("{subject} cannot be used{code}")
    }

    pub fn has_code(&self, code: &str) -> bool {
        self.code == Some(code)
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

/// What one API calls the parts of a request.
#[derive(Clone, Copy)]
pub struct FieldNames {
    pub prompt: &'static str,
    /// What stands between `tools[0].` and the tool's own fields.
    pub tool: &'static str,
    pub parameters: &'static str,
    pub format: &'static str,
    pub schema: &'static str,
}

impl FieldNames {
    pub const CHAT: Self = Self {
        prompt: "messages",
        tool: "function.",
        parameters: "parameters",
        format: "response_format",
        schema: "response_format.json_schema.schema",
    };

    pub fn refuse(self, problem: Problem) -> ApiError {
        let field = match problem.subject() {
            Subject::Prompt => self.prompt.into(),
            Subject::Tools => "tools".into(),
            Subject::ToolName(index) => format!("tools[{index}].{}name", self.tool),
            Subject::ToolParameters(index) => format!("tools[{index}].{}{}", self.tool, self.parameters),
            Subject::ToolChoice => "tool_choice".into(),
            Subject::Format => self.format.into(),
            Subject::Schema => self.schema.into(),
            Subject::Option(name) => name.into(),
        };
        let refusal = ApiError::quoting(StatusCode::BAD_REQUEST, problem.message(&field, advise)).about(&field);
        match problem {
            Problem::ContextFull { .. } => refusal.code("context_length_exceeded").quoting_nothing(),
            Problem::SchemaViolated(..) => refusal.code("json_validate_failed"),
            Problem::Field(..) | Problem::Other(Error::Request(_)) => refusal,
            Problem::Other(failure) => failure.into(),
        }
    }
}

/// A hint in the words of the command line.
pub fn advise(hint: Hint) -> Option<&'static str> {
    Some(match hint {
        Hint::RaiseContext => "raise --session-len",
        Hint::NameCallSyntax => "start the server with --tool-call-parser",
    })
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::Request(_) => Self::quoting(StatusCode::BAD_REQUEST, error),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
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
        // The log takes the cause from this, and an API with another shape of error writes the body again.
        response.extensions_mut().insert(self);
        response
    }
}
