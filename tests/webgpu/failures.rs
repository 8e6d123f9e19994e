//! Machines and devices that cannot do the job say so, and never hang.

use std::time::Duration;

use halfbyte::internal::Workload;
use halfbyte_core::TokenId;
use halfbyte_core::engine::{Request, RequestId};
use halfbyte_test_kit::{Altered, FRANCE, Halfbyte, PARIS, checkpoint, halfbyte};
use halfbyte_wgpu::Options;
use serde_json::json;

use crate::{lavapipe, synthetic};

fn run() -> Halfbyte {
    halfbyte("run", checkpoint("qwen2-awq")).args([FRANCE])
}

#[test]
fn auto_prefers_the_cpu_to_a_software_adapter_and_says_so() {
    let stderr = run().succeeds().stderr;
    let line = stderr.lines().find(|line| line.starts_with("backend: cpu")).unwrap();
    assert!(line.contains("not WebGPU, because llvmpipe") && line.contains("no real GPU"), "{line}");
}

#[test]
fn no_adapter_is_an_error_if_asked_for_and_a_stated_reason_if_not() {
    let run = || run().env("VK_DRIVER_FILES", "/dev/null");
    run().args(["--backend=wgpu"]).fails(1, &["cannot use WebGPU", "no Vulkan, Metal or DX12 driver", "--backend cpu"]);
    assert!(run().succeeds().stderr.contains("not WebGPU, because no Vulkan"));
}

#[test]
fn a_device_is_picked_by_number_or_name_and_a_wrong_one_lists_the_choices() {
    for device in ["0", "LLVMpipe"] {
        let answer = run().args(["--device", device]).json();
        assert_eq!([&answer["backend"], &answer["text"]], ["wgpu", PARIS]);
    }
    for device in ["1", "Radeon"] {
        run().args(["--device", device]).fails(1, &["names no adapter", "0 is llvmpipe"]);
    }
    run().args(["--device=0", "--backend=cpu"]).fails(1, &["are for --backend wgpu"]);
}

#[test]
fn doctor_lists_and_checks_the_adapter() {
    let text = halfbyte("doctor", "--json").args(["--backend=wgpu"]).succeeds().stdout;
    let report: serde_json::Value = serde_json::from_str(&text).unwrap();
    assert_eq!(report["devices"].as_array().unwrap().len(), 1);
    let found = ["backend", "device", "software", "kernels", "ok"].map(|field| &report["devices"][0][field]);
    assert_eq!(json!(found), json!(["wgpu", 0, true, "f16-subgroups", true]));
}

#[test]
fn a_context_beyond_the_largest_buffer_is_refused_before_loading() {
    run()
        .args(["--wgpu-kernels=baseline", "--session-len=1000000"])
        .fails(1, &["1000000 tokens need", "there is room for"]);
}

#[test]
fn a_head_size_without_kernels_is_refused_by_name() {
    let altered = Altered::of("qwen2-awq").config(|config| config["head_dim"] = json!(288));
    halfbyte("bench", &altered.path)
        .args(["--random-weights", "--backend=wgpu"])
        .fails(1, &["not 288", "--backend cpu"]);
}

/// Lavapipe never refuses memory, but it reports the system's as its own, so wgpu can hold it to a budget.
#[test]
fn running_out_of_gpu_memory_says_how_much_was_asked_for() {
    let open_within = |percent: u8| {
        let adapters = pollster::block_on(halfbyte_wgpu::adapters_within(percent));
        pollster::block_on(adapters[0].open(Options::default())).ok()
    };
    let (percent, backend) = (0..100).find_map(|percent| Some((percent, open_within(percent)?))).unwrap();
    // Something else takes what is left of the budget, and more than the other tests could give back meanwhile.
    let mut taken = Vec::new();
    while open_within(percent).is_some() {
        taken.push(vec![1u8; 256 << 20]);
    }
    taken.push(vec![1; 1 << 30]);
    let config = synthetic::qwen2(1, [1024, 128, 40_000], [8, 1]);
    let gpu = backend.gpu();
    let at_start = gpu.counts().dispatches;
    let message =
        synthetic::try_load(backend, &config, &Default::default(), Workload::default()).err().unwrap().to_string();
    assert!(message.starts_with("the GPU ran out of memory with 1"), "{message}");
    assert_eq!(gpu.counts().dispatches, at_start, "it is found before any weight is read");
}

#[test]
fn a_step_that_outlasts_the_timeout_is_an_error() {
    let workload = Workload { step_timeout: Some(Duration::from_micros(1)), ..Workload::default() };
    let config = synthetic::qwen2(2, [512, 2048, 500], [4, 1]);
    let (mut engine, _) = synthetic::load(lavapipe::open(Options::default()), &config, workload).into_engine();
    engine.add(RequestId(0), Request { prompt: vec![TokenId(1); 200], max_tokens: 1, ..Request::default() }).unwrap();
    let message = pollster::block_on(engine.step()).unwrap_err().to_string();
    assert!(message.contains("did not finish a step in 0.000001 s"), "{message}");
}

#[test]
fn a_lost_device_fails_this_step_and_every_later_one() {
    let backend = lavapipe::open(Options::default());
    let gpu = backend.gpu();
    let config = synthetic::qwen2(1, [128, 128, 500], [2, 1]);
    let (mut engine, _) = synthetic::load(backend, &config, Workload::default()).into_engine();
    engine.add(RequestId(0), Request { prompt: vec![TokenId(1)], max_tokens: 9, ..Request::default() }).unwrap();
    pollster::block_on(engine.step()).unwrap();
    gpu.destroy();
    for _ in 0..2 {
        let message = pollster::block_on(engine.step()).unwrap_err().to_string();
        assert!(message.starts_with("the GPU was lost"), "{message}");
    }
}
