//! How many slots of recurrent state a model gets. They come out of the same budget as the KV cache.

use super::Workload;
use crate::engine::{SNAPSHOTS_PER_SEQUENCE, max_sequences};

/// A server's slots for each sequence of its batch: the sequence's own, and two for snapshots.
const SERVING_SLOTS: usize = 3;

/// How many sequences `workload` is meant to run at once, in steps of `output_rows`.
pub fn sequences(workload: &Workload, output_rows: usize) -> usize {
    let is_one_user = workload.shared_cache.is_none() && workload.output_rows.is_none();
    if is_one_user { 1 } else { output_rows }
}

/// The slots that `workload` can use, where a step verifies up to `draft_rows`.
pub fn wanted(workload: &Workload, output_rows: usize, draft_rows: usize) -> usize {
    let sequences = sequences(workload, output_rows);
    let running = if workload.shared_cache.is_some() { SERVING_SLOTS * sequences } else { sequences };
    let mut slots = running + SNAPSHOTS_PER_SEQUENCE + draft_rows;
    while max_sequences(slots) < sequences {
        slots += 1;
    }
    slots
}

#[test]
fn one_user_takes_few_slots_and_a_batch_enough_to_run_whole() {
    let server = Workload { shared_cache: Some(super::CacheSize::Percent(80.0)), ..Workload::default() };
    let bench = Workload { output_rows: Some(48), ..Workload::default() };
    assert_eq!([Workload::default(), bench, server].map(|workload| wanted(&workload, 48, 5)), [10, 63, 153]);
}
