//! Recurrent state: slots, and the snapshots that the prefix cache resumes from.

use std::collections::HashSet;

use super::toy::{POISON, Toy, config, request};
use crate::TokenId;
use crate::engine::Request;
use crate::graph::AdapterId;
use crate::random::Random;

/// The slots that the loader gives one user, with drafts of up to five tokens.
const ONE_USER_SLOTS: usize = 10;

fn toy(slots: usize, depth: usize) -> Toy {
    let mut config = config(240, 8, 400);
    config.limits.slots = slots;
    config.limits.steps_in_flight = depth;
    config.speculation_budget = 6;
    Toy::new(config)
}

fn serve(toy: &mut Toy, id: u64, prompt: &[TokenId], max_tokens: usize) {
    toy.add(id, Request { prompt: prompt.into(), max_tokens, ..Request::default() });
    toy.finish();
}

#[test]
fn a_next_turn_recomputes_little_whether_it_keeps_the_answer_or_rewrites_the_prompts_end() {
    for seed in 0..24 {
        let mut random = Random::new(seed);
        let mut toy = toy([5, ONE_USER_SLOTS][random.below(2)], 1 + random.below(4));
        let mut prompt = request(100 + random.below(500), 0).prompt;
        let mut shared = 0;
        for turn in 0..4 {
            serve(&mut toy, turn, &prompt, 1 + random.below(400));
            let recomputed = shared - toy.reused(turn);
            assert!(recomputed < 64 + 16, "{recomputed} of {shared} tokens in turn {turn} of seed {seed}");
            if random.below(2) == 0 {
                prompt.extend(toy.tokens(turn));
            }
            prompt.truncate(prompt.len() - random.below(8));
            shared = prompt.len();
            prompt.extend(vec![TokenId(40 + turn as u32); 20 + random.below(50)]);
        }
    }
}

#[test]
fn a_sequence_touches_no_more_slots_however_long_it_grows() {
    let touched = |prompt: usize, answer: usize| {
        let mut toy = toy(1000, 2);
        serve(&mut toy, 0, &request(prompt, 0).prompt, answer);
        let writes = toy.submitted.iter().flat_map(|(step, _)| &step.spans[0].state.writes);
        writes.map(|&(_, slot)| slot).collect::<HashSet<_>>().len()
    };
    for (prompt, answer) in [(100, 500), (100, 2000), (2000, 100)] {
        assert!(touched(prompt, answer) <= ONE_USER_SLOTS, "{prompt} + {answer} tokens");
    }
}

#[test]
fn decoding_updates_in_place_but_around_a_snapshot() {
    let mut toy = toy(5, 1);
    serve(&mut toy, 0, &request(10, 0).prompt, 100);
    let spans = toy.submitted[1..].iter().map(|(step, _)| &step.spans[0]);
    let moved = spans.filter(|span| span.state.read != span.state.written_at(span.positions.start));
    assert_eq!(Vec::from_iter(moved.map(|span| span.positions.start)), [63, 64]);
}

#[test]
fn the_second_request_to_part_from_a_prefix_leaves_a_snapshot_there() {
    let mut toy = toy(ONE_USER_SLOTS, 1);
    for id in 0..4 {
        serve(&mut toy, id, &[request(200, 0).prompt, vec![TokenId(40 + id as u32); 100]].concat(), 1);
    }
    assert_eq!([0, 1, 2, 3].map(|id| toy.reused(id)), [0, 192, 192, 192]);
    for id in 4..8 {
        serve(&mut toy, id, &[vec![TokenId(9); 100], vec![TokenId(40 + id as u32); 100]].concat(), 1);
    }
    assert_eq!([4, 5, 6, 7].map(|id| toy.reused(id)), [0, 0, 96, 96]);
}

#[test]
fn slots_bound_the_sequences_that_run_and_the_length_of_drafts() {
    for (slots, sequences, longest_span) in [(1, 1, 1), (4, 3, 1), (7, 6, 3), (40, 8, 6)] {
        let mut batch = toy(slots, 1);
        for id in 0..8 {
            batch.add(id, request(3, 5));
        }
        assert_eq!(batch.next_step().spans.len(), sequences);

        let mut alone = toy(slots, 1);
        serve(&mut alone, 0, &request(30, 0).prompt, 300);
        assert_eq!(alone.submitted[1..].iter().map(|(step, _)| step.tokens.len()).max(), Some(longest_span));
    }
}

#[test]
fn a_failed_requests_snapshot_is_not_resumed_from_once_its_pages_are_back() {
    let mut toy = toy(ONE_USER_SLOTS, 2);
    serve(&mut toy, 0, &[request(59, 0).prompt, vec![POISON]].concat(), 1);
    // This one is too short to save a snapshot.
    serve(&mut toy, 1, &request(33, 0).prompt, 1);
    serve(&mut toy, 2, &request(60, 0).prompt, 1);
    serve(&mut toy, 3, &request(60, 0).prompt, 1);
    assert_eq!([toy.reused(2), toy.reused(3)], [0, 32]);
}

#[test]
fn a_prefix_is_shared_only_under_the_same_adapter() {
    for slots in [0, ONE_USER_SLOTS] {
        let mut toy = toy(slots, 1);
        let adapters = [None, Some(0), Some(1), Some(0), None];
        for (id, adapter) in (0..).zip(adapters) {
            toy.add(id, Request { adapter: adapter.map(AdapterId), ..request(90, 1) });
            toy.finish();
        }
        assert_eq!([0, 1, 2, 3, 4].map(|id| toy.reused(id)), [0, 0, 0, 64, 64]);
    }
}
