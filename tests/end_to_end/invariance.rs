//! On the CPU, a request's logits are bit-equal however it is batched, chunked, cached, preempted, threaded or
//! overlapped.

use halfbyte::internal::{Workload, compile};
use halfbyte::{Backend, KvCache};
use halfbyte_core::TokenId;
use halfbyte_core::engine::{Engine, Event, Request, RequestId};
use halfbyte_core::random::Random;
use halfbyte_core::sampling::SamplingParams;
use halfbyte_test_kit::{BASIC_SET, FRANCE, HostBackend, any_backend, checkpoint, halfbyte, open};

#[derive(Clone, Debug, Default, PartialEq)]
struct Answer {
    tokens: Vec<TokenId>,
    logit_bits: Vec<Vec<u32>>,
}

/// Prompts with common prefixes, so that they share pages. Greedy, top-k and unrestricted sampling all occur.
fn requests(random: &mut Random) -> Vec<Request> {
    let prefix: Vec<_> = (0..100).map(|_| TokenId(random.below(480) as u32)).collect();
    let request = |index: usize| {
        let mut prompt = prefix[..if index < 2 { 100 } else { random.below(100) }].to_vec();
        prompt.extend((0..1 + random.below(40)).map(|_| TokenId(random.below(480) as u32)));
        let (temperature, top_k, top_p) = [(0.0, 0, 1.0), (3.0, 10, 1.0), (3.0, 0, 1.0), (2.0, 0, 0.9)][index % 4];
        let sampling = SamplingParams {
            temperature,
            top_k,
            top_p,
            repetition_penalty: 1.2,
            seed: random.bits(),
            ..SamplingParams::default()
        };
        let logits_from = Some(if index == 5 { 0 } else { prompt.len() - 1 });
        Request { prompt, max_tokens: 1 + random.below(40), sampling, logits_from, ..Request::default() }
    };
    (0..7).map(request).collect()
}

/// Runs `gap()` steps after adding each request, and then runs them all to the end.
fn serve(engine: &mut Engine, requests: &[Request], mut gap: impl FnMut() -> usize) -> Vec<Answer> {
    let mut answers = vec![Answer::default(); requests.len()];
    let mut step = |engine: &mut Engine| {
        for (RequestId(id), event) in pollster::block_on(engine.step()).unwrap() {
            let answer = &mut answers[id as usize];
            match event {
                Event::Token(token) => answer.tokens.push(token),
                Event::Logits(row) => answer.logit_bits.push(row.into_iter().map(f32::to_bits).collect()),
                Event::Reused(_) => {}
                last => assert!(matches!(last, Event::Finished(_)), "{last:?}"),
            }
        }
    };
    for (id, request) in (0..).zip(requests) {
        engine.add(RequestId(id), request.clone()).unwrap();
        for _ in 0..gap() {
            step(engine);
        }
    }
    while engine.stats().requests > 0 {
        step(engine);
    }
    assert_eq!(engine.stats().held_pages, 0, "pages leaked");
    answers
}

#[test]
fn logits_are_bit_equal_alone_in_any_batch_under_any_chunking_and_after_a_prefix_hit() {
    let others = [
        "mistral-window",
        "gemma3-w4a16",
        "granite-moe",
        "qwen3-moe-awq",
        "qwen3_5-awq",
        "qwen3_5-moe-w4a16",
        "phi3-awq",
    ];
    let in_f16 = BASIC_SET.into_iter().chain(others).map(|name| (name, KvCache::F16));
    let in_int8 = ["qwen2-awq-odd", "mistral-window"].map(|name| (name, KvCache::Int8));
    for (seed, (name, kv_cache)) in (0..).zip(in_f16).chain((8..).zip(in_int8)) {
        for backend in HostBackend::cpu() {
            let load = |threads, workload| {
                let mut options = backend.options(threads);
                options.kv_cache = kv_cache;
                // Phi's own context is shorter than the longest request.
                options.session_len = 192.try_into().ok().filter(|_| name == "phi3-awq");
                compile(&open(name), &options, workload).unwrap().into_engine().0
            };
            let mut random = Random::new(seed);
            let requests = requests(&mut random);
            let alone = requests.chunks(1).flat_map(|request| serve(&mut load(1, Workload::default()), request, || 0));
            let alone: Vec<Answer> = alone.collect();
            assert!(alone.iter().all(|answer| !answer.logit_bits.is_empty()));

            for round in 0..4 {
                let rows = if round == 0 { 1 } else { 2 + random.below(150) };
                // Six pages hold only the longest request, so the odd rounds preempt.
                let kv_tokens = Some(if round % 2 == 1 { 192 } else { 4096 });
                let workload = Workload {
                    rows: Some(rows),
                    output_rows: Some(1 + random.below(8)),
                    kv_tokens,
                    steps_in_flight: Some(1 + random.below(8)),
                    ..Workload::default()
                };
                let mut engine = load(1 + random.below(3), workload);
                let place = format!("{name} on {backend:?} with {kv_cache:?} and {workload:?}");
                assert!(serve(&mut engine, &requests, || random.below(4)) == alone, "{place}");
                assert!(serve(&mut engine, &requests, || 0) == alone, "{place}, again");
                assert!(engine.stats().reused_tokens >= 96, "{place}: the prefix cache was not used");

                // Without logits, rows go through the screened head.
                let screened: Vec<_> =
                    requests.iter().map(|request| Request { logits_from: None, ..request.clone() }).collect();
                let answers = serve(&mut engine, &screened, || random.below(4));
                assert!(
                    answers.iter().zip(&alone).all(|(found, alone)| found.tokens == alone.tokens),
                    "{place}, screened"
                );
            }
        }
    }
}

#[test]
fn every_depth_gives_the_same_tokens() {
    for backend in [Backend::Reference, Backend::Cpu] {
        any_backend::every_depth_gives_the_same_tokens(backend);
    }
}

#[test]
fn speculation_changes_no_token() {
    let settings = [&["--temperature=0"][..], &["--temperature=2", "--repetition-penalty=1.05", "--seed=1"]];
    for (backend, flags) in HostBackend::cpu().flat_map(|backend| settings.map(|flags| (backend, flags))) {
        let run = || {
            halfbyte("run", checkpoint("qwen2-awq"))
                .args([FRANCE, "--ignore-eos", "--max-tokens=150"])
                .args(flags)
                .args(backend.flags())
        };
        assert_eq!(run().json()["output_ids"], run().args(["--no-speculation"]).json()["output_ids"], "{backend:?}");
    }
}
