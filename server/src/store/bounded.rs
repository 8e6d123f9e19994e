//! Values that outlive their request. They are kept in memory, within a number of bytes, and apart for each API key.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lru::LruCache;

/// The index of a request's API key, or `None` on a server that has no keys.
pub type Owner = Option<usize>;

pub struct Store<T> {
    max_bytes: usize,
    shelves: Mutex<HashMap<Owner, Shelf<T>>>,
}

/// One owner's values by id, each with its bytes.
struct Shelf<T> {
    values: LruCache<String, (Arc<T>, usize)>,
    bytes: usize,
}

impl<T> Store<T> {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, shelves: Mutex::default() }
    }

    /// Room is made at the cost of the owner who holds the most, so that a busy key does not push out a quiet one's values.
    pub fn insert(&self, owner: Owner, id: String, value: T, bytes: usize) {
        let mut shelves = self.shelves();
        let shelf = shelves.entry(owner).or_insert_with(|| Shelf { values: LruCache::unbounded(), bytes: 0 });
        shelf.bytes += bytes;
        shelf.bytes -= shelf.values.put(id, (Arc::new(value), bytes)).map_or(0, |(_, replaced)| replaced);

        while shelves.values().map(|shelf| shelf.bytes).sum::<usize>() > self.max_bytes
            && let Some(fullest) = shelves.values_mut().max_by_key(|shelf| shelf.bytes)
            && let Some((_, (_, freed))) = fullest.values.pop_lru()
        {
            fullest.bytes -= freed;
        }
    }

    /// It counts as a use.
    pub fn get(&self, owner: Owner, id: &str) -> Option<Arc<T>> {
        self.shelves().get_mut(&owner)?.values.get(id).map(|(value, _)| Arc::clone(value))
    }

    pub fn remove(&self, owner: Owner, id: &str) -> Option<Arc<T>> {
        let mut shelves = self.shelves();
        let shelf = shelves.get_mut(&owner)?;
        let (value, freed) = shelf.values.pop(id)?;
        shelf.bytes -= freed;
        Some(value)
    }

    fn shelves(&self) -> MutexGuard<'_, HashMap<Owner, Shelf<T>>> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(values: &[(usize, &str, usize)]) -> Store<()> {
        let store = Store::new(100);
        values.iter().for_each(|&(key, id, bytes)| store.insert(Some(key), id.into(), (), bytes));
        store
    }

    fn held(store: &Store<()>, key: usize) -> String {
        "abcde".chars().filter(|id| store.get(Some(key), &id.to_string()).is_some()).collect()
    }

    #[test]
    fn the_least_recently_used_value_makes_room() {
        let store = filled(&[(0, "a", 40), (0, "b", 30), (0, "c", 30)]);
        store.get(Some(0), "a");
        store.insert(Some(0), "d".into(), (), 1);
        assert_eq!(held(&store, 0), "acd");
    }

    #[test]
    fn a_busy_key_pushes_out_only_its_own_values() {
        let store = filled(&[(0, "a", 30), (1, "b", 30), (1, "c", 30), (1, "d", 30), (1, "e", 30)]);
        assert_eq!([held(&store, 0), held(&store, 1)], ["a", "de"]);
    }

    #[test]
    fn only_the_owner_removes_a_value_and_that_frees_its_bytes() {
        let store = filled(&[(0, "a", 50), (0, "b", 50)]);
        assert!(store.remove(Some(1), "b").is_none() && store.remove(Some(0), "b").is_some());
        store.insert(Some(0), "c".into(), (), 50);
        assert_eq!(held(&store, 0), "ac");
    }
}
