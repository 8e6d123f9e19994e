//! Flags whose value is a JSON object.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use halfbyte::internal::check_grammar;
use halfbyte_core::chat::Grammar;
use halfbyte_core::checkpoint::merge_json;
use serde_json::{Map, Value};

use crate::input;

pub type Object = Map<String, Value>;

pub fn object(text: &str) -> Result<Object, String> {
    serde_json::from_str(text).map_err(|cause| format!("it must be a JSON object: {cause}"))
}

/// The objects of a flag that was repeated, as one. Later values win.
pub fn merged(objects: &[Object]) -> Object {
    let mut all = Object::new();
    for object in objects {
        merge_json(&mut all, object);
    }
    all
}

/// The schema that `--json-schema` holds or names, if it can be enforced.
pub fn read_schema(argument: &str) -> Result<Object> {
    let is_inline = argument.trim_start().starts_with(['{', '[']);
    let (name, text) = match is_inline {
        true => ("--json-schema", argument.to_owned()),
        false => (argument, input::read_text(argument, input::open(Path::new(argument))?)?),
    };
    let schema: Object = serde_json::from_str(&text)
        .map_err(|cause| anyhow!(r#"{name}: {cause}; give a JSON schema, such as {{"type": "object"}}"#))?;
    // `schema` is no keyword, so OpenAI's wrapper would pass for a schema that allows anything.
    let is_wrapped = schema.get("schema").is_some_and(Value::is_object) && !schema.contains_key("properties");
    ensure!(!is_wrapped, "{name}: has the schema inside `schema`; give only that part");
    let checked = Grammar::of_schema(&schema).and_then(|grammar| check_grammar(&grammar));
    checked.map_err(|problem| anyhow!(problem.message(name, |_| None)))?;
    Ok(schema)
}
