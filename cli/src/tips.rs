//! Keeps the parser from pointing to a flag that only looks like the unknown one.

use clap::error::{ContextKind, ContextValue};

/// `error`, without a suggestion that is more than a slip away from what was typed.
pub fn without_false_tip(mut error: clap::Error) -> clap::Error {
    if let Some(ContextValue::String(given)) = error.get(ContextKind::InvalidArg)
        && let Some(ContextValue::String(suggested)) = error.get(ContextKind::SuggestedArg)
        && !is_slip(given, suggested)
    {
        error.remove(ContextKind::SuggestedArg);
        // The usage line shows the suggestion too.
        error.remove(ContextKind::Usage);
    }
    error
}

/// Whether `given` is `flag` with a letter dropped, added or swapped with the next, or with its last word cut short.
/// A changed letter may make another word, as in `--served-name`, and so may any slip in a name of a few letters.
fn is_slip(given: &str, flag: &str) -> bool {
    let given = given.to_ascii_lowercase().replace('_', "-");
    let flag = flag.replace('_', "-");
    let is_cut_short = flag.strip_prefix(&given).is_some_and(|rest| !rest.contains('-'));
    let has_changed_letter = strsim::hamming(&given, &flag) == Ok(1);
    let is_typo = strsim::osa_distance(&given, &flag) <= 1 && !has_changed_letter;
    given.len() >= "--port".len() && (is_cut_short || is_typo)
}
