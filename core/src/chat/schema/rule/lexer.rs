//! Asks llguidance's regular expressions what its compiler will ask, which refuses a whole schema if it gets no answer.

use llguidance::derivre::{RegexAst, RegexBuilder};

use crate::chat::schema::parsed::fuel::{Exhausted, Fuel};

/// Half of what llguidance allows, since the cost depends on the order of the search.
const LEXER_FUEL: u64 = 5_000;
const STEPS_PER_LEXER_FUEL: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Overlap {
    Empty,
    Inhabited,
    Unknown,
}

/// Whether some text has a match of each of `patterns`. They must be short: only the search is bounded.
pub fn overlap(patterns: &[&str], fuel: &mut Fuel) -> Result<Overlap, Exhausted> {
    fuel.spend(100 + patterns.iter().map(|pattern| pattern.len()).sum::<usize>())?;
    let mut builder = RegexBuilder::new();
    let each = patterns.iter().map(|&pattern| RegexAst::SearchRegex(pattern.into()));
    let Ok(all) = builder.mk(&RegexAst::And(each.collect())) else { return Ok(Overlap::Unknown) };
    if builder.exprset().is_positive(all) {
        return Ok(Overlap::Inhabited);
    }
    let Ok(mut regex) = builder.into_regex_limited(all, LEXER_FUEL) else {
        return fuel.spend(STEPS_PER_LEXER_FUEL * LEXER_FUEL as usize).map(|()| Overlap::Unknown);
    };
    fuel.spend(STEPS_PER_LEXER_FUEL * regex.cost() as usize)?;
    Ok(if regex.always_empty() { Overlap::Empty } else { Overlap::Inhabited })
}
