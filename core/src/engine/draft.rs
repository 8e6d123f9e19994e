//! Prompt lookup: guesses that a text which has begun to repeat an earlier passage will go on doing so.

use std::collections::HashMap;

use crate::TokenId;

/// Tokens that must match before anything is guessed.
const KEY_TOKENS: usize = 3;

#[derive(Default)]
pub struct PromptLookup {
    /// What followed the latest occurrence of each run of tokens, by position.
    followers: HashMap<[TokenId; KEY_TOKENS], usize>,
    /// How many tokens have been read.
    read: usize,
    /// The position of the token that the passage being repeated has next, and how many have matched.
    passage: Option<(usize, usize)>,
}

impl PromptLookup {
    /// At most `most` tokens to follow `tokens`, which only ever grow. A longer match earns a longer guess.
    pub fn guess(&mut self, tokens: &[TokenId], most: usize) -> Vec<TokenId> {
        for length in self.read + 1..=tokens.len() {
            let latest = tokens[..length].last_chunk().and_then(|&key| self.followers.insert(key, length));
            let continued = self.passage.filter(|&(next, _)| tokens[next] == tokens[length - 1]);
            self.passage =
                continued.map(|(next, matched)| (next + 1, matched + 1)).or(latest.map(|next| (next, KEY_TOKENS)));
        }
        self.read = tokens.len();
        let Some((next, matched)) = self.passage else { return Vec::new() };
        // A passage that runs into the present goes round again.
        tokens[next..].iter().cycle().take(most.min(matched + 1 - KEY_TOKENS)).copied().collect()
    }
}

#[test]
fn a_repeated_passage_is_continued_further_the_longer_it_has_matched() {
    let cases = [
        ("abcdefgh", ""),
        ("abcdefgh ab", ""),
        ("abcdefgh abc", "d"),
        ("abcdefgh abcde", "fgh"),
        ("abababababa", "baba"),
    ];
    let tokens = |text: &str| Vec::from_iter(text.bytes().map(|byte| TokenId(byte.into())));
    for (text, next) in cases {
        assert_eq!(PromptLookup::default().guess(&tokens(text), 4), tokens(next), "{text}");
    }
}
