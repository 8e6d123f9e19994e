//! One line of the output, in the shape of OpenAI's batch API.

use anyhow::Result;
use halfbyte_server::Reply;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

pub const FORMAT_VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
pub struct Record {
    /// It comes first, so that even a record that was cut short can be told from other text.
    pub id: String,
    custom_id: Value,
    response: Option<Response>,
    pub error: Option<Failure>,
    line: usize,
    format_version: u32,
}

#[derive(Deserialize, Serialize)]
struct Response {
    status_code: u16,
    request_id: String,
    body: Box<RawValue>,
}

#[derive(Deserialize, Serialize)]
pub struct Failure {
    code: String,
    /// It starts with the line's number.
    pub message: String,
    param: Option<String>,
    line: usize,
}

/// What a record takes from a body of any of the APIs.
#[derive(Deserialize)]
struct Outcome {
    error: Option<ApiError>,
    usage: Option<Usage>,
}

#[derive(Deserialize)]
struct ApiError {
    message: String,
    #[serde(rename = "type")]
    kind: String,
    code: Option<String>,
    param: Option<String>,
}

#[derive(Deserialize)]
struct Usage {
    #[serde(default, alias = "output_tokens")]
    completion_tokens: u64,
}

impl Record {
    /// A record that waits for its answer.
    pub fn new(id: String, custom_id: Value, line: usize) -> Self {
        Self { id, custom_id, response: None, error: None, line, format_version: FORMAT_VERSION }
    }

    /// Says why the line is no request.
    pub fn refuse(&mut self, problem: &str) {
        self.fail("invalid_line".into(), problem, None);
    }

    /// Takes the server's reply, and returns how many tokens that generated.
    pub fn answer(&mut self, Reply { status, request_id, body }: Reply) -> Result<u64> {
        let Outcome { error, usage } = serde_json::from_slice(&body)?;
        if let Some(ApiError { message, kind, code, param }) = error {
            self.fail(code.unwrap_or(kind), &message, param);
        }
        self.response = Some(Response { status_code: status, request_id, body: serde_json::from_slice(&body)? });
        Ok(usage.map_or(0, |usage| usage.completion_tokens))
    }

    fn fail(&mut self, code: String, problem: &str, param: Option<String>) {
        let line = self.line;
        self.error = Some(Failure { code, message: format!("line {line}: {problem}"), param, line });
    }

    pub fn is_whole(&self) -> bool {
        self.response.is_some() || self.error.is_some()
    }

    /// About what it takes in memory.
    pub fn bytes(&self) -> usize {
        let body = self.response.as_ref().map_or(0, |response| response.body.get().len());
        let failure = self.error.as_ref().map_or(0, |failure| failure.message.len());
        size_of::<Self>() + self.custom_id.to_string().len() + body + failure
    }
}
