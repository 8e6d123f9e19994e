//! One request's statistics. Its log line is written when its last task ends.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Request};
use axum::http::{HeaderName, StatusCode};
use halfbyte::internal::RequestHandle;
use halfbyte_core::graph::AdapterId;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::log::{Entry, RequestEntry, Work};
use crate::state::AppState;
use crate::store::Owner;

/// nginx's status for a client that left before the answer was whole.
const ABANDONED: u16 = 499;
/// Of a method, a path or an id.
const MAX_LOGGED_CHARACTERS: usize = 128;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

pub struct Record {
    pub state: Arc<AppState>,
    /// Names the answer and what is stored of it, so a client cannot choose it.
    pub id: String,
    /// Names the request in headers and the log: the client's own, or else [`Self::id`].
    pub request_id: String,
    pub arrived: Instant,
    /// The index of its API key, once that is checked.
    pub key: OnceLock<usize>,
    /// What answers it, once that is known. `None` is the base model.
    pub adapter: OnceLock<Option<AdapterId>>,
    method: String,
    path: String,
    route: String,
    stats: Mutex<Stats>,
}

#[derive(Default)]
pub struct Stats {
    /// `None` while the answer is not whole.
    status: Option<u16>,
    /// Why the request failed.
    cause: Option<String>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    /// Those of the output that are thinking.
    pub reasoning_tokens: usize,
    pub first_token: Option<Duration>,
}

/// 64 random bits in hex. They come from `RandomState`, which has new keys each time.
pub fn random_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}

impl Record {
    pub fn new(state: &Arc<AppState>, request: &Request) -> Self {
        let id = random_id();
        let clients_id = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok());
        Self {
            state: Arc::clone(state),
            request_id: clients_id.filter(|id| is_well_formed(id)).unwrap_or(&id).to_owned(),
            id,
            arrived: Instant::now(),
            key: OnceLock::new(),
            adapter: OnceLock::new(),
            method: cut_short(request.method().as_str()),
            path: cut_short(request.uri().path()),
            route: request.extensions().get().map_or("-", MatchedPath::as_str).into(),
            stats: Mutex::default(),
        }
    }

    pub fn owner(&self) -> Owner {
        self.key.get().copied()
    }

    /// The `model` of its answer.
    pub fn model_name(&self) -> &str {
        let AppState { model, settings, .. } = &*self.state;
        self.adapter.get().copied().flatten().map_or(&settings.name, |id| &model.summary().adapters[id.0 as usize])
    }

    pub fn stats(&self) -> MutexGuard<'_, Stats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes that the answer is whole. A stream's error comes after its `status` was sent, and overrules it.
    pub fn end(&self, status: StatusCode, error: Option<&ApiError>) {
        let mut stats = self.stats();
        stats.status = Some(error.map_or(status, |error| error.status).as_u16());
        stats.cause = error.map(ApiError::cause).or_else(|| (status.as_u16() >= 400).then(|| status.to_string()));
    }

    /// Times the waits for the request's first step, and for its first token or vector. Later calls do nothing.
    pub fn count_first_result(&self, sequence: &RequestHandle) {
        let wait = self.arrived.elapsed();
        let mut stats = self.stats();
        if stats.first_token.is_none() {
            stats.first_token = Some(wait);
            self.state.metrics.first_token.observe(wait.as_secs_f64());
            let queued = sequence.started().map_or(wait, |started| started - self.arrived);
            self.state.metrics.queue_time.observe(queued.as_secs_f64());
        }
    }

    pub fn count_prompt(&self, tokens: usize, cached: usize) {
        let mut stats = self.stats();
        stats.prompt_tokens += tokens;
        stats.cached_tokens += cached;
        self.state.metrics.prompt_tokens.inc_by(tokens as u64);
        self.state.metrics.cached_tokens.inc_by(cached as u64);
    }

    pub fn usage(&self) -> Value {
        let Stats { prompt_tokens, cached_tokens, output_tokens, reasoning_tokens, .. } = *self.stats();
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": { "cached_tokens": cached_tokens },
            "completion_tokens_details": { "reasoning_tokens": reasoning_tokens },
        })
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let AppState { metrics, settings, .. } = &*self.state;
        let stats = self.stats();
        let status = stats.status.unwrap_or(ABANDONED);
        let latency = self.arrived.elapsed();
        metrics.requests.get_or_create(&[("route", self.route.clone()), ("status", status.to_string())]).inc();
        if stats.first_token.is_some() && stats.status.is_some() {
            metrics.latency.observe(latency.as_secs_f64());
        }

        // Probes come every few seconds for ever, and a router renders each request on every replica.
        let is_probe = matches!(self.route.as_str(), "/health" | "/metrics") || self.route.ends_with("/render");
        let has_failed = stats.cause.is_some();
        if has_failed || (settings.logs_routine && !is_probe) {
            let work = stats.first_token.map(|wait| Work {
                first_token_ms: wait.as_millis(),
                prompt: stats.prompt_tokens,
                cached: stats.cached_tokens,
                output: stats.output_tokens,
            });
            (settings.log)(Entry::Request(&RequestEntry {
                method: &self.method,
                path: &self.path,
                route: &self.route,
                status,
                id: &self.request_id,
                ms: latency.as_millis(),
                work,
                cause: stats.cause.as_deref(),
            }));
        }
    }
}

/// Whether a client's id can go into a header and a line of the log as it is. The marks are those of UUIDs, base64 and
/// tracing headers.
fn is_well_formed(id: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:/+=".contains(&byte);
    (1..=MAX_LOGGED_CHARACTERS).contains(&id.len()) && id.bytes().all(is_plain)
}

fn cut_short(text: &str) -> String {
    let cut = text.char_indices().nth(MAX_LOGGED_CHARACTERS);
    cut.map_or_else(|| text.to_owned(), |(end, _)| format!("{}...", &text[..end]))
}
