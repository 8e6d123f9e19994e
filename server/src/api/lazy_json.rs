//! JSON that is written only as it is sent. As a `Value`, log-probabilities take a hundred times their own memory.

use std::fmt::Display;
use std::iter::{once, once_with};

use serde_json::{Map, Value};

/// A JSON text, as an iterator of its fragments.
pub struct LazyJson(Box<dyn Iterator<Item = String> + Send>);

impl LazyJson {
    /// The names must need no escapes.
    pub fn object<Name: Display>(fields: impl IntoIterator<Item = (Name, Self), IntoIter: Send + 'static>) -> Self {
        Self::enclose(["{", "}"], fields.into_iter().map(|(name, value)| once(format!("\"{name}\":")).chain(value)))
    }

    /// `object` with more fields, which replace any of the same name. No name may need escapes.
    pub fn extend(object: Value, more: impl IntoIterator<Item = (&'static str, Self)>) -> Self {
        let more = Vec::from_iter(more.into_iter().map(|(name, value)| (name.to_owned(), value)));
        let mut own = if let Value::Object(fields) = object { fields } else { Map::new() };
        own.retain(|name, _| more.iter().all(|(other, _)| other != name));
        Self::object(own.into_iter().map(|(name, value)| (name, value.into())).chain(more))
    }

    /// Text that is JSON already.
    pub fn verbatim(json: impl AsRef<str> + Send + 'static) -> Self {
        Self(Box::new(once_with(move || json.as_ref().to_owned())))
    }

    pub fn list(items: impl IntoIterator<Item: Into<Self>, IntoIter: Send + 'static>) -> Self {
        Self::enclose(["[", "]"], items.into_iter().map(|item| -> Self { item.into() }))
    }

    fn enclose(
        [open, close]: [&str; 2],
        members: impl Iterator<Item: Iterator<Item = String> + Send + 'static> + Send + 'static,
    ) -> Self {
        let separated = members.enumerate().flat_map(|(index, member)| {
            let comma = (index > 0).then(|| ",".to_owned());
            comma.into_iter().chain(member)
        });
        Self(Box::new(once(open.to_owned()).chain(separated).chain([close.to_owned()])))
    }
}

impl From<Value> for LazyJson {
    fn from(value: Value) -> Self {
        Self(Box::new(once(value.to_string())))
    }
}

impl Default for LazyJson {
    fn default() -> Self {
        Value::Null.into()
    }
}

impl Iterator for LazyJson {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        self.0.next()
    }
}
