//! Reads what Python sends as JSON. Unlike a walk over its objects, that needs no GIL, and has a limit on nesting.

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub fn decode<T: DeserializeOwned>(json: &str) -> Result<T> {
    // By way of a `Value`, errors have no line and column of a text that the user never saw.
    let value: Value = serde_json::from_str(json).ok().context("an argument is nested over 128 deep, or is no JSON")?;
    serde_path_to_error::deserialize(value)
        .map_err(|cause| anyhow!("`{}` cannot be used: {}", cause.path(), cause.inner()))
}
