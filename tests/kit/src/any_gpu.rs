//! Tests of batching and sampling that every GPU backend passes. A suite declares them with [`any_gpu_tests!`].
//!
//! [`any_gpu_tests!`]: crate::any_gpu_tests

use halfbyte::Backend;
use halfbyte::internal::Workload;
use halfbyte_core::TokenId;
use halfbyte_core::conformance::Verdict;
use halfbyte_core::engine::{Request, RequestId};
use halfbyte_core::sampling::SamplingParams;

use crate::altered::Altered;
use crate::any_backend::tokens_of;
use crate::checkpoints::{FRANCE, PARIS, checkpoint, compiled_for};
use crate::expected::Expected;
use crate::program::halfbyte;

pub use crate::any_backend::{
    a_window_gives_upstreams_logits_in_chunks_and_after_a_prefix_hit, every_depth_gives_the_same_tokens,
};
pub use crate::drafters::{
    a_model_accepts_all_that_its_twin_drafts, an_mtp_head_gives_the_logits_of_an_independent_computation,
    an_mtp_heads_rejected_drafts_change_no_answer,
};
pub use crate::embeddings::{
    a_whole_language_model_generates_while_it_embeds,
    embeddings_are_upstreams_in_batches_in_chunks_and_after_a_prefix_hit,
};
pub use crate::int8_cache::{
    a_nan_is_not_lost_in_an_int8_cache, an_int8_cache_gives_upstreams_answers_in_a_batch_with_drafts,
    an_int8_cache_holds_1_85_times_the_tokens,
    an_int8_cache_stays_near_upstreams_logits_under_a_window_and_after_a_prefix_hit,
};

/// Declares a `#[test]` for each test of [`any_gpu`](crate::any_gpu), on the given [`Backend`].
#[macro_export]
macro_rules! any_gpu_tests {
    ($backend:expr) => {
        $crate::any_gpu_tests! { $backend =>
            a_changing_batch_gives_every_request_its_own_answer
            accepted_drafts_save_steps
            drafts_follow_pending_tokens
            a_model_accepts_all_that_its_twin_drafts
            an_mtp_heads_rejected_drafts_change_no_answer
            an_mtp_head_gives_the_logits_of_an_independent_computation
            every_depth_gives_the_same_tokens
            a_window_gives_upstreams_logits_in_chunks_and_after_a_prefix_hit
            embeddings_are_upstreams_in_batches_in_chunks_and_after_a_prefix_hit
            a_whole_language_model_generates_while_it_embeds
            a_seed_gives_the_references_tokens
            extreme_sampling_settings_give_the_best_tokens
            a_nan_anywhere_in_the_pass_is_an_error_and_not_token_zero
            an_int8_cache_holds_1_85_times_the_tokens
            an_int8_cache_stays_near_upstreams_logits_under_a_window_and_after_a_prefix_hit
            an_int8_cache_gives_upstreams_answers_in_a_batch_with_drafts
            a_nan_is_not_lost_in_an_int8_cache
        }
    };
    ($backend:expr => $($test:ident)*) => {
        $(#[test]
        fn $test() {
            $crate::any_gpu::$test($backend);
        })*
    };
}

fn flag(backend: Backend) -> String {
    format!("--backend={backend:?}").to_lowercase()
}

/// Prints the worst error of a run of the op suite, and fails with the cases that did not pass.
pub fn assert_all_passed(what: &str, mut verdicts: Vec<Verdict>) {
    println!("{what}: worst error {:.1e}", verdicts.iter().map(|verdict| verdict.error).fold(0.0, f64::max));
    verdicts.retain(|verdict| !verdict.passed());
    assert!(verdicts.is_empty(), "{what}: {verdicts:#?}");
}

/// The batch shrinks through every size as answers end, and later prompts share steps with decoding rows.
pub fn a_changing_batch_gives_every_request_its_own_answer(backend: Backend) {
    let workload = Workload { rows: Some(100), output_rows: Some(19), ..Workload::default() };
    let (mut engine, _) = compiled_for("qwen2-awq", backend, 1, workload).into_engine();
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
            answers[id as usize].extend(tokens_of([event]));
        }
    }
    assert_eq!(answers, Vec::from_iter(chats.iter().map(|chat| chat.output_ids.clone())));
    assert!(engine.stats().reused_tokens > 0);
}

/// The tokens that each step gives a request that runs alone.
fn tokens_by_step(backend: Backend, steps_in_flight: Option<usize>, request: Request) -> Vec<Vec<TokenId>> {
    let workload = Workload { steps_in_flight, ..Workload::default() };
    let (mut engine, _) = compiled_for("qwen2-awq", backend, 1, workload).into_engine();
    engine.add(RequestId(0), request).unwrap();
    let mut steps = Vec::new();
    while engine.stats().requests > 0 {
        let events = pollster::block_on(engine.step()).unwrap().into_iter();
        steps.push(tokens_of(events.map(|(_, event)| event)));
    }
    steps
}

/// A tool call repeats a few words of the tool's description, which is enough for a draft when no token is pending.
pub fn accepted_drafts_save_steps(backend: Backend) {
    let chat = Expected::of("qwen2-awq").chats.into_iter().find(|chat| chat.text.contains("<tool_call>")).unwrap();
    let request = Request { prompt: chat.prompt_ids, max_tokens: chat.output_ids.len(), ..Request::default() };
    let steps = tokens_by_step(backend, Some(1), request);
    assert_eq!(steps.concat(), chat.output_ids);
    assert!(steps.iter().any(|tokens| tokens.len() > 2), "{steps:?}");
}

/// A negative penalty makes the answer repeat itself, in passages that are longer than the backend's queue.
pub fn drafts_follow_pending_tokens(backend: Backend) {
    let sampling = SamplingParams { frequency_penalty: -2.0, ..SamplingParams::default() };
    let prompt = Expected::of("qwen2-awq").chats.remove(0).prompt_ids;
    let request = Request { prompt, max_tokens: 56, sampling, ..Request::default() };
    let steps = tokens_by_step(backend, None, request.clone());
    assert_eq!(steps.concat(), tokens_by_step(Backend::Reference, None, request).concat());
    assert!(steps.iter().any(|tokens| tokens.len() > 2), "{steps:?}");
}

/// The GPU's sampler draws the same noise as the reference's, with and without top-k and top-p.
pub fn a_seed_gives_the_references_tokens(backend: Backend) {
    for sampling in
        [&["--top-k=20", "--top-p=0.9", "--repetition-penalty=1.3"][..], &["--top-k=0", "--top-p=0.9"], &["--top-k=0"]]
    {
        let flags = [FRANCE, "--temperature=4", "--seed=7", "--max-tokens=10", "--ignore-eos"];
        let tokens = |backend| {
            halfbyte("run", checkpoint("qwen2-awq")).args(flags).args(sampling).args([flag(backend)]).json()["output_ids"]
                .take()
        };
        assert_eq!(tokens(backend), tokens(Backend::Reference), "{sampling:?}");
    }
}

/// Each of these settings leaves only the argmax to draw.
pub fn extreme_sampling_settings_give_the_best_tokens(backend: Backend) {
    let settings = [
        &["--temperature=1e-8", "--top-k=0"][..],
        &["--temperature=50", "--top-p=0"],
        &["--temperature=50", "--top-p=0", "--top-k=0"],
        &["--temperature=50", "--min-p=1"],
        &["--temperature=1e-8", "--top-k=99999999999"],
    ];
    for flags in settings {
        let answer = halfbyte("run", checkpoint("qwen2-awq")).args([FRANCE, &flag(backend)]).args(flags).json();
        assert_eq!(answer["text"], PARIS, "{flags:?}");
    }
}

/// Greedy and sampled requests alike must fail, wherever the NaN starts.
pub fn a_nan_anywhere_in_the_pass_is_an_error_and_not_token_zero(backend: Backend) {
    for tensor in
        ["model.norm.weight", "model.layers.0.post_attention_layernorm.weight", "model.layers.1.self_attn.v_proj.bias"]
    {
        let altered = Altered::of("qwen2-awq").numbers(tensor, |numbers| numbers.fill(f32::MAX));
        for sampling in ["--temperature=0", "--top-k=0"] {
            halfbyte("run", &altered.path).args([FRANCE, sampling, &flag(backend)]).fails(1, &["NaN"]);
        }
    }
}
