//! One pool's blocks, which are pages or slots of state: who holds each, and which ones a later request with the same
//! prefix can share.

use std::collections::{BTreeMap, HashMap};

/// The SHA-256 of all that a sequence holds from position 0 to the end of some page.
pub type PrefixHash = [u8; 32];

#[derive(Default)]
struct Block {
    holders: usize,
    /// Present while the prefix cache offers the block.
    hash: Option<PrefixHash>,
    released_at: u64,
}

pub struct BlockPool {
    capacity: usize,
    /// With more blocks evictable than this, the pool evicts before it grows.
    max_evictable: usize,
    /// Every block used so far, by id. Growing this last keeps untouched memory untouched.
    blocks: Vec<Block>,
    /// Blocks with no holder and nothing worth keeping.
    blank: Vec<u32>,
    /// Cached blocks with no holder, least recently released first.
    evictable: BTreeMap<u64, u32>,
    cached: HashMap<PrefixHash, u32>,
    clock: u64,
}

impl BlockPool {
    pub fn new(capacity: usize, max_evictable: usize) -> Self {
        Self {
            capacity,
            max_evictable,
            blocks: Vec::new(),
            blank: Vec::new(),
            evictable: BTreeMap::new(),
            cached: HashMap::new(),
            clock: 0,
        }
    }

    /// How many blocks have a holder.
    pub fn held(&self) -> usize {
        self.blocks.len() - self.blank.len() - self.evictable.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.held()
    }

    /// A block to write to, if any has no holder.
    pub fn take(&mut self) -> Option<u32> {
        let may_grow = self.blocks.len() < self.capacity && self.evictable.len() <= self.max_evictable;
        let id = match self.blank.pop() {
            Some(id) => id,
            None if may_grow => {
                self.blocks.push(Block::default());
                self.blocks.len() as u32 - 1
            }
            None => self.evictable.pop_first()?.1,
        };
        self.blocks[id as usize].holders = 1;
        self.unpublish(id);
        Some(id)
    }

    /// The cached block that ends this prefix, if there is one.
    pub fn find(&self, hash: &PrefixHash) -> Option<u32> {
        self.cached.get(hash).copied()
    }

    pub fn is_cached(&self, hash: &PrefixHash) -> bool {
        self.cached.contains_key(hash)
    }

    /// Joins the holders of the block that [`Self::find`] gives.
    pub fn share(&mut self, hash: &PrefixHash) -> Option<u32> {
        let id = self.find(hash)?;
        let block = &mut self.blocks[id as usize];
        if block.holders == 0 {
            self.evictable.remove(&block.released_at);
        }
        block.holders += 1;
        Some(id)
    }

    /// Offers a block to later requests, unless another already ends the same prefix.
    pub fn publish(&mut self, id: u32, hash: PrefixHash) {
        self.cached.entry(hash).or_insert_with(|| {
            self.blocks[id as usize].hash = Some(hash);
            id
        });
    }

    /// Stops offering a block.
    pub fn unpublish(&mut self, id: u32) {
        let block = &mut self.blocks[id as usize];
        let Some(hash) = block.hash.take() else { return };
        self.cached.remove(&hash);
        if block.holders == 0 {
            self.blank.extend(self.evictable.remove(&block.released_at));
        }
    }

    /// Lets go of blocks. Cached ones are evicted in the order that they were released.
    pub fn release(&mut self, ids: impl IntoIterator<Item = u32>) {
        ids.into_iter().for_each(|id| self.release_one(id));
    }

    fn release_one(&mut self, id: u32) {
        let block = &mut self.blocks[id as usize];
        block.holders -= 1;
        if block.holders > 0 {
            return;
        }
        if block.hash.is_some() {
            self.clock += 1;
            block.released_at = self.clock;
            self.evictable.insert(self.clock, id);
        } else {
            self.blank.push(id);
        }
    }
}
