//! Follows one sequence through its grammar, and computes its masks.
//!
//! llguidance bounds the work of one mask, but what its lexer and parser keep grows with every token. That is counted
//! here, over all of a request's sequences.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::StatusCode;
use halfbyte_core::TokenId;
use halfbyte_core::sampling::TokenMask;
use llguidance::TokenParser;
use llguidance::panic_utils::catch_unwind;
use tokio::sync::Mutex;

use super::parser::first_line;
use crate::error::{ApiError, ApiResult};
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
    parser: TokenParser,
    /// The size of its lexer after the last mask. It is locked for as long as the lexer is in use.
    lexer_bytes: Arc<Mutex<usize>>,
    /// The request's growth so far.
    growth_bytes: Arc<AtomicUsize>,
}

impl Guide {
    pub(super) fn many(mut parser: TokenParser, count: usize) -> Result<Vec<Self>, String> {
        // Some faults show only with the first mask.
        next_mask(&mut parser, None)?;
        let bytes = parser.parser.lexer_stats().num_bytes;
        let lexers = if bytes > MAX_COPIED_BYTES { 1 } else { count.min(MAX_LEXERS) };
        let mut parsers = Vec::from_iter((1..lexers).map(|_| parser.deep_clone()));
        parsers.push(parser);
        let parsers = Vec::from_iter(parsers.into_iter().map(|parser| (parser, Arc::new(Mutex::new(bytes)))));
        let growth_bytes = Arc::default();
        // A plain clone of a parser shares its lexer.
        let clones = parsers.iter().cycle().take(count).cloned();
        Ok(clones
            .map(|(parser, lexer_bytes)| Self { parser, lexer_bytes, growth_bytes: Arc::clone(&growth_bytes) })
            .collect())
    }

    /// Moves past `token`, and gives `deliver` the next mask. That can take milliseconds, so it has a thread.
    pub async fn advance(
        mut self,
        token: Option<TokenId>,
        deliver: impl FnOnce(TokenMask) + Send + 'static,
    ) -> ApiResult<Self> {
        let mut lexer_bytes = Arc::clone(&self.lexer_bytes).lock_owned().await;
        let work = move || {
            let (mask, kept_items) = next_mask(&mut self.parser, token)?;
            let before = std::mem::replace(&mut *lexer_bytes, self.parser.parser.lexer_stats().num_bytes);
            let growth = lexer_bytes.saturating_sub(before) + kept_items * ITEM_BYTES;
            if self.growth_bytes.fetch_add(growth, Ordering::Relaxed) > MAX_GROWTH_BYTES {
                return Err(format!("following it takes over {} MiB", MAX_GROWTH_BYTES >> 20));
            }
            deliver(mask);
            Ok(self)
        };
        threads::run(work).await?.map_err(|cause: String| {
            let problem = format!("the schema is too complex to enforce ({cause}); simplify it");
            ApiError::new(StatusCode::BAD_REQUEST, problem)
        })
    }
}

/// The tokens that may follow `token`, and how many items the parser made to take it.
fn next_mask(parser: &mut TokenParser, token: Option<TokenId>) -> Result<(TokenMask, usize), String> {
    let step = || {
        let items_before = parser.parser_stats().all_items;
        if let Some(TokenId(id)) = token {
            parser.consume_token(id)?;
            parser.check_stop()?;
        }
        let kept_items = parser.parser_stats().all_items - items_before;
        let mask =
            if parser.stopped() { parser.token_env.tok_trie().eos_token_set() } else { parser.compute_mask()? };
        Ok((TokenMask::from_words(mask.as_slice()), kept_items))
    };
    catch_unwind(AssertUnwindSafe(step)).map_err(first_line)
}
