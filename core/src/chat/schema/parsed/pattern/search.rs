//! Searches a text by following every position that a match can have reached at once.
//!
//! A backtracking engine can only limit its backtracks, and each of those may read the whole text.

use std::collections::BTreeSet;

use super::syntax::Regex;
use crate::chat::schema::parsed::fuel::{Exhausted, Fuel};

/// Offsets into the text, in characters, ascending.
type Positions = Vec<usize>;

pub fn is_found(regex: &Regex, text: &str, fuel: &mut Fuel) -> Result<bool, Exhausted> {
    let mut search = Search { text: text.chars().collect(), fuel };
    Ok(!search.ends(regex, search.everywhere())?.is_empty())
}

struct Search<'a> {
    text: Vec<char>,
    fuel: &'a mut Fuel,
}

impl Search<'_> {
    fn everywhere(&self) -> Positions {
        (0..=self.text.len()).collect()
    }

    /// Where the matches of `regex` that begin at one of `starts` end.
    fn ends(&mut self, regex: &Regex, mut starts: Positions) -> Result<Positions, Exhausted> {
        self.fuel.spend(1 + starts.len())?;
        if starts.is_empty() {
            return Ok(starts);
        }
        match regex {
            Regex::Class(class) => {
                let ranges = class.ranges();
                let is_member = |&next: &char| {
                    let first_to_reach = ranges.partition_point(|range| range.end() < next);
                    ranges.get(first_to_reach).is_some_and(|range| range.start() <= next)
                };
                starts.retain(|&at| self.text.get(at).is_some_and(is_member));
                starts.iter_mut().for_each(|at| *at += 1);
            }
            Regex::Concat(parts) => return parts.iter().try_fold(starts, |starts, part| self.ends(part, starts)),
            Regex::Alt(branches) => {
                let mut ends = BTreeSet::new();
                for branch in branches {
                    ends.extend(self.ends(branch, starts.clone())?);
                }
                return Ok(Vec::from_iter(ends));
            }
            Regex::Repeat { body, min, max } => return self.repeat(body, *min, *max, starts),
            Regex::Start => starts.retain(|&at| at == 0),
            Regex::End => starts.retain(|&at| at == self.text.len()),
            Regex::WordBoundary { negated } => {
                let in_word =
                    |at| self.text.get(at).is_some_and(|&next: &char| next.is_ascii_alphanumeric() || next == '_');
                starts.retain(|&at| ((at > 0 && in_word(at - 1)) != in_word(at)) != *negated);
            }
            Regex::Look { body, behind: true, negated } => {
                let ends = self.ends(body, self.everywhere())?;
                starts.retain(|at| ends.binary_search(at).is_ok() != *negated);
            }
            Regex::Look { body, behind: false, negated } => {
                let mut kept = Vec::new();
                for at in starts {
                    if self.ends(body, vec![at])?.is_empty() == *negated {
                        kept.push(at);
                    }
                }
                return Ok(kept);
            }
        }
        Ok(starts)
    }

    fn repeat(
        &mut self,
        body: &Regex,
        min: usize,
        max: Option<usize>,
        mut frontier: Positions,
    ) -> Result<Positions, Exhausted> {
        // With more rounds than characters some round matches nothing, and can do so any number of times.
        for _ in 0..min.min(self.text.len() + 1) {
            frontier = self.ends(body, frontier)?;
        }
        let mut reached = BTreeSet::from_iter(frontier.iter().copied());
        for _ in min..max.unwrap_or(usize::MAX) {
            frontier = self.ends(body, frontier)?;
            frontier.retain(|&at| reached.insert(at));
            if frontier.is_empty() {
                break;
            }
        }
        Ok(Vec::from_iter(reached))
    }
}
