//! One argument of an XML call. Its value is bare, so only the tool's schema can say whether `42` is a string.

use serde_json::{Map, Value};

use super::cursor::{Cursor, Read};
use super::json::{JsonScanner, push_escaped};
use super::syntax::xml::{FUNCTION_END, PARAMETER, PARAMETER_END};

/// How many subschemas are looked at for one parameter, since references can loop.
const MAX_VISITS: usize = 256;

/// The JSON types that a parameter may have. With none, its schema does not say.
#[derive(Clone, Default)]
pub struct Types {
    string: bool,
    null: bool,
    boolean: bool,
    number: bool,
    array: bool,
    object: bool,
}

impl Types {
    /// Those of the property `key` in a tool's schema.
    pub fn of(root: &Map<String, Value>, key: &str) -> Self {
        let mut types = Self::default();
        let mut pending = Vec::from_iter(root.get("properties").and_then(|all| all.get(key)));
        for _ in 0..MAX_VISITS {
            let Some(schema) = pending.pop() else { break };
            let list = |keyword| schema[keyword].as_array().into_iter().flatten();
            for name in list("type").chain([&schema["type"]]).filter_map(Value::as_str) {
                types.add(name);
            }
            for value in list("enum").chain(schema.get("const")) {
                types.add(type_of(&value.to_string()));
            }
            pending.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(list));
            pending.extend(schema["$ref"].as_str().and_then(|reference| resolve(root, reference)));
        }
        types
    }

    fn flag(&mut self, name: &str) -> Option<&mut bool> {
        Some(match name {
            "string" => &mut self.string,
            "null" => &mut self.null,
            "boolean" => &mut self.boolean,
            "integer" | "number" => &mut self.number,
            "array" => &mut self.array,
            "object" => &mut self.object,
            _ => return None,
        })
    }

    fn add(&mut self, name: &str) {
        if let Some(flag) = self.flag(name) {
            *flag = true;
        }
    }

    fn has_only_string_or_null(&self) -> bool {
        !(self.boolean || self.number || self.array || self.object)
    }

    /// Whether a value may be text that is not JSON.
    pub fn may_be_string(&self) -> bool {
        self.string || (self.has_only_string_or_null() && !self.null)
    }

    /// Whether a value that starts with `text` is sure to be a string.
    fn is_string(&self, text: &str) -> bool {
        let may_be_null = self.null && ["null", "None"].iter().any(|null| null.starts_with(text));
        self.string && self.has_only_string_or_null() && !may_be_null
    }

    /// A whole value as JSON of another type than string, if it is one.
    fn typed(&mut self, text: &str) -> Option<String> {
        let json = JsonScanner::mend(text)?;
        let name = type_of(&json);
        let is_undeclared = !self.string;
        (name != "string" && (is_undeclared || self.flag(name).is_some_and(|flag| *flag))).then_some(json)
    }
}

fn resolve<'a>(root: &'a Map<String, Value>, reference: &str) -> Option<&'a Value> {
    let path = reference.strip_prefix("#/")?;
    let (first, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
    root.get(first)?.pointer(rest)
}

fn type_of(json: &str) -> &'static str {
    match json.bytes().next() {
        Some(b'"') => "string",
        Some(b'n') => "null",
        Some(b't' | b'f') => "boolean",
        Some(b'[') => "array",
        Some(b'{') => "object",
        _ => "number",
    }
}

/// A value in progress. A string is passed on as it is written, and any other type once it is whole.
#[derive(Clone)]
pub struct Parameter {
    types: Types,
    /// The value so far, until it is known to be a string.
    held: Option<String>,
}

impl Parameter {
    pub fn new(types: Types) -> Self {
        Self { types, held: Some(String::new()) }
    }

    /// Appends to `json` until the value is whole.
    pub fn read(&mut self, cursor: &mut Cursor, closers: &[&str], json: &mut String) -> Read<()> {
        while !eat_end(cursor, closers)? {
            let next = cursor.next()?;
            match &mut self.held {
                None => push_escaped(json, next),
                Some(held) => {
                    held.push(next);
                    if self.types.is_string(held) {
                        self.start_string(json);
                    }
                }
            }
        }
        if let Some(value) = self.held.as_deref().and_then(|held| self.types.typed(held)) {
            json.push_str(&value);
        } else {
            self.start_string(json);
            json.push('"');
        }
        Ok(())
    }

    fn start_string(&mut self, json: &mut String) {
        if let Some(held) = self.held.take() {
            json.push('"');
            held.chars().for_each(|character| push_escaped(json, character));
        }
    }
}

/// Passes the end of a value, with the line end before it. A closing tag counts only if the call goes on after it, so
/// that a value may quote one. Where the model left it out, the next tag ends the value.
fn eat_end(cursor: &mut Cursor, closers: &[&str]) -> Read<bool> {
    let mut ahead = *cursor;
    let starts_line = ahead.eat(&["\n"])?;
    let is_closed = ahead.eat(&[PARAMETER_END])?;
    if is_closed {
        ahead.skip_whitespace();
    }
    let is_end = ((is_closed || starts_line) && ahead.is_at(&[PARAMETER, FUNCTION_END])?)
        || (is_closed && ahead.is_at(closers)?);
    if is_end {
        *cursor = ahead;
    }
    Ok(is_end)
}
