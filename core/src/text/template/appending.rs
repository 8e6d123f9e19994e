//! Adds one list to another without copying a long one.
//!
//! A template cannot change a list, so it grows one with `all = all + [item]` for each message.

use std::sync::Arc;

use minijinja::value::{DynObject, Enumerator, Object, ObjectRepr, ValueKind};
use minijinja::{Error, State, Value};

use super::arguments::invalid;
use super::ledger::{Ledger, admit};
use super::values::{Extent, Measured};

/// The items of two flat lists. The head is shared with the lists that this one grew from.
#[derive(Debug)]
struct Appended {
    head: Value,
    tail: Value,
}

pub(super) fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) && !value.is_tuple()
}

/// `left + right`, where `right` is a list.
pub(super) fn append(state: &mut State, left: Value, right: Value) -> Result<Value, Error> {
    if !is_list(&left) {
        return Err(invalid("only a list can be added to a list"));
    }
    let left = admit(state, left)?;
    let parts = left.downcast_object_ref::<Measured>().and_then(|list| list.contents.downcast_ref::<Appended>());
    let (head, tail) = match parts {
        Some(Appended { head, tail }) => (head.clone(), concatenate(state, tail.clone(), right)?),
        None => (left, concatenate(state, Vec::<Value>::new().into(), right)?),
    };
    // With the tail kept to this length, an append copies about that many items on average.
    if length(&tail) >= length(&head).isqrt() {
        return concatenate(state, head, tail);
    }
    let [first, second] = [&head, &tail].map(Extent::of);
    let bytes = first.bytes.saturating_add(second.bytes - Extent::EMPTY_CONTAINER.bytes);
    Ledger::of(state).check(bytes)?;
    let extent = Extent { depth: first.depth.max(second.depth), bytes };
    let contents = DynObject::new(Arc::new(Appended { head, tail }));
    Ok(Value::from_object(Measured { contents, extent, is_group: false }))
}

fn concatenate(state: &mut State, first: Value, second: Value) -> Result<Value, Error> {
    admit(state, Value::make_one_shot_iterator(first.try_iter()?.chain(second.try_iter()?)))
}

fn length(list: &Value) -> usize {
    list.len().unwrap_or(0)
}

impl Object for Appended {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        match key.as_usize()?.checked_sub(length(&self.head)) {
            Some(index) => self.tail.as_object()?.get_value(&index.into()),
            None => self.head.as_object()?.get_value(key),
        }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(length(&self.head) + length(&self.tail))
    }
}
