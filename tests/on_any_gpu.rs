//! Batching and sampling on a GPU backend. The suites of both include this file.

use halfbyte::LoadOptions;
use halfbyte::internal::{Fetch, Folder, Workload, compile};
use halfbyte_core::conformance::Verdict;
use halfbyte_core::engine::{Event, Request, RequestId};

use crate::folder::{Altered, Expected, FRANCE, PARIS, checkpoint, compiled};
use crate::program::halfbyte;
use crate::{BACKEND, BACKEND_FLAG};

pub fn assert_all_passed(what: &str, mut verdicts: Vec<Verdict>) {
    println!("{what}: worst error {:.1e}", verdicts.iter().map(|verdict| verdict.error).fold(0.0, f64::max));
    verdicts.retain(|verdict| !verdict.passed());
    assert!(verdicts.is_empty(), "{what}: {verdicts:#?}");
}

/// The batch shrinks through every size as answers end, and later prompts share steps with decoding rows.
#[test]
fn a_changing_batch_gives_every_request_its_own_answer() {
    let mut options = LoadOptions::default();
    options.backend = BACKEND;
    let folder = Folder::open(&checkpoint("qwen2-awq"), Fetch::Everything, &mut |_| {}).unwrap();
    let workload = Workload { rows: Some(100), output_rows: Some(19), ..Workload::default() };
    let (mut engine, _) = compile(&folder, &options, workload).unwrap().into_engine();
    let chats = Expected::of("qwen2-awq").chats;
    let chats: Vec<_> = chats.iter().cycle().take(24).collect();
    for (id, chat) in (0..).zip(&chats) {
        let request =
            Request { prompt: chat.prompt_ids.clone(), max_tokens: chat.output_ids.len(), ..Request::default() };
        engine.add(RequestId(id), request).unwrap();
    }
    let mut answers = vec![Vec::new(); chats.len()];
    while engine.stats().requests > 0 {
        for (RequestId(id), event) in pollster::block_on(engine.step()).unwrap() {
            answers[id as usize].extend(if let Event::Token(token) = event { Some(token) } else { None });
        }
    }
    assert_eq!(answers, Vec::from_iter(chats.iter().map(|chat| chat.output_ids.clone())));
    assert!(engine.stats().reused_tokens > 0);
}

/// A tool call repeats words of the tool's description.
#[test]
fn right_guesses_save_steps() {
    let chat = Expected::of("qwen2-awq").chats.into_iter().find(|chat| chat.text.contains("<tool_call>")).unwrap();
    let (mut engine, _) = compiled("qwen2-awq", BACKEND, 1).into_engine();
    let request = Request { prompt: chat.prompt_ids, max_tokens: chat.output_ids.len(), ..Request::default() };
    engine.add(RequestId(0), request).unwrap();
    let mut steps = Vec::new();
    while engine.stats().requests > 0 {
        let events = pollster::block_on(engine.step()).unwrap().into_iter();
        steps.push(Vec::from_iter(
            events.filter_map(|(_, event)| if let Event::Token(token) = event { Some(token) } else { None }),
        ));
    }
    assert_eq!(steps.concat(), chat.output_ids);
    assert!(steps.iter().any(|tokens| tokens.len() > 2), "{steps:?}");
}

#[test]
fn a_seed_gives_the_references_tokens() {
    for sampling in
        [&["--top-k=20", "--top-p=0.9", "--repetition-penalty=1.3"][..], &["--top-k=0", "--top-p=0.9"], &["--top-k=0"]]
    {
        let flags = [FRANCE, "--temperature=4", "--seed=7", "--max-tokens=10", "--ignore-eos"];
        let tokens = |backend| {
            halfbyte("run", checkpoint("qwen2-awq")).args(flags).args(sampling).args([backend]).json()["output_ids"]
                .take()
        };
        assert_eq!(tokens(BACKEND_FLAG), tokens("--backend=reference"), "{sampling:?}");
    }
}

#[test]
fn extreme_sampling_settings_give_the_best_tokens() {
    let settings = [
        &["--temperature=1e-8", "--top-k=0"][..],
        &["--temperature=50", "--top-p=0"],
        &["--temperature=50", "--top-p=0", "--top-k=0"],
        &["--temperature=50", "--min-p=1"],
        &["--temperature=1e-8", "--top-k=99999999999"],
    ];
    for flags in settings {
        let answer = halfbyte("run", checkpoint("qwen2-awq")).args([FRANCE, BACKEND_FLAG]).args(flags).json();
        assert_eq!(answer["text"], PARIS, "{flags:?}");
    }
}

#[test]
fn a_nan_anywhere_in_the_pass_is_an_error_and_not_token_zero() {
    for tensor in
        ["model.norm.weight", "model.layers.0.post_attention_layernorm.weight", "model.layers.1.self_attn.v_proj.bias"]
    {
        let altered = Altered::of("qwen2-awq").numbers(tensor, |numbers| numbers.fill(f32::MAX));
        for sampling in ["--temperature=0", "--top-k=0"] {
            halfbyte("run", &altered.path).args([FRANCE, sampling, BACKEND_FLAG]).fails(1, &["NaN"]);
        }
    }
}
