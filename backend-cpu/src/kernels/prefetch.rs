//! Keeps memory busy while a matmul multiplies. Hardware prefetchers stop at each 4 KiB page, and run only on demand.

use super::matmul::Turn;
use crate::isa::Isa;

/// How far ahead of its loads a panel's only tile prefetches.
const DISTANCE: usize = 2048;
const LINE: usize = 64;

/// Walks weights that are needed soon, as a tile walks its panel. Where a panel has several tiles, each covers its share
/// of the next panel, at that share of the pace.
pub struct Prefetcher {
    next: *const u8,
    /// How far `next` moves for each line that the tile reads.
    pace: usize,
}

impl Prefetcher {
    #[inline(always)]
    pub fn new(panel: *const u8, panel_bytes: usize, Turn { index, count }: Turn) -> Self {
        let pace = LINE.div_ceil(count);
        let ahead = if count == 1 { DISTANCE } else { panel_bytes + index * pace * panel_bytes / LINE };
        Self { next: panel.wrapping_add(ahead), pace }
    }

    /// Keeps up with a tile that reads so many `bytes`.
    #[inline(always)]
    pub fn advance<I: Isa>(&mut self, isa: I, bytes: usize) {
        let lines = bytes.div_ceil(LINE);
        isa.prefetch(self.next);
        if lines * self.pace > LINE {
            for line in 1..lines {
                isa.prefetch(self.next.wrapping_add(line * self.pace));
            }
        }
        self.next = self.next.wrapping_add(bytes * self.pace / LINE);
    }
}
