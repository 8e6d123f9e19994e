//! One request's account. Its log line is written when all that worked on it has let go, and holds no client's text.

use std::fmt::Write;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::served::Served;

/// nginx's status for a client that left before the answer was whole.
pub const ABANDONED: u16 = 499;

pub struct Record {
    pub served: Arc<Served>,
    pub id: String,
    pub arrived: Instant,
    route: String,
    tally: Mutex<Tally>,
}

#[derive(Default)]
pub struct Tally {
    /// `None` while the answer is not whole.
    pub status: Option<u16>,
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    pub first_token: Option<Duration>,
}

/// Each `RandomState` has new keys.
pub fn random_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}

impl Record {
    pub fn new(served: &Arc<Served>, route: &str) -> Self {
        let (served, tally) = (Arc::clone(served), Mutex::default());
        Self { served, id: random_id(), arrived: Instant::now(), route: route.into(), tally }
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn usage(&self) -> Value {
        let Tally { prompt_tokens, cached_tokens, output_tokens, .. } = *self.tally();
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": { "cached_tokens": cached_tokens },
        })
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let Tally { status, prompt_tokens, cached_tokens, output_tokens, first_token } = *self.tally();
        let (status, Served { metrics, settings, .. }) = (status.unwrap_or(ABANDONED), &*self.served);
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
        if status >= 400 && status != ABANDONED || settings.logs_routine && !is_probe {
            (settings.log)(&line);
        }
    }
}
