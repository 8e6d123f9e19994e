//! What goes into a step, one step at a time.

use super::toy::{Key, Toy, VOCABULARY, config, request, sampled};
use crate::TokenId;
use crate::engine::scheduler::Scheduler;
use crate::engine::{EngineConfig, Event, FinishReason, Request, RequestId};
use crate::graph::AdapterId;
use crate::sampling::SamplingParams;
use crate::step::{OutputRow, RowOutput};

fn output_rows(scheduler: &mut Scheduler) -> Vec<OutputRow> {
    scheduler.schedule().unwrap().step.output_rows
}

/// What the next step does to the first ten logits, if all are 3.
fn penalized(scheduler: &mut Scheduler) -> [f32; 10] {
    let mut logits = [3.0; 10];
    output_rows(scheduler)[0].sampling.adjust(&mut logits);
    logits
}

#[test]
fn a_repeated_prompt_computes_only_what_follows_its_full_pages() {
    for (length, computed) in [(100, 4), (96, 32), (20, 20)] {
        let mut toy = Toy::new(config(256, 4, 16));
        toy.add(0, request(length, 1));
        toy.finish();
        toy.add(1, request(length, 1));
        assert_eq!(toy.next_step().tokens.len(), computed);
        assert_eq!(toy.scheduler.stats().reused_tokens as usize, length - computed);
        assert_eq!(toy.reused(1), length - computed);
    }
}

#[test]
fn a_bounded_prefix_cache_evicts_old_prompts_though_it_has_room() {
    let distinct = |first| Request { prompt: [vec![TokenId(first)], vec![TokenId(0); 32]].concat(), ..request(0, 1) };
    for (idle_cache_tokens, oldest_reused) in [(None, 32), (Some(64), 0)] {
        let mut toy = Toy::new(EngineConfig { idle_cache_tokens, ..config(64, 4, 100) });
        let mut reused = Vec::new();
        for (id, first) in [1, 2, 3, 4, 5, 6, 6, 1].into_iter().enumerate() {
            let before = toy.scheduler.stats().reused_tokens;
            toy.add(id as u64, distinct(first));
            toy.finish();
            reused.push(toy.scheduler.stats().reused_tokens - before);
        }
        assert_eq!(reused, [0, 0, 0, 0, 0, 0, 32, oldest_reused]);
    }
}

#[test]
fn a_long_prompt_is_chunked_and_never_stalls_a_decoding_request() {
    let mut toy = Toy::new(config(16, 4, 16));
    toy.add(0, request(3, 50));
    toy.step();
    toy.add(1, request(200, 1));
    for chunk in 0..5 {
        let spans: Vec<_> = toy.next_step().spans.iter().map(|span| span.positions.clone()).collect();
        assert_eq!(spans, [3 + chunk..4 + chunk, 15 * chunk..15 * (chunk + 1)]);
    }
}

#[test]
fn an_answer_ends_before_an_end_token_or_with_the_context() {
    let mut toy = Toy::new(config(16, 4, 1));
    toy.add(0, request(30, usize::MAX));
    let end_tokens = vec![Key::after(&request(5, 0).prompt, None).next_token(0).unwrap()];
    toy.add(1, Request { end_tokens, ..request(5, 9) });
    toy.finish();
    assert!(matches!(toy.events[&RequestId(0)][..], [_, _, Event::Finished(FinishReason::Length)]));
    assert!(matches!(toy.events[&RequestId(1)][..], [Event::Finished(FinishReason::Stop)]));
}

#[test]
fn requests_that_could_never_run_are_refused_with_the_numbers() {
    let with = |sampling| Request { sampling, ..request(3, 1) };
    let cases = [
        (request(0, 1), "empty"),
        (request(65, 0), "65 tokens, but the context holds 64"),
        (request(64, 1), "64 tokens and needs one more to answer, but the context holds 64"),
        (Request { prompt: vec![TokenId(52)], ..request(1, 1) }, "52 is outside the model's vocabulary of 52"),
        (Request { adapter: Some(AdapterId(2)), ..request(1, 1) }, "no adapter 2: the model was loaded with 2"),
        (with(SamplingParams { temperature: f32::NAN, ..SamplingParams::default() }), "`temperature` is NaN"),
        (with(SamplingParams { top_p: 1.5, ..SamplingParams::default() }), "`top_p` is 1.5"),
    ];
    for (request, expected) in cases {
        let message = Toy::new(config(16, 4, 2)).scheduler.add(RequestId(0), request).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn repetition_covers_the_prompt_but_presence_and_frequency_only_the_answer() {
    let sampling = SamplingParams {
        repetition_penalty: 1.5,
        presence_penalty: 1.0,
        frequency_penalty: 0.25,
        ..SamplingParams::default()
    };
    let mut scheduler = Scheduler::new(config(16, 4, 2));
    scheduler.add(RequestId(0), Request { sampling, ..request(1, 9) }).unwrap();
    for _ in 0..2 {
        scheduler.schedule();
        scheduler.advance(sampled(vec![RowOutput { token: Some(TokenId(9)), logits: None }]));
    }
    assert_eq!(penalized(&mut scheduler), [2.0, 3.0, 3.0, 3.0, 3.0, 3.0, 3.0, 3.0, 3.0, 0.5]);
}

#[test]
fn a_row_with_nan_logits_fails_its_own_request_only() {
    let mut scheduler = Scheduler::new(config(16, 4, 2));
    for id in 0..2 {
        scheduler.add(RequestId(id), request(3, 9)).unwrap();
    }
    scheduler.schedule();
    let events =
        scheduler.advance(sampled([None, Some(TokenId(4))].map(|token| RowOutput { token, logits: None }).into()));
    assert!(matches!(events[..], [(RequestId(0), Event::Failed(_)), (RequestId(1), Event::Token(TokenId(4)))]));
    assert_eq!(scheduler.stats().held_pages, 1);
}

#[test]
fn a_short_request_overtakes_long_prompts_which_take_turns() {
    let mut toy = Toy::new(config(16, 4, 32));
    for (id, length) in [(0, 300), (1, 300), (2, 5)] {
        toy.add(id, request(length, 3));
    }
    for _ in 0..3 {
        toy.step();
    }
    assert_eq!((toy.tokens(2).len(), toy.scheduler.stats().waiting), (3, 1));
    assert_eq!(toy.next_step().spans[0].positions.len(), 16);
}

#[test]
fn a_guided_request_waits_for_each_mask_and_holds_up_no_other() {
    let mut scheduler = Scheduler::new(config(16, 4, 2));
    scheduler.add(RequestId(0), Request { guided: true, ..request(3, 9) }).unwrap();
    scheduler.add(RequestId(1), request(3, 9)).unwrap();
    for mask in [None, Some(7), None, Some(3)] {
        mask.inspect(|&token| scheduler.guide(RequestId(0), [TokenId(token)].into_iter().collect()));
        let output_rows = output_rows(&mut scheduler);
        let masks = Vec::from_iter(
            output_rows.iter().map(|output_row| output_row.sampling.allowed.as_ref().map(|mask| mask.words()[0])),
        );
        assert_eq!(masks, Vec::from_iter(mask.map(|token| Some(1 << token)).into_iter().chain([None])));
        scheduler.advance(sampled(vec![RowOutput { token: Some(TokenId(9)), logits: None }; output_rows.len()]));
    }
}

#[test]
fn bias_and_a_minimum_length_add_to_penalties() {
    let sampling = SamplingParams { repetition_penalty: 1.5, ..SamplingParams::default() };
    let bias = vec![(TokenId(8), 2.0), (TokenId(0), -3.0)];
    let end_tokens = vec![TokenId(5)];
    let mut scheduler = Scheduler::new(config(16, 4, 2));
    scheduler.add(RequestId(0), Request { sampling, bias, end_tokens, min_tokens: 1, ..request(1, 9) }).unwrap();
    for expected in [[-1.0, -1e30, 5.0], [-1.0, 3.0, 4.0]] {
        let logits = penalized(&mut scheduler);
        assert_eq!([logits[0], logits[5], logits[8]], expected);
        scheduler.advance(sampled(vec![RowOutput { token: Some(TokenId(8)), logits: None }]));
    }
}

#[test]
fn drafts_save_steps_and_each_row_is_sampled_as_in_a_step_of_its_own() {
    let [plain, drafted] = [0, 6].map(|speculation_budget| {
        let mut toy = Toy::new(EngineConfig { speculation_budget, ..config(64, 8, 20) });
        let sampling = SamplingParams { frequency_penalty: 1.0, ..SamplingParams::default() };
        let end_tokens = vec![TokenId(VOCABULARY as u32)];
        toy.add(0, Request { sampling, end_tokens, min_tokens: 99, ..request(30, 200) });
        toy.finish();
        toy
    });
    assert_eq!(drafted.tokens(0), plain.tokens(0));
    assert!(10 * drafted.submitted.len() < 8 * plain.submitted.len(), "{}", drafted.submitted.len());
    let [plain, drafted] = [plain, drafted].map(|toy| {
        let output_rows = toy.submitted.into_iter().flat_map(|(step, _)| step.output_rows);
        Vec::from_iter(output_rows.map(|output_row| format!("{:?}", output_row.sampling)))
    });
    assert!(plain.iter().all(|sampling| drafted.contains(sampling)));
}
