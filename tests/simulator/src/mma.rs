//! `mma.m16n8k8` and `mma.m16n8k16`, with f32 accumulators.
//!
//! The PTX ISA gives lane `4g + t` the elements `2t` and `2t + 1` of row `g` of an 8×8 tile. So one register, read
//! across the warp, is a tile in row-major order. A's registers go down its tiles and then across; B's tiles are
//! stored by column; and the accumulators hold one element each, so two of them interleave to a tile.

use crate::lanes::{Body, Mask, Row, each};
use crate::rounding::{from_brain, from_half};

pub struct Mma<const BRAIN: bool> {
    pub d: [usize; 4],
    /// For each 8 steps of K: A's upper tile, A's lower tile and B's tile.
    pub steps: Vec<[usize; 3]>,
    pub c: [usize; 4],
}

impl<const BRAIN: bool> Mma<BRAIN> {
    /// A tile's even and odd elements.
    #[inline(always)]
    fn widen(row: &Row) -> [[f32; 32]; 2] {
        let mut tile = [[0.0; 32]; 2];
        for lane in 0..32 {
            tile[0][lane] = if BRAIN { from_brain(row[lane]) } else { from_half(row[lane]) };
            tile[1][lane] = if BRAIN { from_brain(row[lane] >> 16) } else { from_half(row[lane] >> 16) };
        }
        tile
    }
}

impl<const BRAIN: bool> Body for Mma<BRAIN> {
    #[inline(always)]
    fn run(&self, rows: &mut [Row], _: Mask) {
        let mut sums = [[0.0; 32]; 4];
        for (sum, &c) in sums.iter_mut().zip(&self.c) {
            *sum = each(|lane| f32::from_bits(rows[c][lane]));
        }
        for &[upper, lower, b] in &self.steps {
            let (upper, lower, b) = (Self::widen(&rows[upper]), Self::widen(&rows[lower]), Self::widen(&rows[b]));
            for k in 0..8 {
                let (parity, pair) = (k % 2, k / 2);
                let upper = each(|lane| upper[parity][lane / 4 * 4 + pair]);
                let lower = each(|lane| lower[parity][lane / 4 * 4 + pair]);
                let even = each(|lane| b[parity][lane % 4 * 8 + pair]);
                let odd = each(|lane| b[parity][lane % 4 * 8 + 4 + pair]);
                for lane in 0..32 {
                    sums[0][lane] += upper[lane] * even[lane];
                    sums[1][lane] += upper[lane] * odd[lane];
                    sums[2][lane] += lower[lane] * even[lane];
                    sums[3][lane] += lower[lane] * odd[lane];
                }
            }
        }
        for (sum, &d) in sums.iter().zip(&self.d) {
            rows[d] = each(|lane| sum[lane].to_bits());
        }
    }
}
