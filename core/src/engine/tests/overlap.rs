//! Several steps in flight.

use super::toy::{Key, POISON, RESTLESS, Toy, VOCABULARY, config, drafter, request};
use crate::TokenId;
use crate::backend::Limits;
use crate::engine::{DraftCosts, Event, FinishReason, GroupId, Request, RequestId, page_quota};
use crate::graph::{AdapterId, CachePool};
use crate::random::Random;
use crate::step::MAX_STEPS_IN_FLIGHT;

fn toy_at_depth(depth: usize, speculation_budget: usize) -> Toy {
    let mut config = config(64, 8, 20);
    config.limits.steps_in_flight = depth;
    config.speculation_budget = speculation_budget;
    Toy::new(config)
}

/// The answer that a request must get, worked out with no scheduler, and how it ends. `None` is a failure.
fn expected(request: &Request) -> (Vec<TokenId>, Option<FinishReason>) {
    let mut key = Key::after(&request.prompt, request.adapter);
    let mut answer: Vec<TokenId> = Vec::new();
    loop {
        let is_penalized = request.sampling.frequency_penalty != 0.0;
        let penalized = if is_penalized { answer.iter().map(|token| u64::from(token.0)).sum() } else { 0 };
        let Some(token) = key.next_token(penalized) else { return (answer, None) };
        if request.max_tokens > 0 {
            if request.end_tokens.contains(&token) {
                return (answer, Some(FinishReason::Stop));
            }
            answer.push(token);
            key = key.then(token);
        }
        if answer.len() == request.max_tokens {
            return (answer, Some(FinishReason::Length));
        }
    }
}

/// Prompts share prefixes. Some requests stop early, some have penalties, some want logits, and some fail. Half
/// are in one of two groups, and some have adapters.
fn random_request(random: &mut Random) -> Request {
    let mut request = request(1 + random.below(110), random.below(50));
    let length = request.prompt.len();
    request.prompt[random.below(length)] = TokenId(random.below(VOCABULARY) as u32);
    request.end_tokens = (0..random.below(8)).map(|_| TokenId(7 + random.below(VOCABULARY - 7) as u32)).collect();
    request.sampling.frequency_penalty = random.below(2) as f32;
    request.group = [None, None, Some(GroupId(0)), Some(GroupId(1))][random.below(4)];
    request.adapter = [None, None, None, Some(AdapterId(0)), Some(AdapterId(1))][random.below(5)];
    match random.below(8) {
        0 | 1 => request.logits_from = Some(random.below(length)),
        2 => request.prompt[length - 1] = POISON,
        3 | 4 => request.prompt[0] = RESTLESS,
        _ => {}
    }
    request
}

/// Pools that hold little more than the longest request, so that preemption is common. Half have recurrent state.
fn random_memory(random: &mut Random) -> (Limits, Vec<CachePool>) {
    let mut config = config(1 + random.below(70), 1 + random.below(6), 0);
    let window = Some(2 + random.below(60));
    let windows = &[vec![None], vec![window], vec![None, window]][random.below(3)];
    config.pools = windows.iter().map(|&window| CachePool { window }).collect();
    config.limits.pages = config.pools.iter().map(|&pool| page_quota(pool).min(5) + random.below(8)).collect();
    config.limits.slots = random.below(2) * (1 + random.below(14));
    (config.limits, config.pools)
}

/// A third have a draft model, and a third an MTP head.
fn random_toy(random: &mut Random, depth: usize) -> Toy {
    let mut config = config(0, 0, 0);
    (config.limits, config.pools) = random_memory(random);
    config.limits.steps_in_flight = depth;
    config.speculation_budget = random.below(20);
    let is_mtp = random.below(2) == 0;
    let (limits, pools) =
        if is_mtp { (Limits::alone(9, 0, 200), vec![CachePool { window: None }]) } else { random_memory(random) };
    let limits = Limits { output_rows: config.speculation_budget / 2, ..limits };
    let costs = DraftCosts { draft_step: 0.02, draft_row: 0.001, verified_row: 0.01, prefill_row: 0.1 };
    config.drafter = (random.below(3) > 0).then(|| drafter(limits, pools, costs, is_mtp));
    let mut toy = Toy::new(config);
    toy.agreement = 70;
    toy
}

#[test]
fn any_traffic_gives_the_same_tokens_at_every_depth_and_leaks_nothing() {
    for depth in 1..=MAX_STEPS_IN_FLIGHT {
        let mut preemptions = 0;
        // Spans with drafts, preemptions, and pages reused.
        let mut with_state = [0; 3];
        let mut drafts = [0; 2];
        let mut endings = Vec::new();
        for seed in 0..300 {
            let mut random = Random::new(seed);
            let mut toy = random_toy(&mut random, depth);
            // A cancelled request's id goes to the next one, which must get none of its results.
            let mut requests: Vec<Request> = Vec::new();
            for _ in 0..14 {
                let mut id = requests.len();
                let request = random_request(&mut random);
                if id > 0 && random.below(5) == 0 {
                    id = random.below(id);
                    toy.scheduler.cancel(RequestId(id as u64));
                    toy.events.remove(&RequestId(id as u64));
                    requests[id] = request.clone();
                } else {
                    requests.push(request.clone());
                }
                toy.add(id as u64, request);
                for _ in 0..random.below(20) {
                    toy.step();
                }
            }
            toy.finish();
            let place = format!("seed {seed} at depth {depth}");
            let stats = toy.scheduler.stats();
            assert_eq!([stats.held_pages, stats.held_slots], [0, 0], "{place}");
            preemptions += stats.preemptions;
            drafts[0] += stats.drafter.accepted;
            drafts[1] += stats.drafter.drafted - stats.drafter.accepted;
            let spans = toy.submitted.iter().flat_map(|(step, _)| &step.spans);
            with_state[0] += spans.filter(|span| span.state.writes.len() > 2).count() as u64;
            if !toy.submitted[0].0.spans[0].state.writes.is_empty() {
                with_state[1] += stats.preemptions;
                with_state[2] += stats.reused_tokens / 32;
            }
            endings.extend((0..).zip(&requests).map(|(id, request)| assert_served(&toy, id, request, &place)));
        }
        assert!(preemptions > 50, "{preemptions}");
        assert!(drafts.iter().all(|&count| count > 1000), "{drafts:?} right and wrong");
        assert!(with_state.iter().all(|&count| count > 30), "{with_state:?}");
        assert!([None, Some(FinishReason::Stop), Some(FinishReason::Length)].iter().all(|end| endings.contains(end)));
    }
}

fn assert_served(toy: &Toy, id: u64, request: &Request, place: &str) -> Option<FinishReason> {
    let (answer, ending) = expected(request);
    let events = &toy.events[&RequestId(id)];
    assert_eq!(toy.tokens(id), answer, "{place}");
    match events.last().unwrap() {
        Event::Finished(reason) => assert_eq!(Some(*reason), ending, "{place}"),
        last => assert!(matches!(last, Event::Failed(_)) && ending.is_none(), "{place}: {last:?}"),
    }
    let reported = events.iter().filter_map(|event| match event {
        Event::Logits(position) => Some(position[0] as usize),
        _ => None,
    });
    let samples = answer.len() + usize::from(ending == Some(FinishReason::Stop));
    let end = request.prompt.len() + samples.saturating_sub(1);
    assert!(reported.eq(request.logits_from.unwrap_or(end)..end), "{place}");
    ending
}

#[test]
fn the_queue_stays_full_and_no_step_runs_past_the_token_limit() {
    let mut toy = toy_at_depth(4, 0);
    toy.add(0, request(100, 20));
    toy.finish();
    let depths = Vec::from_iter(toy.submitted.iter().map(|(_, in_flight)| *in_flight));
    assert_eq!(depths, [vec![0, 1, 2], vec![3; 18]].concat());
}

#[test]
fn only_a_step_with_a_draft_is_read_before_the_next_is_submitted() {
    let mut toy = toy_at_depth(4, 6);
    toy.add(0, request(30, 300));
    toy.finish();
    let mut kinds = [0, 0];
    for [(step, _), (_, in_flight)] in toy.submitted[1..].array_windows() {
        let has_draft = step.tokens.len() > 1;
        assert_eq!(*in_flight == 0, has_draft);
        kinds[usize::from(has_draft)] += 1;
    }
    assert!(kinds.iter().all(|&count| count > 20), "{kinds:?}");
}

#[test]
fn a_guided_request_is_never_sampled_ahead_of_its_mask() {
    let mut toy = toy_at_depth(4, 6);
    toy.add(0, Request { guided: true, ..request(3, 9) });
    for tokens in 1..=9 {
        toy.scheduler.guide(RequestId(0), [TokenId(1)].into_iter().collect());
        toy.finish();
        assert_eq!([toy.tokens(0).len(), toy.submitted.len()], [tokens; 2]);
    }
}

#[test]
fn a_prefix_is_shared_while_the_step_that_computes_it_is_in_flight() {
    let mut toy = toy_at_depth(4, 0);
    toy.add(0, request(130, 1));
    toy.add(1, request(130, 1));
    toy.step();
    assert_eq!(toy.scheduler.stats().reused_tokens, 128);
}

#[test]
fn a_failed_requests_pages_leave_the_prefix_cache() {
    let mut toy = toy_at_depth(2, 0);
    let mut poisoned = request(40, 5);
    poisoned.prompt[39] = POISON;
    toy.add(0, poisoned);
    toy.finish();
    toy.add(1, request(40, 5));
    toy.finish();
    assert_eq!(toy.scheduler.stats().reused_tokens, 0);
}
