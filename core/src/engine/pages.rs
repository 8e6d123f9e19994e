//! Hands out KV pages, and remembers full ones so that a later request with the same prefix can share them.

use std::collections::{BTreeMap, HashMap};

use crate::TokenId;
use crate::step::{PAGE_TOKENS, PageId};

/// Stands for the exact tokens from position 0 to the end of some page. Never reused, so it cannot collide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Prefix(u64);

/// A full page's content.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub before: Prefix,
    pub tokens: [TokenId; PAGE_TOKENS],
    /// The position and digest of each tile that starts in it.
    pub tiles: Vec<(usize, [u8; 32])>,
}

#[derive(Default)]
struct Page {
    holders: usize,
    key: Option<Key>,
    released_at: u64,
}

pub struct Pages {
    capacity: usize,
    /// Every page used so far. Growing this last keeps untouched memory untouched.
    pages: Vec<Page>,
    /// Pages with no holder and nothing worth keeping.
    blank: Vec<PageId>,
    /// Cached pages with no holder, least recently released first.
    idle: BTreeMap<u64, PageId>,
    cached: HashMap<Key, (PageId, Prefix)>,
    clock: u64,
}

impl Pages {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, pages: Vec::new(), blank: Vec::new(), idle: BTreeMap::new(), cached: HashMap::new(), clock: 0 }
    }

    /// How many pages have a holder.
    pub fn held(&self) -> usize {
        self.pages.len() - self.blank.len() - self.idle.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.held()
    }

    /// A page to write to, if any has no holder.
    pub fn take(&mut self) -> Option<PageId> {
        let id = match self.blank.pop() {
            Some(id) => id,
            None if self.pages.len() < self.capacity => {
                self.pages.push(Page::default());
                PageId(self.pages.len() as u32 - 1)
            }
            None => self.idle.pop_first()?.1,
        };
        let page = &mut self.pages[id.index()];
        page.holders = 1;
        if let Some(key) = page.key.take() {
            self.cached.remove(&key);
        }
        Some(id)
    }

    /// Joins the holders of the cached page with this content, if there is one.
    pub fn share(&mut self, key: &Key) -> Option<(PageId, Prefix)> {
        let &(id, prefix) = self.cached.get(key)?;
        let page = &mut self.pages[id.index()];
        if page.holders == 0 {
            self.idle.remove(&page.released_at);
        }
        page.holders += 1;
        Some((id, prefix))
    }

    /// Offers a page that has just been filled to later requests, unless another already has the same content.
    pub fn publish(&mut self, id: PageId, key: Key) -> Prefix {
        let entry = self.cached.entry(key).or_insert_with_key(|key| {
            self.clock += 1;
            self.pages[id.index()].key = Some(key.clone());
            (id, Prefix(self.clock))
        });
        entry.1
    }

    /// Lets go of a sequence's pages. The last goes first, so a cached page outlives those that continue it.
    pub fn release(&mut self, ids: Vec<PageId>) {
        for id in ids.into_iter().rev() {
            let page = &mut self.pages[id.index()];
            page.holders -= 1;
            if page.holders == 0 && page.key.is_some() {
                self.clock += 1;
                page.released_at = self.clock;
                self.idle.insert(self.clock, id);
            } else if page.holders == 0 {
                self.blank.push(id);
            }
        }
    }
}
