//! Writes a shape's strings and key patterns for llguidance, with as many of their patterns as it can intersect.

use indexmap::IndexSet;
use serde_json::{Map, Value, json};

use super::lexer::{Overlap, overlap};
use super::shape::Shape;
use crate::chat::schema::parsed::fuel::{Exhausted, Fuel};
use crate::chat::schema::parsed::graph::Keyword;
use crate::chat::schema::parsed::pattern::Pattern;
use crate::chat::schema::parsed::value::Types;

/// A longer pattern, or more key patterns, go to llguidance unexamined, where a trial bounds their cost.
const MAX_EXAMINED_BYTES: usize = 1024;
const MAX_EXAMINED_KEY_PATTERNS: usize = 32;
/// The largest count in a regular expression.
const MAX_LENGTH: u64 = u32::MAX as u64 - 1;

fn is_long(pattern: &Pattern) -> bool {
    pattern.source.len() > MAX_EXAMINED_BYTES
}

/// Those that the schema spells out come before the formats.
fn patterns(shape: &Shape) -> Vec<&Pattern> {
    let spelled =
        shape.each().filter_map(|keyword| if let Keyword::Pattern(own) = keyword { Some(&**own) } else { None });
    let formats = shape.each().filter_map(|keyword| if let Keyword::Format(own) = keyword { Some(*own) } else { None });
    spelled.chain(formats).collect()
}

fn lengths(shape: &Shape) -> (u64, Option<u64>) {
    let (min, max) = shape.size(Types::STRING);
    (min.min(MAX_LENGTH), max.filter(|&max| max <= MAX_LENGTH))
}

fn length_pattern((min, max): (u64, Option<u64>)) -> String {
    format!("^(?s:.{{{min},{}}})$", max.map(|max| max.to_string()).unwrap_or_default())
}

fn words_pattern<'a>(words: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(words.map(|word| format!("^{}$", regex_syntax::escape(word)))).join("|")
}

/// Gives nothing if no string has the shape.
pub fn write(shape: &Shape, fuel: &mut Fuel) -> Result<Option<Value>, Exhausted> {
    let patterns = patterns(shape);
    let (min, max) = lengths(shape);
    let length = length_pattern((min, max));
    let wanted =
        patterns.iter().flat_map(|pattern| &pattern.relaxed).chain(((min, max) != (0, None)).then_some(&length));
    let wanted = wanted.map(|pattern| fuel.spend_on(pattern).map(|()| pattern.as_str()));
    let mut kept = Vec::from_iter(wanted.collect::<Result<IndexSet<_>, _>>()?);
    if !patterns.is_empty() && !patterns.iter().any(|pattern| is_long(pattern)) {
        let Some(decidable) = decidable(kept, fuel)? else { return Ok(None) };
        kept = decidable;
    }
    let mut schema = json!({ "type": "string" });
    if kept.pop_if(|last| *last == length).is_some() {
        schema["minLength"] = min.into();
        if let Some(max) = max {
            schema["maxLength"] = max.into();
        }
    }
    if !kept.is_empty() {
        schema["allOf"] = kept.iter().map(|pattern| json!({ "type": "string", "pattern": pattern })).collect();
    }
    Ok(Some(schema))
}

/// The patterns that llguidance can find a common text of, with a preference for the first. None, if there is no text.
fn decidable<'a>(wanted: Vec<&'a str>, fuel: &mut Fuel) -> Result<Option<Vec<&'a str>>, Exhausted> {
    match overlap(&wanted, fuel)? {
        Overlap::Empty => return Ok(None),
        Overlap::Inhabited => return Ok(Some(wanted)),
        Overlap::Unknown => {}
    }
    let mut kept = Vec::new();
    for pattern in wanted {
        kept.push(pattern);
        match overlap(&kept, fuel)? {
            Overlap::Empty => return Ok(None),
            Overlap::Inhabited => {}
            Overlap::Unknown => drop(kept.pop()),
        }
    }
    Ok(Some(kept))
}

/// One pattern for the strings of `shape`, since `patternProperties` cannot intersect several.
pub fn key_pattern(shape: &Shape) -> String {
    match (shape.values(), patterns(shape).first()) {
        (Some(values), _) => words_pattern(values.iter().filter_map(Value::as_str)),
        (None, Some(pattern)) => pattern.relaxed[0].clone(),
        (None, None) => length_pattern(lengths(shape)),
    }
}

/// llguidance refuses `patternProperties` unless it can prove that no key matches two.
pub fn may_overlap(key_patterns: &[&Pattern], fuel: &mut Fuel) -> Result<bool, Exhausted> {
    if key_patterns.len() > MAX_EXAMINED_KEY_PATTERNS || key_patterns.iter().any(|pattern| is_long(pattern)) {
        return Ok(false);
    }
    for (at, last) in key_patterns.iter().enumerate() {
        for first in &key_patterns[..at] {
            if overlap(&[&first.relaxed[0], &last.relaxed[0]], fuel)? != Overlap::Empty {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

pub fn may_match(key_pattern: &str, properties: &Map<String, Value>, fuel: &mut Fuel) -> Result<bool, Exhausted> {
    let names = words_pattern(properties.keys().map(String::as_str));
    fuel.spend_on(&names)?;
    let is_too_long = key_pattern.len() > MAX_EXAMINED_BYTES;
    Ok(!properties.is_empty() && (is_too_long || overlap(&[key_pattern, &names], fuel)? != Overlap::Empty))
}
