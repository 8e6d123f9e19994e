//! Qwen3.5's recurrent state, through the engine on the CPU.

use halfbyte::Backend;
use halfbyte::internal::{Weights, Workload, open_backend};
use halfbyte_core::TokenId;
use halfbyte_core::engine::{Engine, Event, Request, RequestId};
use halfbyte_core::load::{CacheSize, Host, LoadPlan};
use halfbyte_test_kit::any_backend::{events_of, tokens_of};
use halfbyte_test_kit::{Expected, FRANCE, HostBackend, checkpoint, compiled, compiled_for, halfbyte, open};

const MODEL: &str = "qwen3_5-awq";

fn last_logits(engine: &mut Engine, prompt: &[TokenId]) -> Vec<u32> {
    let request = Request { prompt: prompt.into(), logits_from: Some(prompt.len() - 1), ..Request::default() };
    let logits = |event| if let Event::Logits(row) = event { Some(row) } else { None };
    events_of(engine, request).into_iter().find_map(logits).unwrap().into_iter().map(f32::to_bits).collect()
}

/// The template opens the answer with `<think>`, and in the next turn writes it without. A raw text just goes on.
#[test]
fn a_next_turn_recomputes_under_256_of_the_earlier_tokens_and_gets_the_same_logits() {
    let tokenizer = open(MODEL).tokenizer().unwrap();
    let turn = |text: &str| format!("<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n");
    let first = tokenizer.encode(&(turn(&FRANCE.repeat(100)) + "<think>\n")).unwrap();
    let rewritten = turn(&FRANCE.repeat(100)) + "Paris.<|im_end|>\n" + &turn(FRANCE) + "<think>\n";
    assert!(first.len() > 600);
    for ranks in [1, 2] {
        let (mut engine, _) = compiled(MODEL, Backend::Cpu, ranks).into_engine();
        let request = Request { prompt: first.clone(), max_tokens: 400, ..Request::default() };
        let continued = [first.clone(), tokens_of(events_of(&mut engine, request))].concat();
        for (earlier, next) in [(continued.len(), continued), (first.len(), tokenizer.encode(&rewritten).unwrap())] {
            let before = engine.stats().reused_tokens;
            let logits = last_logits(&mut engine, &next);
            let recomputed = earlier - (engine.stats().reused_tokens - before) as usize;
            assert!(recomputed < 256, "{recomputed} of {earlier} tokens on {ranks} ranks");
            assert!(logits == last_logits(&mut compiled(MODEL, Backend::Cpu, ranks).into_engine().0, &next));
        }
    }
}

#[test]
fn state_memory_is_the_same_for_any_context() {
    let states = |context: &str| {
        let log = halfbyte("run", checkpoint(MODEL)).args([FRANCE, "--session-len", context]).succeeds().stderr;
        log.split(';').find(|part| part.contains("recurrent states")).unwrap().to_owned()
    };
    // Three layers, each with 128 × 512 numbers and three past inputs of 1,024.
    assert_eq!([states("64"), states("4096")], [" up to 10 recurrent states of 823.3 kB"; 2]);
}

/// The CPU's working space counts as 200 MB, and a state takes 0.8 MB.
#[test]
fn a_batch_is_bounded_by_the_slots_that_fit_beside_its_cache() {
    let mut folder = open(MODEL);
    folder.checkpoint.config.vision = None;
    let plan =
        pollster::block_on(LoadPlan::new(folder.source(), &folder.checkpoint, Weights::Stored)).unwrap().unwrap();
    let (backend, _) = open_backend(&HostBackend::cpu().next().unwrap().options(1)).unwrap();
    let workload = Workload { shared_cache: Some(CacheSize::Percent(80.0)), ..Workload::default() };
    let free_bytes = 225_000_000;
    let host = Host { free_bytes: Some(free_bytes), ..Host::default() };
    let summary = pollster::block_on(plan.compile(backend, workload, host)).unwrap().summary;
    let state_bytes = summary.slot_bytes * summary.limits.slots as u64;
    assert!(200_000_000 + summary.resident_bytes + summary.kv_budget_bytes + state_bytes <= free_bytes, "{summary:?}");
    assert!((8..16).contains(&summary.limits.slots), "{summary:?}");
    assert!(summary.notices.iter().any(|notice| notice.contains("sequences run at once, not 48")), "{summary:?}");
}

#[test]
fn preempted_sequences_resume_to_the_same_answers() {
    let ids = Expected::of(MODEL).ids;
    let requests = [30, 90, 60, 100].map(|length| {
        let prompt = ids[length / 3..][..length].iter().copied().map(TokenId).collect();
        Request { prompt, max_tokens: 120, ..Request::default() }
    });
    let alone = requests
        .clone()
        .map(|request| tokens_of(events_of(&mut compiled(MODEL, Backend::Cpu, 1).into_engine().0, request)));

    let workload = Workload { shared_cache: Some(CacheSize::Tokens(640)), rows: Some(50), ..Workload::default() };
    let (mut engine, _) = compiled_for(MODEL, Backend::Cpu, 1, workload).into_engine();
    for (id, request) in (0..).zip(requests) {
        engine.add(RequestId(id), request).unwrap();
    }
    let mut together = [const { Vec::new() }; 4];
    while engine.stats().requests > 0 {
        for (RequestId(id), event) in pollster::block_on(engine.step()).unwrap() {
            together[id as usize].extend(tokens_of([event]));
        }
    }
    let stats = engine.stats();
    assert!(stats.preemptions > 0 && stats.reused_tokens > 0 && stats.held_slots == 0, "{stats:?}");
    assert_eq!(together, alone);
}
