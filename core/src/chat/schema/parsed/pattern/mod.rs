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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Random;

    fn parse(source: &str) -> Pattern {
        Pattern::parse(source, &mut Fuel(usize::MAX)).unwrap()
    }

    fn is_found(pattern: &Pattern, text: &str) -> bool {
        pattern.is_found_in(text, &mut Fuel(usize::MAX)).unwrap()
    }

    fn random_source(random: &mut Random, depth: usize) -> String {
        let atoms = ["a", "b", " ", ".", "[^a]", "a?", ".*", "^", "$", r"\b", "(?<=a)", "(?<!b)"];
        if depth == 0 {
            return atoms[random.below(atoms.len())].into();
        }
        let [first, second] = [(); 2].map(|()| random_source(random, depth - 1));
        match random.below(9) {
            0 => format!("({first}|{second})"),
            1 => format!("({first}b?)*"),
            2 => format!("({first}.){{2,3}}"),
            3 => format!("^(?={first}){second}"),
            4 => format!("^(?!{first}){second}"),
            5 => format!("(?!{first}){second}"),
            _ => first + &second,
        }
    }

    #[test]
    fn a_search_agrees_with_backtracking_and_a_relaxed_pattern_loses_no_match() {
        let mut random = Random::new(0);
        for _ in 0..300 {
            let source = random_source(&mut random, 3);
            let pattern = parse(&source);
            let backtracking = fancy_regex::Regex::new(&source).unwrap();
            let relaxed = Vec::from_iter(pattern.relaxed.iter().map(|text| fancy_regex::Regex::new(text).unwrap()));
            for length in (0..7).cycle().take(28) {
                let text = String::from_iter((0..length).map(|_| ['a', 'b', ' '][random.below(3)]));
                let expected = backtracking.is_match(&text).unwrap();
                assert_eq!(is_found(&pattern, &text), expected, "{source} in {text:?}");
                assert!(!expected || relaxed.iter().all(|each| each.is_match(&text).unwrap()), "{source} in {text:?}");
            }
        }
    }

    #[test]
    fn a_pattern_means_what_it_does_in_javascript() {
        let cases = [
            (r"^\d\w$", "1_", "١é"),
            (r"^[\w-.]+$", "a-.", "/"),
            (r"^[+-\d]+$", "+-1", ","),
            (r"^[--/]$", ".", "0"),
            (r"^[a[&&~~]+$", "[&~a", "b"),
            (r"^[^]$|[]", "\n", "ab"),
            (r"^\<\cJ\0\u00e9\/$", "<\n\0é/", ""),
            (r"^a{2}.$", "aa-", "aa\r"),
        ];
        for (source, matching, other) in cases {
            assert!(is_found(&parse(source), matching) && !is_found(&parse(source), other), "{source}");
        }
    }
}
