//! The device's counts show that later steps are queued before the host waits for one.

use halfbyte::LoadOptions;
use halfbyte::internal::{Workload, compile_on};
use halfbyte_core::engine::{Request, RequestId};
use halfbyte_core::sampling::SamplingParams;
use halfbyte_test_kit::{Expected, open};
use halfbyte_wgpu::Options;

use crate::lavapipe;

/// For each step, how many later ones had been submitted when it was read. A step of this model is one submit.
fn steps_ahead(request: Request, workload: Workload) -> Vec<u64> {
    let backend = lavapipe::open(Options::default());
    let gpu = backend.gpu();
    let compiled =
        compile_on(|| Ok((Box::new(backend), Vec::new())), &open("qwen2-awq"), &LoadOptions::default(), workload);
    let (mut engine, _) = compiled.unwrap().into_engine();
    let at_load = gpu.counts();
    engine.add(RequestId(0), request).unwrap();
    let mut ahead = Vec::new();
    while engine.stats().requests > 0 {
        pollster::block_on(engine.step()).unwrap();
        let counts = gpu.counts();
        ahead.push((counts.submits - at_load.submits) - (counts.readbacks - at_load.readbacks));
    }
    ahead
}

#[test]
fn with_default_settings_three_more_steps_are_submitted_before_one_is_read() {
    let chat = Expected::of("qwen2-awq").chats.remove(0);
    let max_tokens = chat.output_ids.len();
    let qwen2_5 = SamplingParams {
        temperature: 0.7,
        top_k: 20,
        top_p: 0.8,
        repetition_penalty: 1.1,
        ..SamplingParams::default()
    };
    for sampling in [SamplingParams::default(), qwen2_5] {
        let request = Request { prompt: chat.prompt_ids.clone(), max_tokens, sampling, ..Request::default() };
        assert_eq!(steps_ahead(request, Workload::default()), [vec![3; max_tokens - 3], vec![2, 1, 0]].concat());
    }
}

/// A tool call repeats words of the tool's description, so prompt lookup drafts them.
#[test]
fn drafts_are_all_that_makes_a_step_wait() {
    let chat = Expected::of("qwen2-awq").chats.into_iter().find(|chat| chat.text.contains("<tool_call>")).unwrap();
    let request = Request { prompt: chat.prompt_ids, max_tokens: chat.output_ids.len(), ..Request::default() };
    let [with_drafts, without] = [false, true].map(|no_speculation| {
        let ahead = steps_ahead(request.clone(), Workload { no_speculation, ..Workload::default() });
        ahead.iter().filter(|&&ahead| ahead == 0).count()
    });
    // The last step has none to follow it.
    assert!(with_drafts > 1 && without == 1, "{with_drafts} and {without}");
}
