//! Single tokens and their log-probabilities, as OpenAI's API writes them.

use serde_json::{Value, json};

use crate::TokenId;
use crate::engine::Logprobs;
use crate::text::Tokenizer;

/// A token's text and bytes. Part of a character is `bytes:` and escapes, so no two share a text.
pub fn token_text(tokenizer: &Tokenizer, token: TokenId) -> (String, Vec<u8>) {
    let Some((bytes, _)) = tokenizer.token_bytes(token) else {
        return (format!("token:{}", token.0), Vec::new());
    };
    let text = str::from_utf8(&bytes).map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), str::to_owned);
    (text, bytes)
}

/// A token with its log-probability and the likeliest others.
pub fn logprobs_entry(tokenizer: &Tokenizer, token: TokenId, logprobs: &Logprobs) -> Value {
    let entry = |token: TokenId, logprob: f32| {
        let (text, bytes) = token_text(tokenizer, token);
        json!({ "token": text, "logprob": logprob, "bytes": bytes })
    };
    let mut chosen = entry(token, logprobs.actual);
    chosen["top_logprobs"] = logprobs.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
    chosen
}
