//! One layer's keys and values.
//!
//! ```text
//! cache = [[page; pages]; kv_heads]
//! page of halves = values: [[f16; head_dim]; 32]                 keys: [[f16; 32]; head_dim]
//! page of shorts = values: [[[i16; 2]; head_dim]; 16]  scales    keys: [[[i16; 2]; 32]; head_dim / 2]  scales
//! page of bytes  = values: [[i8; head_dim]; 32]  grids           keys: [[i8; 32]; head_dim]  grids
//! scales = [bf16; 32]            grids = scales: [f16; 32]  centers: [f16; 32]
//! ```
//!
//! Keys are transposed so that lanes are tokens, and neither of attention's matmuls sums across lanes. Values come
//! first so that a vector read past the last one stays in the page. A pair of shorts is two neighbouring dims of a key,
//! or one dim of two values that are `LANES` tokens apart.

use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};
use halfbyte_core::graph::{CacheId, CacheShape, Graph, Mask, Op};
use halfbyte_core::kv::{Grid, KvFormat};
use halfbyte_core::step::{PAGE_TOKENS, PageId};
use halfbyte_core::{Error, Result};

use crate::isa::Isa;
use crate::memory::Buffer;
use crate::pool::Disjoint;

/// The npm package offers no int8 cache, and does without its kernels.
pub const HAS_BYTES: bool = !cfg!(target_arch = "wasm32");

/// How a cache holds its numbers.
#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    Halves,
    /// f16 numbers, rounded on to [int16](super::short_heads).
    Shorts,
    /// The levels of an int8 cache.
    Bytes,
}

impl Storage {
    pub fn of<I: Isa>(graph: &Graph, cache: CacheId) -> Self {
        let is_full = |op: &Op| matches!(op, Op::Attention(op) if op.cache == cache && op.mask == Mask::Full);
        // A tower's attention rounds whole blocks of halves by itself.
        let is_towers = graph.allows_rounding && graph.ops.iter().any(is_full);
        match graph.caches[cache.0].format {
            KvFormat::Int8 => Self::Bytes,
            KvFormat::F16 if I::MULTIPLIES_SHORTS && !is_towers => Self::Shorts,
            KvFormat::F16 => Self::Halves,
        }
    }

    /// One token's key or value, in one head.
    pub fn head_bytes(self, shape: CacheShape) -> usize {
        shape.format.head_bytes(shape.head_dim) + if self == Self::Shorts { size_of::<bf16>() } else { 0 }
    }
}

/// What the f32 kernels load for one number: an f16, or an int8 level.
pub trait Element: Pod {
    /// Whether it is a level, which has a [`Grid`].
    const IS_LEVEL: bool;

    /// # Safety
    /// `from` must have `LANES` elements.
    unsafe fn load<I: Isa>(isa: I, from: *const Self) -> I::Floats;
}

impl Element for f16 {
    const IS_LEVEL: bool = false;

    #[inline(always)]
    unsafe fn load<I: Isa>(isa: I, from: *const Self) -> I::Floats {
        // SAFETY: the caller vouches for the elements.
        unsafe { isa.load_f16(from.cast()) }
    }
}

impl Element for i8 {
    const IS_LEVEL: bool = true;

    #[inline(always)]
    unsafe fn load<I: Isa>(isa: I, from: *const Self) -> I::Floats {
        // SAFETY: the caller vouches for the elements.
        unsafe { isa.load_i8(from) }
    }
}

/// The scale of each of a page's slots, and then the center of each.
pub type Grids = [[f16; PAGE_TOKENS]; 2];

/// One head's part of a page. Each half runs on to the page's end.
pub struct Page<'a, E> {
    pub values: &'a [E],
    pub keys: &'a [E],
}

impl<E: Pod> Page<'_, E> {
    /// Only a page of bytes has them.
    #[inline(always)]
    pub fn value_grids(&self) -> &Grids {
        end_of(&self.values[..self.keys.len()])
    }

    #[inline(always)]
    pub fn key_grids(&self) -> &Grids {
        end_of(self.keys)
    }

    /// The bits of a bf16 for each slot. Only a page of shorts has them.
    #[inline(always)]
    pub fn value_scales(&self) -> &[u16; PAGE_TOKENS] {
        end_of(&self.values[..self.keys.len()])
    }

    #[inline(always)]
    pub fn key_scales(&self) -> &[u16; PAGE_TOKENS] {
        end_of(self.keys)
    }
}

#[inline(always)]
fn end_of<E: Pod, T: Pod>(half: &[E]) -> &T {
    let bytes = cast_slice::<E, u8>(half);
    bytemuck::from_bytes(&bytes[bytes.len() - size_of::<T>()..])
}

pub struct Cache {
    pub shape: CacheShape,
    pub storage: Storage,
    pages: usize,
    /// Of one head.
    page_bytes: usize,
    /// No token has been stored in this page or a later one.
    first_unused: usize,
    /// The slot at which this layer commits the next page.
    turn: usize,
    memory: Buffer,
}

impl Cache {
    pub fn new(shape: CacheShape, storage: Storage, pages: usize, layer: usize) -> Result<Self> {
        if storage == Storage::Bytes && !HAS_BYTES {
            return Err(Error::Backend("WebAssembly has no int8 KV cache; use f16".into()));
        }
        let page_bytes = 2 * PAGE_TOKENS * storage.head_bytes(shape);
        let memory = Buffer::sparse(shape.kv_heads * pages * page_bytes)?;
        Ok(Self { shape, storage, pages, page_bytes, first_unused: 0, turn: layer % PAGE_TOKENS, memory })
    }

    #[inline(always)]
    pub fn page<E: Pod>(&self, kv_head: usize, page: PageId) -> Page<'_, E> {
        let bytes = &self.memory[(kv_head * self.pages + page.index()) * self.page_bytes..][..self.page_bytes];
        let values = cast_slice(bytes);
        Page { values, keys: &values[values.len() / 2..] }
    }

    /// Commits the memory of the pool's next page while its last one fills.
    ///
    /// Page faults in every layer at once would slow one token in 32 by a fifth, so each layer has a slot as its turn.
    fn commit_ahead(&mut self, slots: &[(PageId, usize)]) {
        let next = slots.iter().map(|(page, _)| page.index() + 1).fold(self.first_unused, usize::max);
        self.first_unused = next;
        let has_turn = slots.iter().any(|&(page, slot)| page.index() + 1 == next && slot == self.turn);
        if has_turn && next < self.pages {
            let page_bytes = self.page_bytes;
            for head in self.memory.chunks_exact_mut(self.pages * page_bytes) {
                head[next * page_bytes..][..page_bytes].fill(0);
            }
        }
    }

    /// A writer for a step whose rows go to `slots`.
    pub fn writer<'a>(&'a mut self, slots: &'a [(PageId, usize)]) -> Writer<'a> {
        self.commit_ahead(slots);
        Writer { slots, page_bytes: self.page_bytes, pages: self.pages, bytes: Disjoint::new(&mut self.memory) }
    }
}

/// Lets threads store different tokens at once.
pub struct Writer<'a> {
    slots: &'a [(PageId, usize)],
    page_bytes: usize,
    pages: usize,
    bytes: Disjoint<'a, u8>,
}

impl Writer<'_> {
    /// Stores one row's key and value for one head, as elements of the cache's format.
    ///
    /// # Safety
    /// No other thread may write the same slot of the same page.
    pub unsafe fn write<E: Element>(&self, row: usize, kv_head: usize, key: &[E], value: &[E]) {
        let (_, slot) = self.slots[row];
        let [values, keys, _] = self.borders(row, kv_head);
        // SAFETY: these elements belong to this slot alone.
        unsafe {
            self.put(values + slot * size_of_val(value), value);
            for (index, &element) in key.iter().enumerate() {
                self.put(keys + (index * PAGE_TOKENS + slot) * size_of::<E>(), &[element]);
            }
        }
    }

    /// Stores one row's key and value for one head, each as shorts with their scale.
    ///
    /// # Safety
    /// As for [`Self::write`].
    pub unsafe fn write_shorts<I: Isa>(&self, row: usize, kv_head: usize, key: (&[i16], bf16), value: (&[i16], bf16)) {
        let (_, slot) = self.slots[row];
        let [values, keys, end] = self.borders(row, kv_head);
        let pair = slot / (2 * I::LANES) * I::LANES + slot % I::LANES;
        let first_value = values + (2 * pair * value.0.len() + slot / I::LANES % 2) * size_of::<i16>();
        // SAFETY: these numbers belong to this slot alone.
        unsafe {
            for (dim, &level) in value.0.iter().enumerate() {
                self.put(first_value + dim * size_of::<i32>(), &[level]);
            }
            for (word, levels) in key.0.as_chunks::<2>().0.iter().enumerate() {
                self.put(keys + (word * PAGE_TOKENS + slot) * size_of::<i32>(), levels);
            }
            for (end, scale) in [(keys, value.1), (end, key.1)] {
                self.put(end - (PAGE_TOKENS - slot) * size_of::<bf16>(), &[scale]);
            }
        }
    }

    /// Stores the grids of the levels that [`Self::write`] takes.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn write_grids(&self, row: usize, kv_head: usize, key: Grid, value: Grid) {
        let (_, slot) = self.slots[row];
        let [_, values_end, keys_end] = self.borders(row, kv_head);
        for (end, grid) in [(values_end, value), (keys_end, key)] {
            let scale_at = end - size_of::<Grids>() + slot * size_of::<f16>();
            // SAFETY: these numbers belong to this slot alone.
            unsafe {
                self.put(scale_at, &[grid.scale]);
                self.put(scale_at + PAGE_TOKENS * size_of::<f16>(), &[grid.center]);
            }
        }
    }

    /// The bytes at which one head's part of a row's page starts, turns from values to keys, and ends.
    fn borders(&self, row: usize, kv_head: usize) -> [usize; 3] {
        let (page, _) = self.slots[row];
        let bytes = self.page_bytes;
        let start = (kv_head * self.pages + page.index()) * bytes;
        [start, start + bytes / 2, start + bytes]
    }

    /// # Safety
    /// No other thread may write these bytes.
    #[inline(always)]
    unsafe fn put<E: Pod>(&self, at: usize, elements: &[E]) {
        // SAFETY: the caller has them to itself.
        unsafe { self.bytes.part(at, size_of_val(elements)) }.copy_from_slice(cast_slice(elements));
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
        let shape = CacheShape { pool: PoolId(0), kv_heads: 2, head_dim: 4, format: KvFormat::F16 };
        let mut random = Random::new(1);
        for layer in 0..100 {
            let mut ahead = Cache::new(shape, Storage::Halves, PAGES, layer).unwrap();
            let page_bytes = ahead.page_bytes;
            let mut plain = vec![0; shape.kv_heads * PAGES * page_bytes];
            for _ in 0..200 {
                let slots = &[(PageId(random.below(PAGES) as u32), random.below(PAGE_TOKENS))];
                let plain_writer = Writer { slots, page_bytes, pages: PAGES, bytes: Disjoint::new(&mut plain) };
                for writer in [ahead.writer(slots), plain_writer] {
                    for kv_head in 0..shape.kv_heads {
                        // SAFETY: there is one thread.
                        unsafe { writer.write(0, kv_head, &[f16::ONE; 4], &[f16::PI; 4]) };
                    }
                }
                assert!(*ahead.memory == *plain, "layer {layer}");
            }
        }
    }
}
