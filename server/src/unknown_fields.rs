//! Names in the log each field that clients send and the server ignores, once.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

use crate::log::{Entry, Log};

/// A client can make up names for ever.
const MAX_NAMES: usize = 64;
const MAX_CHARACTERS: usize = 64;

pub struct UnknownFields {
    named: Mutex<HashSet<String>>,
    log: Log,
}

impl UnknownFields {
    pub fn new(log: Log) -> Self {
        Self { named: Mutex::default(), log }
    }

    /// `prefix` is the path to the field's object. Its indices are left out, so that a list's items count as one.
    pub fn note(&self, prefix: &str, name: &str) {
        let mut named = self.named.lock().unwrap_or_else(PoisonError::into_inner);
        if named.len() >= MAX_NAMES {
            return;
        }
        let path = prefix.chars().filter(|character| !character.is_ascii_digit()).chain(name.chars());
        let path = String::from_iter(path.take(MAX_CHARACTERS));
        if !named.contains(&path) {
            let last = if named.len() + 1 == MAX_NAMES { "; no more will be named" } else { "" };
            (self.log)(Entry::Warning(&format!("ignoring the unknown field \"{}\"{last}", path.escape_default())));
            named.insert(path);
        }
    }
}
