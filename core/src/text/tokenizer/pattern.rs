//! What normalizers and pre-tokenizers search for.

use std::ops::Range;

use fancy_regex::{Regex, RegexBuilder};
use tokenizers::pre_tokenizers::split::SplitPattern;

/// The choice in most tokenizers' regexes that takes a run of whitespace but for its last character.
const SPACES: &str = r"|\s+(?!\S)";
/// It matches the same. The engine keeps an entry for each turn of a loop, and fails at a million of them.
const SPACES_IN_BLOCKS: &str = r"|(?:\s{256})*\s+(?!\S)";
/// The engine counts a few for each character that a search passes over, so this covers the largest text.
const MAX_BACKTRACKS: usize = 1 << 30;

pub(super) enum Pattern {
    Character(char),
    Class(fn(char) -> bool),
    Regex(Regex),
}

impl Pattern {
    pub fn regex(regex: &str) -> tokenizers::Result<Self> {
        let regex = regex.replace(SPACES, SPACES_IN_BLOCKS);
        Ok(Self::Regex(RegexBuilder::new(&regex).backtrack_limit(MAX_BACKTRACKS).build()?))
    }

    pub fn new(pattern: &SplitPattern) -> tokenizers::Result<Self> {
        match pattern {
            SplitPattern::String(text) => match text.parse() {
                Ok(character) => Ok(Self::Character(character)),
                Err(_) => Self::regex(&fancy_regex::escape(text)),
            },
            SplitPattern::Regex(regex) => Self::regex(regex),
        }
    }

    /// Gives `take` each match and each gap between matches, in order, with whether it is a match.
    pub fn scan(
        &self,
        text: &str,
        take: &mut dyn FnMut(Range<usize>, bool) -> tokenizers::Result<()>,
    ) -> tokenizers::Result<()> {
        let mut done = 0;
        let mut take_match = |found: Range<usize>| {
            if done < found.start {
                take(done..found.start, false)?;
            }
            done = found.end;
            take(found, true)
        };
        let range = |(start, found): (usize, &str)| start..start + found.len();
        match self {
            Self::Character(character) => text.match_indices(*character).map(range).try_for_each(take_match)?,
            Self::Class(class) => text.match_indices(class).map(range).try_for_each(take_match)?,
            Self::Regex(regex) => regex.find_iter(text).try_for_each(|found| take_match(found?.range()))?,
        }
        if done < text.len() { take(done..text.len(), false) } else { Ok(()) }
    }
}
