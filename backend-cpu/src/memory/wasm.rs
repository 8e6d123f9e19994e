//! New pages of a wasm instance's memory. The allocator would clear them again, and so commit them.
//!
//! The pages go back to the system with the instance, which holds one model.

use super::page_size::PageSize;

const PAGE_BYTES: usize = 64 << 10;

/// Memory that an arena maps at a time. Small, because each chunk's unused end counts towards wasm's 4 GiB.
pub const CHUNK_BYTES: usize = PAGE_BYTES;

pub struct Mapping {
    address: usize,
    length: usize,
}

impl Mapping {
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn as_mut_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}

pub fn map(length: usize, _page_size: PageSize) -> Result<Mapping, &'static str> {
    match std::arch::wasm32::memory_grow::<0>(length.div_ceil(PAGE_BYTES)) {
        usize::MAX => Err("wasm memory cannot grow that far here"),
        first_page => Ok(Mapping { address: first_page * PAGE_BYTES, length }),
    }
}
