//! The scheduler against a toy model whose "keys" are the tokens themselves, so any paging fault shows.

use std::collections::HashMap;

use super::*;
use crate::TokenId;
use crate::backend::Limits;
use crate::random::{Random, draw};
use crate::sampling::SamplingParams;
use crate::step::{PAGE_TOKENS, RowOutput, Step};

const VOCABULARY: usize = 50;

fn next_token(history: &[TokenId]) -> TokenId {
    let hash = history.iter().fold(0, |hash, token| draw(hash, token.0.into()));
    // It mostly repeats itself, so that some guesses are right and some wrong.
    let echo = history.iter().rev().nth(6).filter(|_| hash >> 61 > 0);
    echo.copied().unwrap_or(TokenId((hash % VOCABULARY as u64) as u32))
}

struct Toy {
    scheduler: Scheduler,
    limits: Limits,
    cache: Vec<TokenId>,
    events: HashMap<RequestId, Vec<Event>>,
}

impl Toy {
    fn new(rows: usize, output_rows: usize, pages: usize) -> Self {
        Self::guessing(rows, output_rows, pages, 0)
    }

    fn guessing(rows: usize, output_rows: usize, pages: usize, speculation_budget: usize) -> Self {
        let limits = Limits { rows, output_rows, pages };
        let scheduler = Scheduler::new(limits, pages * PAGE_TOKENS, VOCABULARY, speculation_budget);
        Self { scheduler, limits, cache: vec![TokenId(u32::MAX); pages * PAGE_TOKENS], events: HashMap::new() }
    }

    fn step(&mut self) -> Step {
        let (step, _) = self.scheduler.schedule();
        self.limits.check(&Default::default(), &step).unwrap();
        assert_eq!(step.tokens.is_empty(), self.scheduler.stats().requests == 0, "work must advance");
        let slot =
            |span: &crate::step::Span, at: usize| span.pages[at / PAGE_TOKENS].index() * PAGE_TOKENS + at % PAGE_TOKENS;
        let places: Vec<_> = step.places().collect();
        for (&(span, position), &token) in places.iter().zip(&step.tokens) {
            self.cache[slot(span, position)] = token;
        }
        let row_outputs = step.output_rows.iter().map(|output_row| {
            let (span, position) = places[output_row.row];
            let history: Vec<_> = (0..=position).map(|at| self.cache[slot(span, at)]).collect();
            RowOutput {
                token: Some(next_token(&history)),
                logits: output_row.wants_logits.then(|| vec![position as f32]),
            }
        });
        for (id, event) in self.scheduler.advance(row_outputs.collect()) {
            self.events.entry(id).or_default().push(event);
        }
        step
    }

    fn finish(&mut self) {
        while !self.step().tokens.is_empty() {}
    }

    fn tokens(&self, id: u64) -> Vec<TokenId> {
        let events = self.events.get(&RequestId(id)).into_iter().flatten();
        events.filter_map(|event| if let Event::Token(token) = event { Some(*token) } else { None }).collect()
    }
}

fn request(length: usize, max_tokens: usize) -> Request {
    Request { prompt: (0..length).map(|at| TokenId((at % 7) as u32)).collect(), max_tokens, ..Request::default() }
}

#[test]
fn any_traffic_gives_each_request_its_own_answer_and_leaks_no_page() {
    for seed in 0..150 {
        let mut random = Random::new(seed);
        let mut toy = Toy::guessing(1 + random.below(70), 1 + random.below(6), 5 + random.below(10), random.below(20));
        let (mut requests, mut cancelled) = (Vec::new(), Vec::new());
        for id in 0..12 {
            let mut request = request(1 + random.below(110), random.below(50));
            let changed = random.below(request.prompt.len());
            request.prompt[changed] = TokenId(random.below(VOCABULARY) as u32);
            request.logits_from = (random.below(4) == 0).then(|| random.below(request.prompt.len()));
            toy.scheduler.add(RequestId(id), request.clone()).unwrap();
            requests.push(request);
            (0..random.below(20)).for_each(|_| drop(toy.step()));
            if random.below(5) == 0 {
                cancelled.push(random.below(requests.len()) as u64);
                toy.scheduler.cancel(RequestId(*cancelled.last().unwrap()));
            }
        }
        toy.finish();
        assert_eq!(toy.scheduler.stats().held_pages, 0, "seed {seed}");

        for (id, request) in (0..).zip(requests).filter(|(id, _)| !cancelled.contains(id)) {
            let mut history = request.prompt.clone();
            (0..request.max_tokens).for_each(|_| history.push(next_token(&history)));
            assert_eq!(toy.tokens(id), history[request.prompt.len()..], "seed {seed}");

            let reported = toy.events[&RequestId(id)].iter().filter_map(|event| match event {
                Event::Logits(position) => Some(position[0] as usize),
                _ => None,
            });
            let end = request.prompt.len() + request.max_tokens.saturating_sub(1);
            assert!(reported.eq(request.logits_from.unwrap_or(end)..end), "seed {seed}");
        }
    }
}

#[test]
fn a_repeated_prompt_computes_only_what_follows_its_full_pages() {
    for (length, computed) in [(100, 4), (96, 32), (20, 20)] {
        let mut toy = Toy::new(256, 4, 16);
        toy.scheduler.add(RequestId(0), request(length, 1)).unwrap();
        toy.finish();
        toy.scheduler.add(RequestId(1), request(length, 1)).unwrap();
        assert_eq!(toy.step().tokens.len(), computed);
        assert_eq!(toy.scheduler.stats().reused_tokens as usize, length - computed);
        let reported = if let Event::Reused(tokens) = toy.events[&RequestId(1)][0] { tokens } else { 0 };
        assert_eq!(reported, length - computed);
    }
}

#[test]
fn a_long_prompt_is_chunked_and_never_stalls_a_decoding_request() {
    let mut toy = Toy::new(16, 4, 16);
    toy.scheduler.add(RequestId(0), request(3, 50)).unwrap();
    toy.step();
    toy.scheduler.add(RequestId(1), request(200, 1)).unwrap();
    for chunk in 0..5 {
        let spans: Vec<_> = toy.step().spans.into_iter().map(|span| span.positions).collect();
        assert_eq!(spans, [3 + chunk..4 + chunk, 15 * chunk..15 * (chunk + 1)]);
    }
}

#[test]
fn an_answer_ends_before_an_end_token_or_with_the_context() {
    let mut toy = Toy::new(16, 4, 1);
    toy.scheduler.add(RequestId(0), request(30, usize::MAX)).unwrap();
    let end_tokens = vec![next_token(&request(5, 0).prompt)];
    toy.scheduler.add(RequestId(1), Request { end_tokens, ..request(5, 9) }).unwrap();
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
        (Request { prompt: vec![TokenId(50)], ..request(1, 1) }, "50 is outside the model's vocabulary of 50"),
        (with(SamplingParams { temperature: f32::NAN, ..SamplingParams::default() }), "`temperature` is NaN"),
        (with(SamplingParams { top_p: 1.5, ..SamplingParams::default() }), "`top_p` is 1.5"),
    ];
    for (request, expected) in cases {
        let message = Toy::new(16, 4, 2).scheduler.add(RequestId(0), request).unwrap_err().to_string();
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
    let mut scheduler = Toy::new(16, 4, 2).scheduler;
    scheduler.add(RequestId(0), Request { sampling, ..request(1, 9) }).unwrap();
    for _ in 0..2 {
        scheduler.schedule();
        scheduler.advance(vec![RowOutput { token: Some(TokenId(9)), logits: None }]);
    }
    let penalties = scheduler.schedule().0.output_rows.remove(0).sampling.penalties;
    let penalties: Vec<_> =
        penalties.iter().map(|penalty| (penalty.token.0, penalty.repetition, penalty.offset)).collect();
    assert_eq!(penalties, [(0, 1.5, 0.0), (9, 1.5, -1.5)]);
}

#[test]
fn a_row_with_nan_logits_fails_its_own_request_only() {
    let mut scheduler = Toy::new(16, 4, 2).scheduler;
    (0..2).for_each(|id| scheduler.add(RequestId(id), request(3, 9)).unwrap());
    scheduler.schedule();
    let events = scheduler.advance([None, Some(TokenId(4))].map(|token| RowOutput { token, logits: None }).into());
    assert!(matches!(events[..], [(RequestId(0), Event::Failed(_)), (RequestId(1), Event::Token(TokenId(4)))]));
    assert_eq!(scheduler.stats().held_pages, 1);
}

#[test]
fn a_short_request_overtakes_long_prompts_which_take_turns() {
    let mut toy = Toy::new(16, 4, 32);
    for (id, length) in [(0, 300), (1, 300), (2, 5)] {
        toy.scheduler.add(RequestId(id), request(length, 3)).unwrap();
    }
    (0..3).for_each(|_| drop(toy.step()));
    assert_eq!((toy.tokens(2).len(), toy.scheduler.stats().waiting), (3, 1));
    assert_eq!(toy.step().spans[0].positions.len(), 16);
}

#[test]
fn a_guided_request_waits_for_each_mask_and_holds_up_no_other() {
    let mut scheduler = Toy::new(16, 4, 2).scheduler;
    scheduler.add(RequestId(0), Request { guided: true, ..request(3, 9) }).unwrap();
    scheduler.add(RequestId(1), request(3, 9)).unwrap();
    for mask in [None, Some(7), None, Some(3)] {
        mask.inspect(|&token| scheduler.guide(RequestId(0), [TokenId(token)].into_iter().collect()));
        let output_rows = scheduler.schedule().0.output_rows;
        let masks = Vec::from_iter(
            output_rows.iter().map(|output_row| output_row.sampling.allowed.as_ref().map(|mask| mask.words()[0])),
        );
        assert_eq!(masks, Vec::from_iter(mask.map(|token| Some(1 << token)).into_iter().chain([None])));
        scheduler.advance(vec![RowOutput { token: Some(TokenId(9)), logits: None }; output_rows.len()]);
    }
}

#[test]
fn bias_and_a_minimum_length_add_to_penalties() {
    let sampling = SamplingParams { repetition_penalty: 1.5, ..SamplingParams::default() };
    let (bias, end_tokens) = (vec![(TokenId(8), 2.0), (TokenId(0), -3.0)], vec![TokenId(5)]);
    let mut scheduler = Toy::new(16, 4, 2).scheduler;
    scheduler.add(RequestId(0), Request { sampling, bias, end_tokens, min_tokens: 1, ..request(1, 9) }).unwrap();
    for expected in [&[(0, 1.5, -3.0), (5, 1.0, -1e30), (8, 1.0, 2.0)][..], &[(0, 1.5, -3.0), (8, 1.5, 2.0)]] {
        let penalties = scheduler.schedule().0.output_rows.remove(0).sampling.penalties;
        assert_eq!(Vec::from_iter(penalties.iter().map(|each| (each.token.0, each.repetition, each.offset))), expected);
        scheduler.advance(vec![RowOutput { token: Some(TokenId(8)), logits: None }]);
    }
}

#[test]
fn guesses_save_steps_and_each_gets_the_choice_of_a_step_of_its_own() {
    let [(plain, plain_steps, choices), (guessed, steps, with_guesses)] = [0, 6].map(|speculation_budget| {
        let (mut toy, mut choices) = (Toy::guessing(64, 8, 20, speculation_budget), Vec::new());
        let sampling = SamplingParams { frequency_penalty: 1.0, ..SamplingParams::default() };
        let end_tokens = vec![TokenId(VOCABULARY as u32)];
        toy.scheduler.add(RequestId(0), Request { sampling, end_tokens, min_tokens: 99, ..request(30, 200) }).unwrap();
        let steps = std::iter::repeat_with(|| toy.step()).take_while(|step| !step.tokens.is_empty());
        let steps = steps
            .map(|step| choices.extend(step.output_rows.iter().map(|output_row| format!("{:?}", output_row.sampling))))
            .count();
        (toy.tokens(0), steps, choices)
    });
    assert_eq!(guessed, plain);
    assert!(10 * steps < 8 * plain_steps, "{steps} of {plain_steps}");
    assert!(choices.iter().all(|sampling| with_guesses.contains(sampling)));
}
