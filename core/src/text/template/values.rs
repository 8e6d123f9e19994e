//! The lists, maps and namespaces that a template sees.
//!
//! minijinja prints, compares and drops a value by recursion, and prints a shared part once for each mention. So every
//! list and map knows its extent, and whatever can change after it was measured is behind a handle that hides it.

use std::cmp::Ordering;
use std::fmt;
use std::sync::{Arc, Weak};

use minijinja::value::{DynObject, Enumerator, Object, ObjectRepr, Serde};
use minijinja::{Error, State, Value};

/// About what one value takes in a list or a map, apart from its text.
pub(super) const ITEM_BYTES: usize = 32;

/// How large a value would be if it shared nothing.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub depth: usize,
    pub bytes: usize,
}

impl Extent {
    pub const EMPTY_CONTAINER: Self = Self { depth: 1, bytes: 4 * ITEM_BYTES };

    /// The extent of `value`, taking any object but a [`Measured`] one to be empty.
    pub fn of(value: &Value) -> Self {
        match value.downcast_object_ref::<Measured>() {
            Some(measured) => measured.extent,
            None => Self { depth: 0, bytes: ITEM_BYTES + value.as_str().map_or(0, str::len) },
        }
    }

    pub fn add_item(&mut self, item: Self) {
        self.depth = self.depth.max(item.depth + 1);
        self.bytes = self.bytes.saturating_add(item.bytes);
    }
}

/// A list or a map that never changes.
pub(super) struct Measured {
    pub contents: DynObject,
    pub extent: Extent,
    /// Whether it is a pair from `groupby`, whose two items have names.
    pub is_group: bool,
}

impl Measured {
    pub fn from_json(json: &serde_json::Value) -> Value {
        let serde_json::Value::Object(fields) = json else {
            return json.as_array().map_or_else(|| Serde(json).into(), |items| Self::from_json_items(items));
        };
        let pairs =
            Vec::from_iter(fields.iter().map(|(key, field)| (Value::from(key.as_str()), Self::from_json(field))));
        let mut extent = Extent::EMPTY_CONTAINER;
        pairs.iter().flat_map(|(key, field)| [key, field]).for_each(|item| extent.add_item(Extent::of(item)));
        Value::from_object(Self { contents: map(pairs), extent, is_group: false })
    }

    pub fn from_json_items(items: &[serde_json::Value]) -> Value {
        let items = Vec::from_iter(items.iter().map(Self::from_json));
        let mut extent = Extent::EMPTY_CONTAINER;
        items.iter().for_each(|item| extent.add_item(Extent::of(item)));
        Value::from_object(Self { contents: DynObject::new(Arc::new(items)), extent, is_group: false })
    }
}

/// minijinja's own map, which keeps the order of its keys.
pub(super) fn map(pairs: impl IntoIterator<Item = (Value, Value)>) -> DynObject {
    Value::from_pairs(pairs).as_object().expect("a map is an object").clone()
}

impl fmt::Debug for Measured {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(&self.contents, formatter)
    }
}

impl Object for Measured {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        self.contents.repr()
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        key.as_str().map_or_else(|| self.contents.get_value(key), |name| self.get_value_by_str(name))
    }

    fn get_value_by_str(self: &Arc<Self>, name: &str) -> Option<Value> {
        match name {
            "grouper" if self.is_group => self.contents.get_value(&0.into()),
            "list" if self.is_group => self.contents.get_value(&1.into()),
            _ => self.contents.get_value_by_str(name),
        }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.contents.enumerate()
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        self.contents.enumerator_len()
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.contents.render(formatter)
    }
}

/// A namespace, or a `loop` that is kept in another value. As in Jinja, it has attributes and cannot be iterated.
///
/// The ledger owns the target, so a chain of these is dropped link by link, and a ring is dropped too.
pub(super) struct Handle(pub Weak<Value>);

impl Handle {
    /// What `value` stands for, if it is a handle, or else itself.
    pub fn open(value: &Value) -> Value {
        value.downcast_object_ref::<Self>().map_or_else(|| value.clone(), Self::target)
    }

    fn target(&self) -> Value {
        self.0.upgrade().map(Arc::unwrap_or_clone).unwrap_or_default()
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("<Namespace>")
    }
}

impl Object for Handle {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.target().as_object()?.get_value(key)
    }

    fn call_method(self: &Arc<Self>, state: &mut State, method: &str, arguments: &[Value]) -> Result<Value, Error> {
        self.target().call_method(state, method, arguments)
    }

    fn custom_cmp(self: &Arc<Self>, other: &DynObject) -> Option<Ordering> {
        Some(self.0.as_ptr().cmp(&other.downcast_ref::<Self>()?.0.as_ptr()))
    }
}
