//! One answer, as a stream of text.

use halfbyte_core::Result;
use halfbyte_core::chat::Delta;
use halfbyte_core::engine::FinishReason;

use crate::reply::{Canceller, Reply};

/// An answer in progress. Iterate for all that the model writes, in pieces of whole characters. Dropping it stops the
/// work.
pub struct Generation(pub(crate) Reply);

impl Generation {
    /// The answer's tokens so far, without an end token.
    pub fn token_ids(&self) -> &[u32] {
        self.0.token_ids()
    }

    /// Why the answer ended. `None` while it runs, and if it failed or was cancelled.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.0.answer.finish_reason
    }

    /// A handle that stops this answer.
    pub fn canceller(&self) -> Canceller {
        self.0.canceller()
    }
}

impl Iterator for Generation {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.find_map(|delta| match delta {
            Ok(Delta::Reasoning(text) | Delta::Text(text)) => Some(Ok(text)),
            Ok(_) => None,
            Err(error) => Some(Err(error)),
        })
    }
}
