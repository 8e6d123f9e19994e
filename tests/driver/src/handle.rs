//! Handles, and the objects that they stand for.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::status::{self, Result, fail};

/// What the API passes as an opaque pointer. Handles are never reused, so a stale one is always noticed.
pub type Handle = usize;

pub struct Table<T> {
    pub items: HashMap<Handle, T>,
    noun: &'static str,
}

impl<T> Table<T> {
    /// `noun` names the objects in errors.
    pub fn new(noun: &'static str) -> Self {
        Self { items: HashMap::new(), noun }
    }

    pub fn add(&mut self, item: T) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(16, Ordering::Relaxed);
        self.items.insert(handle, item);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        let missing =
            || fail(status::INVALID_HANDLE, format!("{handle:#x} is not a live {} of this context", self.noun));
        self.items.get_mut(&handle).map_or_else(missing, Ok)
    }

    pub fn remove(&mut self, handle: Handle) -> Result {
        self.get(handle)?;
        self.items.remove(&handle);
        Ok(())
    }
}
