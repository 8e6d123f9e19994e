//! Takes typed values out of a JSON object, so that every error names its field and no field is ignored in silence.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::error::{ApiError, ApiResult};
use crate::unknown_fields::UnknownFields;

pub struct Fields {
    /// Empty, or the path to this object with a final dot.
    prefix: String,
    left: Map<String, Value>,
    /// Where [`Self::finish`] reports. An object that was not reached through [`Self::child`] has nowhere.
    unknown: Option<Arc<UnknownFields>>,
}

impl Fields {
    pub fn top(left: Map<String, Value>, unknown: &Arc<UnknownFields>) -> Self {
        Self { prefix: String::new(), left, unknown: Some(Arc::clone(unknown)) }
    }

    pub fn at(path: &str, value: Value) -> ApiResult<Self> {
        let Value::Object(left) = value else { return Err(ApiError::invalid(path, "must be an object")) };
        Ok(Self { prefix: format!("{path}."), left, unknown: None })
    }

    fn nested(&self, path: &str, value: Value) -> ApiResult<Self> {
        Ok(Self { unknown: self.unknown.clone(), ..Self::at(path, value)? })
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn invalid(&self, name: &str, problem: impl Display) -> ApiError {
        ApiError::invalid(&self.path(name), problem)
    }

    pub fn missing(&self, name: &str) -> ApiError {
        self.invalid(name, "is required").quoting_nothing()
    }

    /// `null` is as good as absent.
    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.left.swap_remove(name).filter(|value| !value.is_null())
    }

    /// A field that stays to be taken.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.left.get(name).filter(|value| !value.is_null())
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<Option<T>> {
        self.value(name).map(|value| self.parse(name, value)).transpose()
    }

    pub fn parse<T: DeserializeOwned>(&self, name: &str, value: Value) -> ApiResult<T> {
        serde_json::from_value(value).map_err(|cause| self.invalid(name, format_args!("cannot be used: {cause}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<T> {
        self.take(name)?.ok_or_else(|| self.missing(name))
    }

    pub fn flag(&mut self, name: &str) -> ApiResult<bool> {
        Ok(self.take(name)? == Some(true))
    }

    pub fn within<T: DeserializeOwned + PartialOrd + Display>(
        &mut self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> ApiResult<Option<T>> {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => {
                let problem = format!("is {value}; it must be from {} to {}", range.start(), range.end());
                Err(self.invalid(name, problem).quoting_nothing())
            }
            value => Ok(value),
        }
    }

    pub fn child(&mut self, name: &str) -> ApiResult<Option<Self>> {
        self.value(name).map(|value| self.nested(&self.path(name), value)).transpose()
    }

    pub fn required_child(&mut self, name: &str) -> ApiResult<Self> {
        self.child(name)?.ok_or_else(|| self.missing(name))
    }

    /// The objects in a list, of which there are none if it is absent.
    pub fn children(&mut self, name: &str) -> ApiResult<Vec<Self>> {
        let items: Vec<Value> = self.take(name)?.unwrap_or_default();
        items
            .into_iter()
            .enumerate()
            .map(|(index, item)| self.nested(&format!("{}[{index}]", self.path(name)), item))
            .collect()
    }

    /// A list of parts, or a string that stands for one part of the type `kind`.
    pub fn text_or_children(&mut self, name: &str, kind: &str) -> ApiResult<Option<Vec<Self>>> {
        match self.peek(name) {
            None => Ok(None),
            Some(Value::Array(_)) => self.children(name).map(Some),
            Some(Value::String(_)) => {
                let part = json!({ "type": kind, "text": self.value(name) });
                Ok(Some(vec![Self::at(&self.path(name), part)?]))
            }
            Some(_) => Err(self.invalid(name, "must be a string or a list")),
        }
    }

    /// Accepts a field only with the value that asks for nothing.
    pub fn only(&mut self, name: &str, harmless: &Value) -> ApiResult<()> {
        match self.value(name) {
            Some(value) if value != *harmless => {
                Err(self.invalid(name, format_args!("is supported only as {harmless}")))
            }
            _ => Ok(()),
        }
    }

    /// Refuses fields that would change the answer, unless they are false or empty and so ask for nothing.
    pub fn refuse(&mut self, names: &[&str]) -> ApiResult<()> {
        let is_empty = |value: &Value| [json!(false), json!(""), json!([]), json!({})].contains(value);
        match names.iter().find(|name| self.value(name).is_some_and(|value| !is_empty(&value))) {
            Some(name) => Err(self.invalid(name, "is not supported; leave it out").code("unsupported_parameter")),
            None => Ok(()),
        }
    }

    /// Refuses any field that has not been taken. `supported` names those that could be.
    pub fn refuse_others(self, supported: &str) -> ApiResult<()> {
        match self.left.iter().find(|(_, value)| !value.is_null()) {
            Some((name, _)) => Err(self
                .invalid(name, format_args!("is not supported; there are {supported}"))
                .code("unsupported_parameter")),
            None => Ok(()),
        }
    }

    /// Ignores the fields that have not been taken. The log names those that are not known to change nothing.
    pub fn finish(self, harmless: &[&str]) {
        let Some(unknown) = &self.unknown else { return };
        for (name, _) in self.left.iter().filter(|(name, value)| !value.is_null() && !harmless.contains(&name.as_str()))
        {
            unknown.note(&self.prefix, name);
        }
    }
}
