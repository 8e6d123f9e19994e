//! A schema as a rule of llguidance's grammars.

mod alternatives;
mod complement;
mod lexer;
mod numbers;
mod rewrite;
mod shape;
mod strings;

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use self::rewrite::rewrite;
use super::Schema;
use super::parsed::budget::Budget;
use super::parsed::read::read;
use super::parsed::value::Types;

/// For each of two attempts at rewriting.
const REWRITING_STEPS: usize = 2_000_000;

impl Schema {
    /// `%json {...}`. Only a strict schema is refused for a keyword, with its place and the fix.
    pub(crate) fn rule(&self, budget: &mut Budget) -> Result<String, String> {
        let graph = read(self, budget)?;
        let mut attempt =
            |with_conditions| budget.lend(REWRITING_STEPS, 1, |fuel| rewrite(&graph, fuel, with_conditions).ok());
        let rewritten = if self.strict && is_plain(&self.keywords) {
            None
        } else {
            attempt(true)?.map_or_else(|| attempt(false), |exact| Ok(Some(exact)))?
        };
        let mut keywords = match rewritten {
            Some(Value::Object(rewritten)) => rewritten,
            _ if !self.strict => self.only_type(),
            Some(_) => return Err("no value can meet it; look for keywords that contradict each other".into()),
            None => self.keywords.clone(),
        };
        // With free whitespace, a model that wants to say something else pads for ever.
        let options = json!({
            "whitespace_flexible": false,
            "item_separator": ", ?",
            "key_separator": ": ?",
            // What llguidance passes over is checked at the end.
            "lenient": true,
        });
        keywords.insert("x-guidance".into(), options);
        let rule = format!("%json {}", Value::Object(keywords));
        budget.spend(rule.len()).map(|()| rule)
    }

    fn only_type(&self) -> Map<String, Value> {
        let name = self.keywords.get("type").filter(|name| name.as_str().and_then(Types::named).is_some());
        Map::from_iter(name.map(|name| ("type".into(), name.clone())))
    }
}

/// Whether llguidance enforces all of a schema as it is written.
fn is_plain(keywords: &Map<String, Value>) -> bool {
    let definitions = Vec::from_iter(keywords.get("$defs").and_then(Value::as_object).into_iter().flatten());
    let references = definitions.iter().map(|(name, _)| format!("#/$defs/{name}"));
    let places = HashMap::from_iter(references.zip(0..));
    // References that only lead forward make no cycle, which llguidance cannot intersect.
    let is_plain_definition = |(at, (_, schema)): (usize, &(_, &Value))| {
        schema.as_object().is_some_and(|keywords| has_plain_keywords(keywords, &places, at + 1))
    };
    has_plain_keywords(keywords, &places, 0) && definitions.iter().enumerate().all(is_plain_definition)
}

/// They may refer to the definitions from `first` on.
fn has_plain_keywords(keywords: &Map<String, Value>, places: &HashMap<String, usize>, first: usize) -> bool {
    let is_plain = |schema: &Value| {
        schema.is_boolean() || schema.as_object().is_some_and(|keywords| has_plain_keywords(keywords, places, first))
    };
    keywords.iter().all(|(name, value)| match (name.as_str(), value) {
        ("$defs" | "title" | "description" | "default" | "type" | "enum" | "const" | "required", _) => true,
        ("minItems" | "maxItems", count) => count.is_u64(),
        ("items" | "additionalProperties", schema) => is_plain(schema),
        ("prefixItems" | "allOf" | "anyOf", Value::Array(schemas)) => schemas.iter().all(is_plain),
        ("properties", Value::Object(schemas)) => schemas.values().all(is_plain),
        ("$ref", Value::String(reference)) => places.get(reference).is_some_and(|&place| place >= first),
        _ => false,
    })
}
