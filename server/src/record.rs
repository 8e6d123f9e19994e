//! One request's statistics. Its log line is written when its last task ends, and holds no client's text.

use std::fmt::Write;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::state::AppState;
use crate::store::Owner;

/// nginx's status for a client that left before the answer was whole.
pub const ABANDONED: u16 = 499;

pub struct Record {
    pub state: Arc<AppState>,
    pub id: String,
    pub arrived: Instant,
    /// The index of its API key, once that is checked.
    pub key: OnceLock<usize>,
    route: String,
    stats: Mutex<Stats>,
}

#[derive(Default)]
pub struct Stats {
    /// `None` while the answer is not whole.
    pub status: Option<u16>,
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
    pub fn new(state: &Arc<AppState>, route: &str) -> Self {
        Self {
            state: Arc::clone(state),
            id: random_id(),
            arrived: Instant::now(),
            key: OnceLock::new(),
            route: route.into(),
            stats: Mutex::default(),
        }
    }

    pub fn owner(&self) -> Owner {
        self.key.get().copied()
    }

    pub fn stats(&self) -> MutexGuard<'_, Stats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Times the wait for the request's first token or vector. Later calls do nothing.
    pub fn count_first_result(&self) {
        let wait = self.arrived.elapsed();
        let mut stats = self.stats();
        if stats.first_token.is_none() {
            stats.first_token = Some(wait);
            self.state.metrics.first_token.observe(wait.as_secs_f64());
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
        let Stats { status, prompt_tokens, cached_tokens, output_tokens, first_token, .. } = *self.stats();
        let status = status.unwrap_or(ABANDONED);
        let AppState { metrics, settings, .. } = &*self.state;
        metrics.requests.get_or_create(&[("route", self.route.clone()), ("status", status.to_string())]).inc();

        let now = chrono::Utc::now().format("%FT%T%.3fZ");
        let mut line =
            format!("{now} {} {status} id={} ms={}", self.route, self.id, self.arrived.elapsed().as_millis());
        if let Some(first) = first_token.map(|wait| wait.as_millis()) {
            write!(
                line,
                " first_token_ms={first} prompt={prompt_tokens} cached={cached_tokens} output={output_tokens}"
            )
            .ok();
        }
        // Probes come every few seconds for ever, and a router renders each request on every replica.
        let is_probe = matches!(self.route.as_str(), "/health" | "/metrics") || self.route.ends_with("/render");
        let has_failed = status >= 400 && status != ABANDONED;
        if has_failed || (settings.logs_routine && !is_probe) {
            (settings.log)(&line);
        }
    }
}
