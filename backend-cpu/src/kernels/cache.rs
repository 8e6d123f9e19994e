//! One layer's f16 keys and values.
//!
//! ```text
//! cache = [[page; pages]; kv_heads]      page = values: [[f16; head_dim]; 32]   keys: [[f16; 32]; head_dim]
//! ```
//!
//! Keys are transposed so that lanes are tokens, and neither of attention's matmuls sums across lanes. Values come
//! first so that a vector read past the last one lands in the keys.

use half::f16;
use halfbyte_core::Result;
use halfbyte_core::graph::CacheShape;
use halfbyte_core::step::{PAGE_TOKENS, PageId};

use crate::memory::Buffer;
use crate::pool::Disjoint;

pub struct Cache {
    pub shape: CacheShape,
    pages: usize,
    memory: Buffer,
}

impl Cache {
    pub fn new(shape: CacheShape, pages: usize) -> Result<Self> {
        let memory = Buffer::sparse(shape.kv_heads * pages * page_length(shape) * size_of::<f16>())?;
        Ok(Self { shape, pages, memory })
    }

    /// One head's values, then its keys.
    #[inline(always)]
    pub fn page(&self, kv_head: usize, page: PageId) -> &[u16] {
        let length = page_length(self.shape);
        &bytemuck::cast_slice(&self.memory)[(kv_head * self.pages + page.index()) * length..][..length]
    }

    pub fn writer(&mut self) -> Writer<'_> {
        Writer {
            shape: self.shape,
            pages: self.pages,
            numbers: Disjoint::new(bytemuck::cast_slice_mut(&mut self.memory)),
        }
    }
}

#[inline(always)]
fn page_length(shape: CacheShape) -> usize {
    2 * PAGE_TOKENS * shape.head_dim
}

/// Lets threads store different tokens at once.
pub struct Writer<'a> {
    shape: CacheShape,
    pages: usize,
    numbers: Disjoint<'a, f16>,
}

impl Writer<'_> {
    /// Stores one token's keys and values, for all heads.
    ///
    /// # Safety
    /// No other thread may write the same slot of the same page.
    pub unsafe fn write(&self, page: PageId, slot: usize, keys: &[f16], values: &[f16]) {
        let head_dim = self.shape.head_dim;
        for (kv_head, (key, value)) in keys.chunks(head_dim).zip(values.chunks(head_dim)).enumerate() {
            let start = (kv_head * self.pages + page.index()) * page_length(self.shape);
            // SAFETY: these numbers belong to this slot alone.
            unsafe {
                self.numbers.part(start + slot * head_dim, head_dim).copy_from_slice(value);
                for (index, &number) in key.iter().enumerate() {
                    self.numbers.part(start + (head_dim + index) * PAGE_TOKENS + slot, 1)[0] = number;
                }
            }
        }
    }
}
