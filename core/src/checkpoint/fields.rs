//! Typed access to a JSON object, with errors that name the file and the field.

use fancy_regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Document, Documents};
use crate::{Error, Result};

#[derive(Clone)]
pub struct Fields<'a> {
    document: &'a Document,
    object: Map<String, Value>,
}

impl<'a> Fields<'a> {
    pub fn of(documents: &'a Documents, name: &str) -> Result<Option<Self>> {
        let Some(document) = documents.get(name) else { return Ok(None) };
        let object = document.json().or_else(|error| with_python_floats(document.text()).ok_or(error))?;
        Ok(Some(Self { document, object }))
    }

    pub fn object_mut(&mut self) -> &mut Map<String, Value> {
        &mut self.object
    }

    pub fn error(&self, problem: impl ToString) -> Error {
        self.document.error(problem)
    }

    pub fn unsupported(&self, what: impl std::fmt::Display, supported: &str) -> Error {
        self.error(format!("{what} is not supported; halfbyte runs {supported}"))
    }

    /// The name of the file, without its folder.
    pub fn file(&self) -> &str {
        self.document.name()
    }

    /// A field and its value, for a message.
    pub fn quote(&self, name: &str) -> String {
        match self.object.get(name).unwrap_or(&Value::Null) {
            Value::String(word) => format!("`{name}` `{word}`"),
            value => format!("`{name}` {value}"),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.object.keys().map(String::as_str)
    }

    /// Whether the field is written at all, even as `null`.
    pub fn mentions(&self, name: &str) -> bool {
        self.object.contains_key(name)
    }

    /// A field that is absent or `null` gives `None`.
    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.object.get(name) else { return Ok(None) };
        serde_json::from_value(value.clone()).map_err(|cause| self.error(format!("`{name}`: {cause}")))
    }

    pub fn missing(&self, name: &str) -> Error {
        self.error(format!("`{name}` is missing; copy it from the model's original settings"))
    }

    /// A string field, in lower case.
    pub fn word(&self, name: &str) -> Result<Option<String>> {
        Ok(self.optional::<String>(name)?.map(|word| word.to_lowercase()))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.optional(name)?.unwrap_or(false))
    }

    /// A whole number from 1 to `limit`.
    pub fn count(&self, name: &str, limit: usize) -> Result<Option<usize>> {
        match self.optional::<f64>(name)? {
            Some(count) if count < 1.0 || count > limit as f64 || count.fract() != 0.0 => {
                Err(self.error(format!("`{name}` is {count}; it must be a whole number from 1 to {limit}")))
            }
            count => Ok(count.map(|count| count as usize)),
        }
    }

    /// Like [`Self::count`], for a field that must be there.
    pub fn size(&self, name: &str, limit: usize) -> Result<usize> {
        self.count(name, limit)?.ok_or_else(|| self.missing(name))
    }

    /// Refuses a string field that is given and is none of `supported`.
    pub fn expect_word(&self, name: &str, supported: &[&str], what: &str) -> Result<()> {
        match self.word(name)?.filter(|word| !supported.contains(&word.as_str())) {
            Some(word) => Err(self.unsupported(format_args!("{what} `{word}`"), &supported.join(", "))),
            None => Ok(()),
        }
    }

    /// Refuses an option that is given and has any other value.
    pub fn expect(&self, name: &str, supported: Value) -> Result<()> {
        let is_same =
            |value: &Value| *value == supported || value.as_f64().is_some_and(|x| Some(x) == supported.as_f64());
        match self.optional::<Value>(name)?.filter(|value| !is_same(value)) {
            Some(value) => {
                Err(self.unsupported(format_args!("`{name}` {value}"), &format!("models where it is {supported}")))
            }
            None => Ok(()),
        }
    }

    /// Refuses a feature that is given and is not empty or false.
    pub fn expect_unused(&self, name: &str, supported: &str) -> Result<()> {
        let is_used = |value: Value| value != false && value.as_object().is_none_or(|settings| !settings.is_empty());
        if self.optional(name)?.is_some_and(is_used) {
            return Err(self.unsupported(format_args!("quantization with `{name}`"), supported));
        }
        Ok(())
    }

    pub fn positive(&self, name: &str) -> Result<Option<f64>> {
        match self.optional::<f64>(name)? {
            Some(number) if number <= 0.0 => Err(self.error(format!("`{name}` is {number}; it must be above 0"))),
            number => Ok(number),
        }
    }

    pub fn child(&self, name: &str) -> Result<Option<Self>> {
        Ok(self.optional(name)?.map(|object| Self { document: self.document, object }))
    }

    /// Like [`Self::child`], for an object that must be there.
    pub fn required_child(&self, name: &str) -> Result<Self> {
        self.child(name)?.ok_or_else(|| self.missing(name))
    }

    /// This object, with `defaults` for the fields that it does not mention.
    pub fn with_defaults(&self, defaults: impl IntoIterator<Item = (&'static str, Value)>) -> Self {
        let mut fields = self.clone();
        for (name, value) in defaults {
            fields.object.entry(name).or_insert(value);
        }
        fields
    }

    /// The language model's settings: those in `text_config` with what it inherits, or else these.
    pub fn text_config(&self) -> Result<Self> {
        let inherited = ["tie_word_embeddings", "dtype", "torch_dtype"].into_iter();
        let inherited = inherited.filter_map(|name| Some((name, self.object.get(name)?.clone())));
        Ok(self.child("text_config")?.map_or_else(|| self.clone(), |nested| nested.with_defaults(inherited)))
    }

    /// Like [`Self::text_config`], for a model that always nests them.
    pub fn text_config_or_missing(&self) -> Result<Self> {
        self.required_child("text_config").and_then(|_| self.text_config())
    }

    /// Every field, each of which must be an object.
    pub fn children(&self) -> Result<Vec<Self>> {
        self.object.keys().filter_map(|name| self.child(name).transpose()).collect()
    }

    /// This object, then the language model's own where a wrapper nests one.
    pub fn with_nested(&self) -> Result<Vec<Self>> {
        Ok([Some(self.clone()), self.child("llm_config")?, self.child("text_config")?].into_iter().flatten().collect())
    }
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. As strings they are an error only in a number that is read.
fn with_python_floats(text: &str) -> Option<Map<String, Value>> {
    let string_or_float = Regex::new(r#""((?:[^"\\]|\\.)*)"|(-?Infinity|NaN)"#).ok()?;
    serde_json::from_str(&string_or_float.try_replacen(text, 0, r#""${1}${2}""#).ok()?).ok()
}
