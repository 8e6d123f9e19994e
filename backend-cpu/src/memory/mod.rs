//! Zeroed memory straight from the system, which commits it only when it is first written.

#[cfg_attr(not(target_arch = "wasm32"), path = "system.rs")]
#[cfg_attr(target_arch = "wasm32", path = "wasm.rs")]
mod mapping;
mod page_size;

use std::sync::Arc;

use halfbyte_core::{Error, Result};

use self::mapping::{CHUNK_BYTES, Mapping};
use self::page_size::PageSize;

const CACHE_LINE: usize = 64;

/// Packs weights side by side so that even small ones lie in huge pages, which saves page faults at load and TLB
/// misses on every token. A chunk goes back to the system when its last buffer is dropped.
#[derive(Default)]
pub struct Arena {
    chunk: std::sync::Weak<Mapping>,
    used: usize,
}

impl Arena {
    /// Zeroed bytes that start on a cache line.
    pub fn allocate(&mut self, length: usize) -> Result<Buffer> {
        let chunk = match self.chunk.upgrade().filter(|chunk| self.used + length <= chunk.len()) {
            Some(chunk) => chunk,
            None => {
                let chunk = Arc::new(map(length.max(CHUNK_BYTES), PageSize::Huge)?);
                self.chunk = Arc::downgrade(&chunk);
                self.used = 0;
                chunk
            }
        };
        let buffer = Buffer { chunk, start: self.used, length };
        self.used += length.next_multiple_of(CACHE_LINE);
        Ok(buffer)
    }
}

/// Part of a mapping.
pub struct Buffer {
    chunk: Arc<Mapping>,
    start: usize,
    length: usize,
}

impl Buffer {
    /// Zeroed bytes of which few may ever be touched.
    pub fn sparse(length: usize) -> Result<Self> {
        Ok(Self { chunk: Arc::new(map(length, PageSize::Small)?), start: 0, length })
    }

    /// Zeroed bytes that are touched megabytes at a time, or never.
    pub fn sparse_in_huge_pages(length: usize) -> Result<Self> {
        Ok(Self { chunk: Arc::new(map(length, PageSize::Huge)?), start: 0, length })
    }
}

impl std::ops::Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies inside the mapping, which `chunk` keeps alive, and no other buffer overlaps it.
        unsafe { std::slice::from_raw_parts(self.chunk.as_mut_ptr().add(self.start), self.length) }
    }
}

impl std::ops::DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes this the only view.
        unsafe { std::slice::from_raw_parts_mut(self.chunk.as_mut_ptr().add(self.start), self.length) }
    }
}

fn map(length: usize, page_size: PageSize) -> Result<Mapping> {
    mapping::map(length, page_size).map_err(|cause| {
        Error::Memory(format!("the system refused {length} bytes: {cause}; lower --session-len or use a smaller model"))
    })
}
