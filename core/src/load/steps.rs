//! Sizes a step. A GPU's working memory grows with its steps, so they shrink on a card that has little to spare.

use super::Workload;
use crate::backend::{Device, Limits};
use crate::step::{MAX_STEPS_IN_FLIGHT, PAGE_TOKENS};

/// One user would gain little from larger steps.
const ONE_USER_ROWS: usize = 2048;
const ONE_USER_OUTPUT_ROWS: usize = 64;
/// Steps shrink no further.
const FEWEST_ROWS: usize = 256;
const FEWEST_OUTPUT_ROWS: usize = 8;
/// Of the memory that the smallest steps would leave for the KV cache, larger ones may take one part in this many.
const SPARE_PARTS: u64 = 4;

/// The limits that `workload` could have, with no pages yet. Each is half the one before, but in what the user has set.
pub fn choices(workload: &Workload, device: &Device) -> Vec<Limits> {
    let mut rows = device.step_rows;
    let mut output_rows = device.step_output_rows;
    match (workload.shared_cache, workload.kv_tokens) {
        (Some(_), _) => {}
        (None, Some(tokens)) => rows = rows.min(tokens.next_multiple_of(PAGE_TOKENS).max(FEWEST_ROWS)),
        (None, None) => {
            rows = rows.min(ONE_USER_ROWS);
            output_rows = output_rows.min(ONE_USER_OUTPUT_ROWS);
        }
    }
    let steps_in_flight = workload.steps_in_flight.unwrap_or(device.steps_in_flight).clamp(1, MAX_STEPS_IN_FLIGHT);
    let mut choices = Vec::new();
    loop {
        let sequences = workload.output_rows.unwrap_or(output_rows);
        let tokens = workload.rows.unwrap_or(rows.max(sequences));
        choices.push(Limits { rows: tokens, output_rows: sequences, pages: Vec::new(), slots: 0, steps_in_flight });
        let is_smallest = rows <= FEWEST_ROWS && output_rows <= FEWEST_OUTPUT_ROWS;
        if is_smallest || device.free_bytes.is_none() {
            return choices;
        }
        rows = halved(rows, FEWEST_ROWS);
        output_rows = halved(output_rows, FEWEST_OUTPUT_ROWS);
    }
}

fn halved(count: usize, least: usize) -> usize {
    (count / 2).max(least).min(count)
}

/// Whether steps that need `working_bytes` leave enough of what the weights leave, when the smallest need `least_bytes`.
pub fn leave_enough(working_bytes: u64, least_bytes: u64, left_bytes: u64) -> bool {
    working_bytes.saturating_sub(least_bytes) <= left_bytes.saturating_sub(least_bytes) / SPARE_PARTS
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Precision;
    use crate::load::CacheSize;

    #[test]
    fn only_a_server_starts_at_a_cards_largest_steps_and_what_the_user_set_never_shrinks() {
        let host = Device::on_host("test", String::new(), Precision::F16);
        let card = Device { free_bytes: Some(1), step_rows: 8192, step_output_rows: 256, ..host.clone() };
        let server = Workload { shared_cache: Some(CacheSize::Percent(80.0)), ..Workload::default() };
        let bench = Workload { kv_tokens: Some(1000), output_rows: Some(2), ..Workload::default() };
        for (device, workload, largest, smallest) in [
            (&card, server, (8192, 256), (256, 8)),
            (&card, Workload::default(), (2048, 64), (256, 8)),
            (&card, bench, (1024, 2), (256, 2)),
            (&card, Workload { rows: Some(9000), ..server }, (9000, 256), (9000, 8)),
            (&card, Workload { output_rows: Some(512), ..server }, (8192, 512), (512, 512)),
            (&host, server, (240, 48), (240, 48)),
        ] {
            let sizes = Vec::from_iter(choices(&workload, device).iter().map(|each| (each.rows, each.output_rows)));
            assert_eq!((sizes[0], sizes[sizes.len() - 1]), (largest, smallest));
        }
    }
}
