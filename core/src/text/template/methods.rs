//! Python's string methods, where minijinja's compatibility layer lacks them or differs.

use minijinja::value::{Tuple, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::arguments::{bind, invalid};
use super::fuel::{pay_for_bytes, pay_for_parts};
use super::print;

pub(super) fn call(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let Some(text) = value.as_str() else { return pycompat::unknown_method_callback(state, value, method, arguments) };
    let only_argument = || from_args::<(&str,)>(arguments).map(|(argument,)| argument);
    // Fuel is charged by length, or a loop over a long text could run for minutes on little fuel.
    pay_for_bytes(state, text.len())?;
    Ok(match method {
        "strip" | "lstrip" | "rstrip" => strip(text, method, from_args::<(Option<&str>,)>(arguments)?.0).into(),
        "split" | "rsplit" => split(state, text, method == "rsplit", arguments)?,
        "removeprefix" => text.strip_prefix(only_argument()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(only_argument()?).unwrap_or(text).into(),
        "partition" | "rpartition" => {
            let separator = only_argument()?;
            let around = |(head, tail)| [head, separator, tail];
            let parts = match method {
                "partition" => text.split_once(separator).map_or([text, "", ""], around),
                _ => text.rsplit_once(separator).map_or(["", "", text], around),
            };
            Tuple::from(parts.map(Value::from)).into()
        }
        // The filter pays for the matches that there are, and the method for as many as there could be.
        "replace" => state.apply_filter("replace", &[std::slice::from_ref(value), arguments].concat())?,
        _ => {
            match method {
                "format" => pay_for_format(state, text, arguments)?,
                "splitlines" => pay_for_parts(state, text.lines())?,
                _ => {}
            }
            pycompat::unknown_method_callback(state, value, method, arguments)?
        }
    })
}

/// Pays as if every field held the longest argument, and every number in a field were a width.
fn pay_for_format(state: &State, format: &str, arguments: &[Value]) -> Result<(), Error> {
    let mut longest = 0;
    for argument in arguments {
        longest = longest.max(print::string(state, argument)?.len());
    }
    // A brace can be a field's fill character, so widths are sought backwards from each closing brace.
    let is_in_width = |character: char| character.is_ascii_alphanumeric() || ".,_%".contains(character);
    let ends = format.rsplit('}').skip(1).map(|before| &before[before.trim_end_matches(is_in_width).len()..]);
    let mut bytes = longest.saturating_mul(format.matches('{').count());
    for number in ends.flat_map(|end| end.split(|character: char| !character.is_ascii_digit())) {
        bytes = bytes.saturating_add(number.parse::<usize>().unwrap_or(0).saturating_mul(char::MAX.len_utf8()));
    }
    pay_for_bytes(state, bytes)
}

/// Python counts the four ASCII separators as whitespace; Unicode does not.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1C'..='\x1F').contains(&character)
}

pub(super) fn strip<'a>(text: &'a str, method: &str, characters: Option<&str>) -> &'a str {
    let unwanted = |character| characters.map_or_else(|| is_space(character), |set| set.contains(character));
    match method {
        "lstrip" => text.trim_start_matches(unwanted),
        "rstrip" => text.trim_end_matches(unwanted),
        _ => text.trim_matches(unwanted),
    }
}

fn split(state: &State, text: &str, from_end: bool, arguments: &[Value]) -> Result<Value, Error> {
    let [separator, limit] = bind(arguments, ["sep", "maxsplit"])?;
    let max_parts = limit.and_then(|limit| limit.as_usize()).unwrap_or(usize::MAX).saturating_add(1);
    match separator.as_ref().and_then(Value::as_str) {
        Some(separator) => pay_for_parts(state, text.splitn(max_parts, separator))?,
        None => pay_for_parts(state, text.split(is_space).filter(|word| !word.is_empty()).take(max_parts))?,
    }
    let mut parts: Vec<&str> = match separator.as_ref().map(Value::as_str) {
        None => words(text, from_end, max_parts),
        Some(None | Some("")) => return Err(invalid("the separator of a split must be a string, and not empty")),
        Some(Some(separator)) if from_end => text.rsplitn(max_parts, separator).collect(),
        Some(Some(separator)) => text.splitn(max_parts, separator).collect(),
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts.into_iter().collect())
}

/// Splits at runs of whitespace, in the order of the search. The last part keeps the whitespace on its far side.
fn words(mut rest: &str, from_end: bool, max_parts: usize) -> Vec<&str> {
    let mut parts = Vec::new();
    loop {
        rest = strip(rest, if from_end { "rstrip" } else { "lstrip" }, None);
        if rest.is_empty() {
            return parts;
        }
        let cut = if from_end { rest.rsplit_once(is_space).map(|(a, b)| (b, a)) } else { rest.split_once(is_space) };
        match cut {
            Some((word, remainder)) if parts.len() + 1 < max_parts => {
                parts.push(word);
                rest = remainder;
            }
            _ => {
                parts.push(rest);
                return parts;
            }
        }
    }
}
