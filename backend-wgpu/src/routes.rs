//! The lists of `routes.wgsl`, which take rows to their experts. Only the GPU knows their lengths, so these are bounds.

use halfbyte_core::graph::Experts;

/// The rows of a tile of `gemv`, unless the step has only one.
pub const GEMV_ROWS: usize = 4;
pub const GEMM_ROWS: usize = 64;
/// `gemv` reads the weights from the cache again for each four rows. Up to here, that beats a tile which is mostly empty.
pub const MIN_GEMV_ROWS: usize = 16;
const HEADER_WORDS: usize = 2;

/// One of a layer's two lists.
#[derive(Clone, Copy)]
pub struct Routes {
    experts: usize,
    top_k: usize,
    /// The rows that a route has room for.
    capacity: usize,
}

impl Routes {
    /// Those of `gemv` and of `gemm`.
    pub fn of(&Experts { experts, top_k, .. }: &Experts) -> [Self; 2] {
        [GEMV_ROWS, GEMM_ROWS].map(|capacity| Self { experts, top_k, capacity })
    }

    /// The most that a step of `height` rows can have.
    pub fn most(self, height: usize) -> usize {
        let pairs = height * self.top_k;
        let with_each_last_one_nearly_empty = (pairs + (self.capacity - 1) * self.experts) / self.capacity;
        let by_size = if self.capacity == GEMV_ROWS {
            pairs.min(self.experts * height.min(MIN_GEMV_ROWS).div_ceil(GEMV_ROWS))
        } else {
            pairs / (MIN_GEMV_ROWS + 1)
        };
        by_size.min(with_each_last_one_nearly_empty)
    }

    /// The room that the list needs for steps of up to `height` rows.
    pub fn words(self, height: usize) -> usize {
        1 + self.most(height) * (HEADER_WORDS + self.capacity)
    }
}
