//! The check of a finished answer.

use super::Schema;

pub(crate) struct Validator;

impl Schema {
    pub(crate) fn validator(&self) -> Result<Validator, String> {
        Ok(Validator)
    }
}

impl Validator {
    pub(crate) fn check(&self, json: &str) -> Result<(), String> {
        serde_json::from_str::<serde::de::IgnoredAny>(json).map(drop).map_err(|cause| cause.to_string())
    }
}
