//! A schema's regular expressions: exact in the check of an answer, and relaxed for the grammar.

mod relax;
mod search;
mod syntax;

use std::collections::BTreeSet;

use self::syntax::Regex;
use super::fuel::{Exhausted, Fuel};

pub struct Pattern {
    regex: Regex,
    /// As the schema has it.
    pub source: String,
    /// For llguidance. A text that has a match has one of each of these, and the first says the most.
    pub relaxed: Vec<String>,
}

impl Pattern {
    /// The error is a predicate of the pattern.
    pub fn parse(source: &str, fuel: &mut Fuel) -> Result<Self, String> {
        Ok(Self::new(Regex::parse(source, fuel)?, source.into()))
    }

    /// Matches every text but `words`. Its size is their length squared.
    pub fn none_of(words: &[&str]) -> Self {
        let prefixes = words.iter().flat_map(|word| word.char_indices().map(|(at, _)| &word[..at]).chain([*word]));
        let branches = BTreeSet::from_iter(prefixes).into_iter().map(|prefix| {
            let next = words.iter().filter_map(|word| word.strip_prefix(prefix)?.chars().next());
            let mut departures = vec![Regex::class_of(next, true)];
            if !words.contains(&prefix) {
                departures.push(Regex::End);
            }
            let spelled = prefix.chars().map(|letter| Regex::class_of([letter], false));
            Regex::Concat(spelled.chain([Regex::Alt(departures)]).collect())
        });
        Self::new(Regex::Concat(vec![Regex::Start, Regex::Alt(branches.collect())]), format!("none of {words:?}"))
    }

    fn new(regex: Regex, source: String) -> Self {
        Self { relaxed: relax::relax(&regex), regex, source }
    }

    pub fn is_found_in(&self, text: &str, fuel: &mut Fuel) -> Result<bool, Exhausted> {
        search::is_found(&self.regex, text, fuel)
    }
}
