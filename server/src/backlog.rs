//! Bounds the log-probabilities that a request holds for its client: all of a whole answer's, and a stream's unread ones.

use std::sync::atomic::{AtomicUsize, Ordering};

use halfbyte_core::TokenId;
use halfbyte_core::engine::Logprobs;

use crate::error::{ApiError, ApiResult};

/// Five million tokens with 20 alternatives each, which are several gigabytes of JSON.
const MAX_BYTES: usize = 1 << 30;

#[derive(Default)]
pub struct Backlog(AtomicUsize);

impl Backlog {
    pub fn add(&self, logprobs: &Logprobs) -> ApiResult<()> {
        if self.0.fetch_add(bytes(logprobs), Ordering::Relaxed) > MAX_BYTES {
            let problem =
                "take over 1 GiB before they are sent; ask for fewer, or read them as a stream while they come";
            return Err(ApiError::invalid("logprobs", problem));
        }
        Ok(())
    }

    /// Notes that these are being sent.
    pub fn remove(&self, scored: &[(TokenId, Logprobs)]) {
        self.0.fetch_sub(scored.iter().map(|(_, logprobs)| bytes(logprobs)).sum(), Ordering::Relaxed);
    }
}

fn bytes(logprobs: &Logprobs) -> usize {
    size_of::<(TokenId, Logprobs)>() + size_of_val(&logprobs.top[..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_unsent_counts_against_the_limit() {
        let mebibyte = [(TokenId(0), Logprobs { actual: 0.0, top: vec![(TokenId(0), 0.0); 1 << 17] })];
        let backlog = Backlog::default();
        for _ in 0..2000 {
            backlog.add(&mebibyte[0].1).unwrap();
            backlog.remove(&mebibyte);
        }
        assert_eq!((0..2000).take_while(|_| backlog.add(&mebibyte[0].1).is_ok()).count(), 1024);
    }
}
