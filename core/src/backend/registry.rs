//! Storage for what a backend hands out ids to.

use std::collections::HashMap;

use crate::{Error, Result};

/// Holds a backend's programs or unread results under ids that are never reused.
pub struct Registry<T> {
    next: u64,
    entries: HashMap<u64, T>,
}

impl<T> Default for Registry<T> {
    fn default() -> Self {
        Self { next: 0, entries: HashMap::new() }
    }
}

impl<T> Registry<T> {
    /// Stores `entry` and returns its id.
    pub fn insert(&mut self, entry: T) -> u64 {
        self.next += 1;
        self.entries.insert(self.next, entry);
        self.next
    }

    /// Borrows an entry.
    pub fn get_mut(&mut self, id: u64) -> Result<&mut T> {
        self.entries.get_mut(&id).ok_or_else(released)
    }

    /// Takes an entry out.
    pub fn remove(&mut self, id: u64) -> Result<T> {
        self.entries.remove(&id).ok_or_else(released)
    }
}

fn released() -> Error {
    Error::Backend("a program or ticket was used after its release".into())
}
