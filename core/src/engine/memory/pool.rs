//! One pool's pages: who holds each, and which full ones a later request with the same prefix can share.

use std::collections::{BTreeMap, HashMap};

use crate::step::PageId;

/// The SHA-256 of all that a sequence holds from position 0 to the end of some page.
pub type PrefixHash = [u8; 32];

#[derive(Default)]
struct Page {
    holders: usize,
    /// Present while the prefix cache offers the page.
    hash: Option<PrefixHash>,
    released_at: u64,
}

pub struct PagePool {
    capacity: usize,
    /// With more pages evictable than this, the pool evicts before it grows.
    max_evictable: usize,
    /// Every page used so far. Growing this last keeps untouched memory untouched.
    pages: Vec<Page>,
    /// Pages with no holder and nothing worth keeping.
    blank: Vec<PageId>,
    /// Cached pages with no holder, least recently released first.
    evictable: BTreeMap<u64, PageId>,
    cached: HashMap<PrefixHash, PageId>,
    clock: u64,
}

impl PagePool {
    pub fn new(capacity: usize, max_evictable: usize) -> Self {
        Self {
            capacity,
            max_evictable,
            pages: Vec::new(),
            blank: Vec::new(),
            evictable: BTreeMap::new(),
            cached: HashMap::new(),
            clock: 0,
        }
    }

    /// How many pages have a holder.
    pub fn held(&self) -> usize {
        self.pages.len() - self.blank.len() - self.evictable.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.held()
    }

    /// A page to write to, if any has no holder.
    pub fn take(&mut self) -> Option<PageId> {
        let may_grow = self.pages.len() < self.capacity && self.evictable.len() <= self.max_evictable;
        let id = match self.blank.pop() {
            Some(id) => id,
            None if may_grow => {
                self.pages.push(Page::default());
                PageId(self.pages.len() as u32 - 1)
            }
            None => self.evictable.pop_first()?.1,
        };
        self.pages[id.index()].holders = 1;
        self.unpublish(id);
        Some(id)
    }

    pub fn is_cached(&self, hash: &PrefixHash) -> bool {
        self.cached.contains_key(hash)
    }

    /// Joins the holders of the cached page that ends this prefix, if there is one.
    pub fn share(&mut self, hash: &PrefixHash) -> Option<PageId> {
        let id = *self.cached.get(hash)?;
        let page = &mut self.pages[id.index()];
        if page.holders == 0 {
            self.evictable.remove(&page.released_at);
        }
        page.holders += 1;
        Some(id)
    }

    /// Offers a full page to later requests, unless another page already ends the same prefix.
    pub fn publish(&mut self, id: PageId, hash: PrefixHash) {
        self.cached.entry(hash).or_insert_with(|| {
            self.pages[id.index()].hash = Some(hash);
            id
        });
    }

    /// Stops offering a page that has a holder.
    pub fn unpublish(&mut self, id: PageId) {
        if let Some(hash) = self.pages[id.index()].hash.take() {
            self.cached.remove(&hash);
        }
    }

    /// Lets go of pages. Cached ones are evicted in the order that they were released.
    pub fn release(&mut self, ids: impl Iterator<Item = PageId>) {
        for id in ids {
            let page = &mut self.pages[id.index()];
            page.holders -= 1;
            if page.holders > 0 {
                continue;
            }
            if page.hash.is_some() {
                self.clock += 1;
                page.released_at = self.clock;
                self.evictable.insert(self.clock, id);
            } else {
                self.blank.push(id);
            }
        }
    }
}
