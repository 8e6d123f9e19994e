//! JSON schemas: their limits, what a grammar enforces of them, and the check of a finished answer.

#[cfg(feature = "grammar")]
mod parsed;
#[cfg(feature = "grammar")]
mod rule;
#[cfg(all(test, feature = "grammar"))]
mod tests;
#[cfg(feature = "grammar")]
mod validator;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[cfg(feature = "grammar")]
pub(super) use self::parsed::budget::Budget;

const MAX_DEPTH: usize = 48;
const MAX_VALUES: usize = 10_000;
/// The most properties in one object. Compiling takes time by their square.
const MAX_PROPERTIES: usize = 256;

/// A JSON schema.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Schema {
    /// As the caller wrote them.
    pub keywords: Map<String, Value>,
    /// Whether an answer that fails it is an error.
    pub strict: bool,
}

impl Schema {
    /// The keywords that every JSON object meets.
    pub fn any_object() -> Map<String, Value> {
        Map::from_iter([("type".into(), "object".into())])
    }

    /// Says what the limits are, if the schema is past them.
    pub fn check_size(&self) -> Result<(), String> {
        let properties =
            |object: &Map<String, Value>| object.get("properties").and_then(Value::as_object).map_or(0, Map::len);
        let mut level = Vec::from_iter(self.keywords.values());
        let mut values = 0;
        let mut widest = properties(&self.keywords);
        for _ in 0..MAX_DEPTH {
            values += level.len();
            widest = level.iter().filter_map(|value| value.as_object()).map(properties).fold(widest, usize::max);
            let inner = level.iter().flat_map(|value| {
                value.as_object().into_iter().flat_map(Map::values).chain(value.as_array().into_iter().flatten())
            });
            level = inner.collect();
        }
        if !level.is_empty() || values > MAX_VALUES || widest > MAX_PROPERTIES {
            return Err(format!(
                "may have {MAX_DEPTH} levels, {MAX_VALUES} values, and {MAX_PROPERTIES} properties in an object"
            ));
        }
        Ok(())
    }
}
