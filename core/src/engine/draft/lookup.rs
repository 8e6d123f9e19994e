//! Prompt lookup decoding: where a text has begun to repeat an earlier passage, the draft is how that passage went on.

use std::collections::HashMap;

use crate::TokenId;

/// Tokens that must match before anything is drafted.
const NGRAM: usize = 3;

#[derive(Default)]
pub struct PromptLookup {
    /// What followed the latest occurrence of each n-gram, by position.
    followers: HashMap<[TokenId; NGRAM], usize>,
    /// How many tokens have been read.
    read: usize,
    /// The position of the token that the passage being repeated has next, and how many have matched.
    passage: Option<(usize, usize)>,
}

impl PromptLookup {
    /// Up to `max_tokens` to follow `tokens`, which only ever grow, and then `pending` more that are not known yet.
    pub fn draft(&mut self, tokens: &[TokenId], pending: usize, max_tokens: usize) -> Vec<TokenId> {
        for length in self.read + 1..=tokens.len() {
            let latest = tokens[..length].last_chunk().and_then(|&key| self.followers.insert(key, length));
            let continued = self.passage.filter(|&(next, _)| tokens[next] == tokens[length - 1]);
            self.passage =
                continued.map(|(next, matched)| (next + 1, matched + 1)).or(latest.map(|next| (next, NGRAM)));
        }
        self.read = tokens.len();
        let Some((next, matched)) = self.passage else { return Vec::new() };
        // A longer match is trusted further ahead. Pending tokens use up part of that.
        let trusted = matched + 1 - NGRAM;
        // A passage that runs into the present goes round again.
        tokens[next..].iter().cycle().take(trusted).skip(pending).take(max_tokens).copied().collect()
    }
}

#[test]
fn a_repeated_passage_is_continued_further_the_longer_it_has_matched() {
    let cases = [
        ("abcdefgh", 0, ""),
        ("abcdefgh ab", 0, ""),
        ("abcdefgh abc", 0, "d"),
        ("abcdefgh abc", 1, ""),
        ("abcdefgh abcde", 0, "fgh"),
        ("abcdefgh abcde", 1, "gh"),
        ("abababababa", 0, "baba"),
    ];
    let tokens = |text: &str| Vec::from_iter(text.bytes().map(|byte| TokenId(byte.into())));
    for (text, pending, next) in cases {
        assert_eq!(PromptLookup::default().draft(&tokens(text), pending, 4), tokens(next), "{text}");
    }
}
