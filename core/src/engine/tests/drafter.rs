//! A draft model or an MTP head: what it gains, and what it may lose.

use super::toy::{RESTLESS, Toy, VOCABULARY, config, drafter, request};
use crate::TokenId;
use crate::backend::Limits;
use crate::engine::{DraftCosts, Request};
use crate::graph::CachePool;

/// About what SmolLM2-135M costs beside SmolLM2-360M on the CPU.
const DEAR: DraftCosts = DraftCosts { draft_step: 0.43, draft_row: 0.056, verified_row: 0.1, prefill_row: 0.15 };
/// A drafter of a twentieth of the size.
const CHEAP: DraftCosts = DraftCosts { draft_step: 0.07, draft_row: 0.008, ..DEAR };

fn toy(costs: Option<DraftCosts>, is_mtp: bool, agreement: u64) -> Toy {
    let mut config = config(240, 8, 200);
    config.speculation_budget = 6;
    config.limits.steps_in_flight = 2;
    let pools = vec![CachePool { window: None }];
    config.drafter = costs.map(|costs| drafter(Limits::alone(240, 3, 6400), pools, costs, is_mtp));
    let mut toy = Toy::new(config);
    toy.agreement = agreement;
    toy
}

/// A request that prompt lookup cannot help, with a prompt that shares no page with another `id`'s.
fn restless(id: u64, length: usize, max_tokens: usize) -> Request {
    let mut request = request(length, max_tokens);
    request.prompt[0] = RESTLESS;
    request.prompt[1].0 = id as u32;
    request
}

/// Serves requests one by one. Returns the time that `costs` give for the steps that were really taken.
fn serve(toy: &mut Toy, costs: DraftCosts, requests: impl Iterator<Item = Request>) -> f32 {
    for (id, request) in (0..).zip(requests) {
        toy.add(id, request);
        toy.finish();
    }
    let of_model = toy.submitted.iter().map(|(step, _)| {
        let verified = step.output_rows.len().saturating_sub(1);
        1.0 + costs.verified_row * verified as f32 + costs.prefill_row * (step.tokens.len() - verified - 1) as f32
    });
    let stats = toy.scheduler.stats().drafter;
    of_model.sum::<f32>() + costs.draft_step * stats.steps as f32 + costs.draft_row * (stats.rows - stats.steps) as f32
}

/// The time with a drafter, as a share of that without.
fn time(costs: DraftCosts, is_mtp: bool, agreement: u64, count: u64, prompt: usize, answer: usize) -> f32 {
    let [with, without] = [Some(costs), None].map(|drafter| {
        let mut toy = toy(drafter, is_mtp, agreement);
        let time = serve(&mut toy, costs, (0..count).map(|id| restless(id, prompt, answer)));
        (time, toy.tokens(0))
    });
    assert_eq!(with.1, without.1);
    with.0 / without.0
}

#[test]
fn a_drafter_never_costs_five_percent_whatever_it_gets_right() {
    for (costs, is_mtp) in [(DEAR, false), (CHEAP, false), (CHEAP, true)] {
        for agreement in [0, 20, 40, 55, 70] {
            for (prompt, answer) in [(10, 5), (40, 30), (40, 70), (40, 128), (10, 600), (500, 100)] {
                let time = time(costs, is_mtp, agreement, 1, prompt, answer);
                assert!(time < 1.05, "{time} at {agreement}% for {prompt} + {answer} tokens with {costs:?}");
            }
        }
    }
}

#[test]
fn nor_does_it_in_an_answer_that_ends_without_warning() {
    for costs in [DEAR, CHEAP] {
        let times = (0..VOCABULARY as u64).map(|id| {
            let request = Request { end_tokens: vec![TokenId(0)], ..restless(id, 20, 1000) };
            let [with, without] =
                [Some(costs), None].map(|own| serve(&mut toy(own, false, 0), costs, [request.clone()].into_iter()));
            with / without
        });
        let worst = times.fold(0.0, f32::max);
        assert!(worst > 1.01 && worst < 1.05, "{worst} with {costs:?}");
    }
}

#[test]
fn a_drafter_skips_what_it_cannot_afford_to_read() {
    for is_mtp in [false, true] {
        let mut toy = toy(Some(DEAR), is_mtp, 100);
        serve(&mut toy, DEAR, [restless(0, 2000, 200)].into_iter());
        let stats = toy.scheduler.stats().drafter;
        assert!(stats.rows < 2000 / 2 && stats.accepted > 100 && stats.accepted == stats.drafted, "{stats:?}");
    }
}

#[test]
fn a_drafter_that_is_mostly_right_gains() {
    for (costs, is_mtp, agreement, most) in [(DEAR, false, 90, 0.85), (CHEAP, false, 80, 0.6), (CHEAP, true, 80, 0.6)] {
        let time = time(costs, is_mtp, agreement, 4, 40, 300);
        assert!(time < most, "{time} at {agreement}% with {costs:?}");
    }
}

#[test]
fn a_perfect_drafter_has_every_token_accepted_in_a_batch_with_penalties_and_after_prefix_hits() {
    for is_mtp in [false, true] {
        let mut toy = toy(Some(CHEAP), is_mtp, 100);
        for id in 0..7 {
            let mut request = restless(0, 100 + 9 * id as usize, 106);
            request.sampling.frequency_penalty = 1.0;
            toy.add(id, request);
            for _ in 0..16 + 8 * id {
                toy.step();
            }
        }
        toy.finish();
        let stats = toy.scheduler.stats();
        assert!(stats.reused_tokens > 0 && stats.drafter.drafted > 200, "{stats:?}");
        assert_eq!(stats.drafter.accepted, stats.drafter.drafted);
    }
}

#[test]
fn a_draft_model_reads_only_what_its_own_prefix_cache_lacks() {
    // Reading is so cheap that it skips nothing.
    let mut toy = toy(Some(DraftCosts { draft_row: 0.001, ..CHEAP }), false, 100);
    let rows = [0, 1].map(|id| {
        let before = toy.scheduler.stats().drafter.rows;
        toy.add(id, restless(0, 325, 100));
        toy.finish();
        toy.scheduler.stats().drafter.rows - before
    });
    assert_eq!(rows[0] - rows[1], 320);
}

#[test]
fn a_drafter_that_has_backed_off_comes_back_once_it_is_right() {
    let mut toy = toy(Some(CHEAP), false, 0);
    toy.add(0, restless(0, 40, 2000));
    let mut drafted = Vec::new();
    for (agreement, length) in [(0, 200), (0, 400), (100, 800), (100, 1000)] {
        toy.agreement = agreement;
        let before = toy.scheduler.stats().drafter.drafted;
        while toy.tokens(0).len() < length {
            toy.step();
        }
        drafted.push(toy.scheduler.stats().drafter.drafted - before);
    }
    assert!(drafted[1] < 50 && drafted[3] > 150, "{drafted:?}");
}

#[test]
fn prompt_lookup_goes_first_where_the_text_repeats() {
    let [repeating, restless] = [request(40, 400), restless(0, 40, 400)].map(|request| {
        let mut toy = toy(Some(DEAR), false, 80);
        serve(&mut toy, DEAR, [request].into_iter());
        let verified: usize = toy.submitted.iter().map(|(step, _)| step.output_rows.len() - 1).sum();
        verified as u64 - toy.scheduler.stats().drafter.drafted
    });
    assert!(repeating > 100 && restless < 10, "{repeating} and {restless} tokens came from prompt lookup");
}
