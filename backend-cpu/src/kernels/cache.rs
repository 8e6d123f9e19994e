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
    /// No token has been stored in this page or a later one.
    first_unused: usize,
    /// The slot at which this layer commits the next page.
    turn: usize,
    memory: Buffer,
}

impl Cache {
    pub fn new(shape: CacheShape, pages: usize, layer: usize) -> Result<Self> {
        let memory = Buffer::sparse(shape.kv_heads * pages * page_length(shape) * size_of::<f16>())?;
        Ok(Self { shape, pages, first_unused: 0, turn: layer % PAGE_TOKENS, memory })
    }

    /// One head's values, then its keys.
    #[inline(always)]
    pub fn page(&self, kv_head: usize, page: PageId) -> &[u16] {
        let length = page_length(self.shape);
        &bytemuck::cast_slice(&self.memory)[(kv_head * self.pages + page.index()) * length..][..length]
    }

    /// Commits the memory of the pool's next page while its last one fills.
    ///
    /// Page faults in every layer at once would slow one token in 32 by a fifth, so each layer has a slot as its turn.
    fn commit_ahead(&mut self, slots: &[(PageId, usize)]) {
        let next = slots.iter().map(|(page, _)| page.index() + 1).fold(self.first_unused, usize::max);
        self.first_unused = next;
        let has_turn = slots.iter().any(|&(page, slot)| page.index() + 1 == next && slot == self.turn);
        if has_turn && next < self.pages {
            let page_bytes = page_length(self.shape) * size_of::<f16>();
            for head in self.memory.chunks_exact_mut(self.pages * page_bytes) {
                head[next * page_bytes..][..page_bytes].fill(0);
            }
        }
    }

    /// A writer for a step whose rows go to `slots`.
    pub fn writer<'a>(&'a mut self, slots: &'a [(PageId, usize)]) -> Writer<'a> {
        self.commit_ahead(slots);
        Writer {
            slots,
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
    slots: &'a [(PageId, usize)],
    shape: CacheShape,
    pages: usize,
    numbers: Disjoint<'a, f16>,
}

impl Writer<'_> {
    /// Stores one row's keys and values, for all heads.
    ///
    /// # Safety
    /// No other thread may write the same slot of the same page.
    pub unsafe fn write(&self, row: usize, keys: &[f16], values: &[f16]) {
        let (page, slot) = self.slots[row];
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

#[cfg(test)]
mod tests {
    use halfbyte_core::graph::PoolId;
    use halfbyte_core::random::Random;

    use super::*;

    #[test]
    fn committing_ahead_loses_no_token_in_whatever_order_pages_are_used() {
        const PAGES: usize = 6;
        let shape = CacheShape { pool: PoolId(0), kv_heads: 2, head_dim: 4 };
        let mut random = Random::new(1);
        for layer in 0..100 {
            let mut ahead = Cache::new(shape, PAGES, layer).unwrap();
            let mut plain = vec![f16::ZERO; shape.kv_heads * PAGES * page_length(shape)];
            for _ in 0..200 {
                let slots = &[(PageId(random.below(PAGES) as u32), random.below(PAGE_TOKENS))];
                let plain_writer = Writer { slots, shape, pages: PAGES, numbers: Disjoint::new(&mut plain) };
                for writer in [ahead.writer(slots), plain_writer] {
                    // SAFETY: there is one thread.
                    unsafe { writer.write(0, &[f16::ONE; 8], &[f16::PI; 8]) };
                }
                assert!(*ahead.memory == *bytemuck::cast_slice::<f16, u8>(&plain), "layer {layer}");
            }
        }
    }
}
