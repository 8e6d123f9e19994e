//! Copies for feeds and taps, on all threads. A value is as tall as its step, and is spread over the cores' caches.

use super::activations::GRAIN_NUMBERS;
use crate::pool::{Disjoint, Pool};

/// Overwrites the start of `into`.
pub fn to_slice(pool: &mut Pool, numbers: &[f32], into: &mut [f32]) {
    let into = Disjoint::new(into);
    pool.run(numbers.len(), GRAIN_NUMBERS, |range| {
        // SAFETY: `run` hands out disjoint ranges.
        unsafe { into.part(range.start, range.len()) }.copy_from_slice(&numbers[range]);
    });
}

pub fn to_vec(pool: &mut Pool, numbers: &[f32]) -> Vec<f32> {
    let mut copy = Vec::with_capacity(numbers.len());
    let into = Disjoint::new(copy.spare_capacity_mut());
    pool.run(numbers.len(), GRAIN_NUMBERS, |range| {
        // SAFETY: `run` hands out disjoint ranges.
        unsafe { into.part(range.start, range.len()) }.write_copy_of_slice(&numbers[range]);
    });
    // SAFETY: the ranges covered every number.
    unsafe { copy.set_len(numbers.len()) };
    copy
}
