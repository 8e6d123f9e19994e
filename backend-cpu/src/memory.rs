//! Zeroed memory straight from the system, which commits it only when it is first written.

use std::sync::Arc;

use halfbyte_core::{Error, Result};
use memmap2::{MmapMut, MmapOptions, MmapRaw};

/// Address space that an arena maps at a time.
const CHUNK_BYTES: usize = 256 << 20;
const CACHE_LINE: usize = 64;

/// Packs weights side by side so that even small ones lie in huge pages, which saves page faults at load and TLB
/// misses on every token. A chunk goes back to the system when its last buffer is dropped.
#[derive(Default)]
pub struct Arena {
    chunk: std::sync::Weak<MmapRaw>,
    used: usize,
}

impl Arena {
    /// Zeroed bytes that start on a cache line.
    pub fn allocate(&mut self, length: usize) -> Result<Buffer> {
        let chunk = match self.chunk.upgrade().filter(|chunk| self.used + length <= chunk.len()) {
            Some(chunk) => chunk,
            None => {
                let mapping = map(length.max(CHUNK_BYTES))?;
                // Only a hint: without huge pages everything works, a little slower.
                #[cfg(target_os = "linux")]
                mapping.advise(memmap2::Advice::HugePage).ok();
                let chunk = Arc::new(MmapRaw::from(mapping));
                (self.chunk, self.used) = (Arc::downgrade(&chunk), 0);
                chunk
            }
        };
        let buffer = Buffer { chunk, start: self.used, length };
        self.used += length.next_multiple_of(CACHE_LINE);
        Ok(buffer)
    }
}

/// Bytes from an [`Arena`].
pub struct Buffer {
    chunk: Arc<MmapRaw>,
    start: usize,
    length: usize,
}

impl std::ops::Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies inside the mapping, which `chunk` keeps alive, and no other buffer overlaps it.
        unsafe { std::slice::from_raw_parts(self.chunk.as_ptr().add(self.start), self.length) }
    }
}

impl std::ops::DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` makes this the only view.
        unsafe { std::slice::from_raw_parts_mut(self.chunk.as_mut_ptr().add(self.start), self.length) }
    }
}

/// A mapping of which little may ever be touched, so it avoids huge pages.
pub fn map_sparse(length: usize) -> Result<MmapMut> {
    let mapping = map(length)?;
    #[cfg(target_os = "linux")]
    mapping.advise(memmap2::Advice::NoHugePage).ok();
    Ok(mapping)
}

fn map(length: usize) -> Result<MmapMut> {
    MmapOptions::new().len(length).no_reserve_swap().map_anon().map_err(|cause| {
        Error::Memory(format!("the system refused {length} bytes: {cause}; lower --session-len or use a smaller model"))
    })
}
