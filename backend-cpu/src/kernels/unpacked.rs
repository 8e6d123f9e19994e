//! A panel of int4 levels with a byte for each, for an instruction set whose multiplies share their pipes with the shifts
//! and masks that part nibbles. A thread unpacks a panel once, and all the tiles of a band read that copy from its cache.
//!
//! Every part of [the layout](super::panels) takes twice the room. A k-block's scales and zeros are padded, and each vector
//! of words becomes two: its low nibbles, and its high ones.

use std::cell::Cell;

use super::activations::{Line, lines_of};
use super::panels::Layout;
use crate::isa::Isa;

/// With fewer rows, writing the copy costs more than it saves.
pub const MIN_ROWS: usize = 32;

thread_local! {
    static LINES: Cell<Vec<Line>> = const { Cell::new(Vec::new()) };
}

/// The thread's copy, which goes back to it on drop.
pub struct Unpacked(Vec<Line>);

impl Unpacked {
    pub fn new<I: Isa>(isa: I, layout: &Layout, panel: &[u8]) -> Self {
        let mut lines = LINES.take();
        let unpacked: &mut [u8] = lines_of(&mut lines, 2 * panel.len() / size_of::<f32>());
        let k_blocks = panel.chunks_exact(layout.k_block_bytes());
        isa.enter(
            #[inline(always)]
            || {
                for (k_block, into) in k_blocks.zip(unpacked.chunks_exact_mut(2 * layout.k_block_bytes())) {
                    unpack_k_block(isa, k_block, into);
                }
            },
        );
        Self(lines)
    }

    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Drop for Unpacked {
    fn drop(&mut self) {
        LINES.set(std::mem::take(&mut self.0));
    }
}

#[inline(always)]
fn unpack_k_block<I: Isa>(isa: I, k_block: &[u8], into: &mut [u8]) {
    let vector_bytes = I::LANES * size_of::<i32>();
    let (scales_and_zeros, words) = k_block.split_at(6 * I::LANES);
    let (padded, into) = into.split_at_mut(2 * scales_and_zeros.len());
    padded[..scales_and_zeros.len()].copy_from_slice(scales_and_zeros);
    for (words, into) in words.chunks_exact(vector_bytes).zip(into.chunks_exact_mut(2 * vector_bytes)) {
        // SAFETY: one chunk is a vector, and the other is two.
        unsafe {
            let [low, high] = isa.nibbles(isa.load_ints(words.as_ptr().cast()));
            isa.store_ints(into.as_mut_ptr().cast(), low);
            isa.store_ints(into.as_mut_ptr().add(vector_bytes).cast(), high);
        }
    }
}

/// The low and the high nibbles of one `vector` of a panel's words.
///
/// # Safety
/// `words` must hold that vector, in the form that `UNPACKED` says.
#[inline(always)]
pub unsafe fn load_nibbles<I: Isa, const UNPACKED: bool>(isa: I, words: *const i32, vector: usize) -> [I::Ints; 2] {
    // SAFETY: the caller vouches for the words.
    unsafe {
        if UNPACKED {
            [isa.load_ints(words.add(2 * vector * I::LANES)), isa.load_ints(words.add((2 * vector + 1) * I::LANES))]
        } else {
            isa.nibbles(isa.load_ints(words.add(vector * I::LANES)))
        }
    }
}
