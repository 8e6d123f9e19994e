//! How often to try again, and how long to wait first.

use std::thread;
use std::time::Duration;

use super::failure::Failure;
use crate::report::{Report, Reporter};

/// Five of the longest waits outlast the hub's five-minute rate-limit window.
const MAX_RETRIES: u32 = 5;
/// In units of the first wait.
const MAX_WAIT: u32 = 60;

pub(super) struct Backoff {
    unit: Duration,
    retries: u32,
}

impl Backoff {
    pub(super) fn new(unit: Duration) -> Self {
        Self { unit, retries: 0 }
    }

    /// Sleeps until the next attempt is due, or hands `failure` back if there should be none.
    pub(super) fn wait(&mut self, failure: Failure, report: Reporter) -> Result<(), Failure> {
        let asked = match failure {
            Failure::Transient { wait, .. } if self.retries < MAX_RETRIES => wait,
            Failure::Unreachable(_) if self.retries < MAX_RETRIES => None,
            _ => return Err(failure),
        };
        let wait = asked.unwrap_or_default().clamp(self.unit * (1 << self.retries), self.unit * MAX_WAIT);
        self.retries += 1;
        report(Report::Notice(&format!("{failure}; trying again in {wait:?}")));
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
}
