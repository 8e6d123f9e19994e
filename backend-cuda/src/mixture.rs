//! The scratch memory of an `Experts` op.

use halfbyte_core::graph::{self, Graph};
use halfbyte_core::weights::WeightSpec;

use crate::parameters::{K_BLOCK, f32_row_bytes};

// These follow the kernels.
const ASSIGNMENT_BYTES: usize = 16;
const GROUP_BYTES: usize = 16;
/// Kernels, with the most rows in a group.
pub const SMALL_GROUPS: (&str, usize) = ("experts_gemm_32", 32);
pub const LARGE_GROUPS: (&str, usize) = ("experts_gemm_64", 64);

/// An op's sizes. Ops with the same share a scratch buffer, in which the padding of rows then stays zeros.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mixture {
    pub hidden: usize,
    pub channels: usize,
    pub experts: usize,
    pub top_k: usize,
}

/// The parts of that buffer.
pub struct Parts {
    pub counts: u64,
    pub starts: u64,
    pub assignments: u64,
    pub lists: u64,
    pub groups: u64,
    /// Between gate-up and down.
    pub activations: u64,
    pub results: u64,
    pub end: u64,
}

impl Mixture {
    pub fn of(graph: &Graph, op: &graph::Experts, down: &WeightSpec) -> Self {
        Self { hidden: graph.values[op.input.0].width, channels: down.inputs, experts: op.experts, top_k: op.top_k }
    }

    /// For steps of up to `max_rows` rows.
    pub fn scratch_bytes(self, max_rows: usize) -> usize {
        self.parts(0, max_rows).end as usize
    }

    pub fn parts(self, address: u64, max_rows: usize) -> Parts {
        let sorted_rows = max_rows * self.top_k;
        let mut end = address;
        let mut take = |bytes: usize| {
            let start = end;
            end += bytes.next_multiple_of(256) as u64;
            start
        };
        Parts {
            counts: take((graph::Experts::MAX_EXPERTS + 1) * size_of::<u32>()),
            starts: take(self.experts * size_of::<u32>()),
            assignments: take(sorted_rows * ASSIGNMENT_BYTES),
            lists: take(self.experts * max_rows * size_of::<u32>()),
            groups: take(self.max_groups(max_rows, SMALL_GROUPS.1) * GROUP_BYTES),
            activations: take(sorted_rows * self.channels.next_multiple_of(K_BLOCK) * size_of::<half::f16>()),
            results: take(sorted_rows * f32_row_bytes(self.hidden)),
            end,
        }
    }

    /// At worst, every expert that has rows ends in a group of one.
    pub fn max_groups(self, rows: usize, group_rows: usize) -> usize {
        let sorted_rows = rows * self.top_k;
        (sorted_rows + self.experts.min(sorted_rows) * (group_rows - 1)) / group_rows
    }
}
