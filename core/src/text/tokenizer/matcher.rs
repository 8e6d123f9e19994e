//! Finds added tokens in a text.

use daachorse::{DoubleArrayAhoCorasick, DoubleArrayAhoCorasickBuilder, MatchKind};
use fancy_regex::Regex;
use tokenizers::{AddedToken, AddedVocabulary};

use crate::TokenId;

pub(super) enum Segment<'a> {
    Token(TokenId),
    /// The text between tokens, and whether it starts the whole text.
    Text(&'a str, bool),
}

/// The added tokens that are matched before normalizing, or those that are matched after it.
pub(super) struct Matcher {
    /// Its values are places in `tokens`. `None` if there are no tokens.
    automaton: Option<DoubleArrayAhoCorasick<u32>>,
    tokens: Vec<(TokenId, AddedToken)>,
    /// `None` unless some token matches only as a whole word.
    word_character: Option<Regex>,
}

impl Matcher {
    pub fn new(vocabulary: &AddedVocabulary, normalized: bool) -> tokenizers::Result<Self> {
        let mut spellings = Vec::new();
        let mut tokens = Vec::new();
        for (&id, token) in vocabulary.get_added_tokens_decoder() {
            let spelling = if normalized { vocabulary.simple_id_to_token(id) } else { Some(token.content.clone()) };
            if let Some(spelling) = spelling.filter(|spelling| token.normalized == normalized && !spelling.is_empty()) {
                spellings.push((spelling, tokens.len() as u32));
                tokens.push((TokenId(id), token.clone()));
            }
        }
        let builder = DoubleArrayAhoCorasickBuilder::new().match_kind(MatchKind::LeftmostLongest);
        let automaton = (!tokens.is_empty()).then(|| builder.build_with_values(spellings));
        let word_character = tokens.iter().any(|(_, token)| token.single_word).then(|| Regex::new(r"\w"));
        Ok(Self {
            automaton: automaton.transpose().map_err(|cause| cause.to_string())?,
            tokens,
            word_character: word_character.transpose()?,
        })
    }

    /// Gives `take` the tokens of `text` and what lies between them, in order.
    pub fn split(&self, text: &str, mut take: impl FnMut(Segment) -> tokenizers::Result<()>) -> tokenizers::Result<()> {
        let mut done = 0;
        for found in self.automaton.iter().flat_map(|automaton| automaton.leftmost_find_iter(text)) {
            let (id, token) = &self.tokens[found.value() as usize];
            let mut start = found.start();
            let mut end = found.end();
            let neighbours = [text[..start].chars().next_back(), text[end..].chars().next()];
            if token.single_word && neighbours.into_iter().any(|neighbour| self.is_word(neighbour)) {
                continue;
            }
            // A token of whitespace may lie in what the token before it has stripped.
            if token.lstrip {
                start = done + text[done..start.max(done)].trim_end().len();
            }
            if token.rstrip {
                end = text.len() - text[end.max(done)..].trim_start().len();
            }
            if done < start {
                take(Segment::Text(&text[done..start], done == 0))?;
            }
            if start < end {
                take(Segment::Token(*id))?;
            }
            done = end;
        }
        if done < text.len() { take(Segment::Text(&text[done..], done == 0)) } else { Ok(()) }
    }

    fn is_word(&self, character: Option<char>) -> bool {
        let matches = |(regex, character): (&Regex, char)| regex.is_match(character.encode_utf8(&mut [0; 4]));
        matches!(self.word_character.as_ref().zip(character).map(matches), Some(Ok(true)))
    }
}
