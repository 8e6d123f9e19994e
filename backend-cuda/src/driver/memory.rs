//! Memory on the card, and host memory that the card can copy to and from by itself.

use std::ptr::null_mut;
use std::rc::Rc;

use cudarc::driver::sys;
use halfbyte_core::Result;

use super::{Gpu, call};

/// The driver maps memory in units of this size. Allocations of under half a unit share one.
pub const MAPPING_BYTES: usize = 2 << 20;

/// What an allocation takes from the card.
pub fn mapped_bytes(bytes: usize) -> usize {
    if bytes < MAPPING_BYTES / 2 { bytes } else { bytes.next_multiple_of(MAPPING_BYTES) }
}

pub struct Buffer {
    gpu: Rc<Gpu>,
    address: u64,
    length: usize,
}

impl Buffer {
    pub fn zeroed(gpu: &Rc<Gpu>, length: usize) -> Result<Self> {
        let length = length.max(1);
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuMemAlloc_v2(&mut address, length)) }?;
        let buffer = Self { gpu: Rc::clone(gpu), address, length };
        buffer.zero()?;
        Ok(buffer)
    }

    pub fn zero(&self) -> Result<()> {
        // SAFETY: the range is the allocation.
        unsafe { call!(cuMemsetD8Async(self.address, 0, self.length, self.gpu.stream.handle())) }
    }

    pub fn holding<T: bytemuck::Pod>(gpu: &Rc<Gpu>, items: &[T]) -> Result<Self> {
        let buffer = Self::zeroed(gpu, size_of_val(items))?;
        buffer.write(0, bytemuck::cast_slice(items))?;
        Ok(buffer)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// Copies from ordinary memory. It waits, because a driver need not have read such memory when its call returns.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() <= self.length);
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: the range was just checked, and `bytes` stays borrowed until the copy is over.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(
                self.address + offset as u64,
                bytes.as_ptr().cast(),
                bytes.len(),
                self.gpu.stream.handle()
            ))
        }?;
        self.gpu.wait()
    }

    pub fn copy_from(&self, other: &Self) -> Result<()> {
        Self::copy((other, 0), (self, 0), self.length.min(other.length))
    }

    /// Queues a copy from an offset in one buffer to an offset in another.
    pub fn copy((from, start): (&Self, usize), (into, offset): (&Self, usize), bytes: usize) -> Result<()> {
        assert!(start + bytes <= from.length && offset + bytes <= into.length);
        // SAFETY: both ranges were just checked.
        unsafe {
            call!(cuMemcpyDtoDAsync_v2(
                into.address + offset as u64,
                from.address + start as u64,
                bytes,
                into.gpu.stream.handle()
            ))
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the allocation's only owner.
        self.gpu.release(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

/// Page-locked words. Copies run later, in stream order, so the owner waits for the card before it touches them again.
pub struct Pinned {
    gpu: Rc<Gpu>,
    start: *mut u32,
    length: usize,
}

impl Pinned {
    pub fn zeroed(gpu: &Rc<Gpu>, length: usize) -> Result<Self> {
        let length = length.max(1);
        let mut start = null_mut();
        // SAFETY: the pointer is to a local, and on success it points to `length` words.
        unsafe {
            call!(cuMemAllocHost_v2(&mut start, length * size_of::<u32>()))?;
            start.cast::<u32>().write_bytes(0, length);
        }
        Ok(Self { gpu: Rc::clone(gpu), start: start.cast(), length })
    }

    pub fn words(&mut self) -> &mut [u32] {
        // SAFETY: the allocation has this many initialised words, and `&mut self` makes this the only view.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }

    /// Queues a copy of `words`, by way of this buffer, to the start of `into`.
    pub fn send(&mut self, words: &[u32], into: &Buffer) -> Result<()> {
        self.words()[..words.len()].copy_from_slice(words);
        assert!(size_of_val(words) <= into.length);
        // SAFETY: both ranges were just checked, and dropping either buffer waits for the copy.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(into.address, self.start.cast(), size_of_val(words), self.gpu.stream.handle()))
        }
    }

    /// Queues a copy from the card into a range of this buffer.
    pub fn receive(&mut self, words: std::ops::Range<usize>, address: u64) -> Result<()> {
        let stream = self.gpu.stream.handle();
        let into = &mut self.words()[words];
        // SAFETY: the host range was just checked, and the driver checks the card's.
        unsafe { call!(cuMemcpyDtoHAsync_v2(into.as_mut_ptr().cast(), address, size_of_val(into), stream)) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: this is the allocation's only owner.
        self.gpu.release(|| unsafe { sys::cuMemFreeHost(self.start.cast()) });
    }
}
