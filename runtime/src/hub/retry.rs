//! How often to try again, and how long to wait first.

use std::thread;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};

use super::failure::Failure;
use super::http::Reply;
use super::settings::Settings;
use crate::report::{Report, Reporter};

const MAX_RETRIES: u32 = 5;
/// The longest wait in an outage, in units of the first. It is short, so that a download goes on soon afterwards.
const MAX_OUTAGE_WAIT: u32 = 8;

/// One run of failures, with no progress between them.
pub(super) struct Backoff {
    unit: Duration,
    patience: Duration,
    first_failure: Option<Instant>,
    /// Retries of an outage are bounded by the patience alone, so they are counted apart.
    outage_retries: u32,
    retries: u32,
}

impl Backoff {
    pub(super) fn new(settings: &Settings) -> Self {
        Self { unit: settings.backoff, patience: settings.patience, first_failure: None, outage_retries: 0, retries: 0 }
    }

    /// Sleeps until the next attempt is due, or hands `failure` back if there should be none.
    pub(super) fn wait(&mut self, failure: Failure, report: Reporter) -> Result<(), Failure> {
        let spent = self.first_failure.get_or_insert_with(Instant::now).elapsed();
        let Some(wait) = self.next_wait(&failure).filter(|&wait| spent + wait <= self.patience) else {
            return Err(failure);
        };
        if let Failure::Outage(_) = failure {
            if self.outage_retries == 0 {
                report(Report::Notice(&format!("{failure}; trying again for up to {:?}", self.patience)));
            }
            self.outage_retries += 1;
        } else {
            report(Report::Notice(&format!("{failure}; trying again in {wait:?}")));
            self.retries += 1;
        }
        thread::sleep(wait);
        Ok(())
    }

    /// Calls `attempt` until it succeeds or the retries run out.
    pub(super) fn run<T>(mut self, report: Reporter, attempt: impl Fn() -> Result<T, Failure>) -> Result<T, Failure> {
        loop {
            match attempt() {
                Err(failure) => self.wait(failure, report)?,
                success => return success,
            }
        }
    }

    fn next_wait(&self, failure: &Failure) -> Option<Duration> {
        let doubled = |times| 2u32.saturating_pow(times);
        let units = match failure {
            Failure::Outage(_) => doubled(self.outage_retries).min(MAX_OUTAGE_WAIT),
            _ if self.retries == MAX_RETRIES => return None,
            Failure::Transient { wait_seconds, .. } => doubled(self.retries).max(wait_seconds.unwrap_or(0)),
            Failure::Unreachable(_) => doubled(self.retries),
            Failure::Untrusted(_) | Failure::Fatal(_) => return None,
        };
        Some(self.unit * units)
    }
}

/// The seconds left in the hub's `RateLimit: "api";r=0;t=55`, or else `Retry-After`, as seconds or as a date.
pub(super) fn requested_wait(reply: &Reply) -> Option<u32> {
    let rate_limit = |name: &str| {
        let mut fields = reply.header("ratelimit")?.split([';', ',']).filter_map(|field| field.split_once('='));
        fields.find(|(key, _)| key.trim() == name)?.1.trim().parse::<u32>().ok()
    };
    // The hub sends this header with every reply, and it explains a 429 only if no requests remain.
    if let (429, Some(0), Some(window)) = (reply.status(), rate_limit("r"), rate_limit("t")) {
        // `t` is rounded to seconds, so one more is sure to reach the next window.
        return Some(window.saturating_add(1));
    }
    let retry_after = reply.header("retry-after")?.trim();
    retry_after.parse().ok().or_else(|| {
        let date = DateTime::parse_from_rfc2822(retry_after).ok()?;
        (date.timestamp() - Utc::now().timestamp()).try_into().ok()
    })
}
