//! Follows one sequence through its grammar, and computes its masks.
//!
//! llguidance bounds the work of one mask, but what its lexer and parser keep grows with every token. That is counted
//! here, over all of a request's sequences.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use halfbyte_core::TokenId;
use halfbyte_core::chat::{Matcher, too_complex};
use halfbyte_core::sampling::TokenMask;
use tokio::sync::Mutex;

use crate::error::ApiResult;
use crate::threads;

/// A request's sequences share this many lexers. Each computes one mask at a time, so this bounds its threads too.
const MAX_LEXERS: usize = 4;
/// A larger lexer is not copied.
const MAX_COPIED_BYTES: usize = 4 << 20;
/// How much a request's lexers and parsers may grow, by llguidance's estimate.
const MAX_GROWTH_BYTES: usize = 256 << 20;
/// An Earley item. A parser keeps every one that its tokens have made.
const ITEM_BYTES: usize = 8;

pub struct Guide {
    matcher: Matcher,
    /// The size of its lexer after the last mask. It is locked for as long as the lexer is in use.
    lexer_bytes: Arc<Mutex<usize>>,
    /// How much more the request's grammars may grow.
    spare_bytes: Arc<AtomicUsize>,
}

impl Guide {
    pub(super) fn many(mut matcher: Matcher, count: usize) -> Result<Vec<Self>, String> {
        // Some faults show only with the first mask.
        matcher.next_mask(None)?;
        let bytes = matcher.lexer_bytes();
        let lexers = if bytes > MAX_COPIED_BYTES { 1 } else { count.min(MAX_LEXERS) };
        let mut matchers = Vec::from_iter((1..lexers).map(|_| matcher.deep_clone()));
        matchers.push(matcher);
        let matchers = Vec::from_iter(matchers.into_iter().map(|matcher| (matcher, Arc::new(Mutex::new(bytes)))));
        let spare_bytes = Arc::new(AtomicUsize::new(MAX_GROWTH_BYTES));
        let clones = matchers.iter().cycle().take(count).cloned();
        let guide = |(matcher, lexer_bytes)| Self { matcher, lexer_bytes, spare_bytes: Arc::clone(&spare_bytes) };
        Ok(clones.map(guide).collect())
    }

    /// Moves past `token`, and gives `deliver` the next mask. That can take milliseconds, so it has a thread.
    pub async fn advance(
        mut self,
        token: Option<TokenId>,
        deliver: impl FnOnce(TokenMask) + Send + 'static,
    ) -> ApiResult<Self> {
        let mut lexer_bytes = Arc::clone(&self.lexer_bytes).lock_owned().await;
        let work = move || {
            let (mask, kept_items) = self.matcher.next_mask(token)?;
            let before = std::mem::replace(&mut *lexer_bytes, self.matcher.lexer_bytes());
            let growth = lexer_bytes.saturating_sub(before) + kept_items * ITEM_BYTES;
            let spend = |spare: usize| spare.checked_sub(growth);
            if self.spare_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_err() {
                return Err(format!("following it takes over {} MiB", MAX_GROWTH_BYTES >> 20));
            }
            deliver(mask);
            Ok(self)
        };
        Ok(threads::run(work).await?.map_err(too_complex)?)
    }
}

#[cfg(test)]
mod tests {
    use halfbyte_core::chat::GrammarCompiler;
    use halfbyte_core::random::Random;
    use serde_json::{Value, json};

    use super::*;

    /// Gives `text` to a guide a byte at a time, with a quarter of a mebibyte to grow by.
    fn follow(schema: &Value, text: &str) -> ApiResult<()> {
        let matcher = GrammarCompiler::over_bytes().unwrap().compile(&format!("start: %json {schema}")).unwrap();
        let mut guide = Guide::many(matcher, 1).unwrap().remove(0);
        guide.spare_bytes.store(256 << 10, Ordering::Relaxed);
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        for byte in text.bytes() {
            guide = runtime.block_on(guide.advance(Some(TokenId(byte.into())), drop))?;
        }
        Ok(())
    }

    #[test]
    fn a_grammar_that_grows_with_every_token_is_stopped() {
        let mut random = Random::new(0);
        let letters = String::from_iter(["\""].into_iter().chain((0..2000).map(|_| ["a", "b"][random.below(2)])));
        let lists = format!("[{}", "[1],".repeat(300));
        let ones = json!({ "type": "array", "items": { "const": 1 } });
        // The lexer of this pattern has a state for every 40 letters that can end the text.
        let forgetful = json!({ "type": "string", "pattern": "^[ab]*a[ab]{40}$" });
        let ambiguous = json!({ "type": "array", "items": { "anyOf": vec![&ones; 100] } });
        let cases = [
            (&letters, json!({ "type": "string", "pattern": "^[ab]*$" }), forgetful),
            (&lists, json!({ "type": "array", "items": ones }), ambiguous),
        ];
        for (text, plain, growing) in cases {
            follow(&plain, text).unwrap();
            let error = follow(&growing, text).unwrap_err().body().to_string();
            assert!(error.contains("following it takes over"), "{error}");
        }
    }
}
