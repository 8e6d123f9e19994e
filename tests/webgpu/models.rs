//! Whole models on WebGPU give upstream's numbers.

use halfbyte::internal::{Compiled, Workload};
use halfbyte_core::TokenId;
use halfbyte_core::conformance::row_error;
use halfbyte_core::reference::Reference;
use halfbyte_core::sampling::RowSampling;
use halfbyte_core::step::{Lease, OutputRow, PageId, RowOutput, Span, Step};
use halfbyte_test_kit::{
    BASIC_SET, Expected, F32_TOLERANCE, INT8_TOLERANCE, OTHER_FAMILIES, OTHER_FORMATS, any_backend, checkpoint,
    embeddings, halfbyte, int8_cache, tensor_parallel_cases, vision,
};
use halfbyte_wgpu::{Options, Variant};
use serde_json::json;

use crate::{lavapipe, synthetic};

fn assert_answers(name: &str, variant: Variant, vector_bits: &str) {
    let chat = &Expected::of(name).chats[0];
    let flags = [chat.messages[0]["content"].as_str().unwrap(), "--wgpu-kernels", variant.name()];
    let answer = halfbyte("run", checkpoint(name)).args(flags).env("LP_NATIVE_VECTOR_WIDTH", vector_bits).json();
    assert_eq!([&answer["output_ids"], &answer["backend"]], [&json!(chat.output_ids), &json!("wgpu")], "{name}");
    assert!(answer["kernels"].to_string().contains(&format!("wgsl {} linear", variant.name())));
}

#[test]
fn every_variant_gives_upstreams_logits_and_answers() {
    let on_all = BASIC_SET.into_iter().flat_map(|name| Variant::ALL.map(|variant| (name, variant)));
    let in_turn = OTHER_FORMATS.into_iter().chain(OTHER_FAMILIES).zip(Variant::ALL.into_iter().cycle());
    for (name, variant) in on_all.chain(in_turn) {
        let error = Expected::of(name).worst_error(&checkpoint(name), &["--wgpu-kernels", variant.name()]);
        println!("{name}, {}: {error:.4}", variant.name());
        // As on the CPU, whose activations are int8 too.
        let tolerance = if variant.dot4 { INT8_TOLERANCE } else { F32_TOLERANCE };
        assert!(error <= tolerance, "{name}, {variant:?}: {error}");
        assert_answers(name, variant, "256");
    }
}

/// The first checkpoint's head is its embedding, and the second's is not.
#[test]
fn an_int8_embedding_and_head_keep_the_answers_and_other_backends_say_that_they_ignore_it() {
    for name in ["qwen2-awq", "internlm2-awq"] {
        let expected = Expected::of(name);
        let error = expected.worst_error(&checkpoint(name), &["--backend=wgpu", "--embedding=int8"]);
        assert!(F32_TOLERANCE < error && error <= INT8_TOLERANCE, "{name}: {error}");
        let chat = &expected.chats[0];
        let run = || halfbyte("run", checkpoint(name)).args(chat.arguments().unwrap()).args(["--embedding=int8"]);
        let answer = run().args(["--backend=wgpu"]).json();
        assert_eq!(answer["output_ids"], json!(chat.output_ids), "{name}");
        assert!(answer["kernels"].to_string().contains("head int8"), "{answer}");
        assert!(run().args(["--backend=cpu"]).succeeds().stderr.contains("changes nothing on the cpu backend"));
    }
}

/// Lavapipe's subgroups are as wide as its vectors.
#[test]
fn subgroups_of_4_and_16_give_the_same_answer_as_those_of_8() {
    for vector_bits in ["128", "512"] {
        assert_answers("qwen2-awq", Variant { subgroups: true, ..Variant::default() }, vector_bits);
    }
}

/// A prompt, then single tokens from a page far enough on that the cache has to grow.
fn prefill_and_decode(mut model: Compiled) -> Vec<RowOutput> {
    let greedy = |row, wants_logits| OutputRow { wants_logits, ..OutputRow::greedy(row) };
    let top_20 = |row| OutputRow {
        sampling: RowSampling { temperature: 5.0, top_k: 20, key: 3, ..RowSampling::default() },
        ..greedy(row, false)
    };
    let steps = [
        (0..32usize, [greedy(9, true), greedy(31, true)]),
        (32..33, [greedy(0, false), top_20(0)]),
        (33..34, [greedy(0, true), top_20(0)]),
    ];
    let mut outputs = Vec::new();
    for (positions, output_rows) in steps {
        let tokens = positions.clone().map(|position| TokenId(position as u32 * 1181)).collect();
        let leases = vec![Lease { first: 0, pages: [PageId(0), PageId(299)][..positions.end.div_ceil(32)].into() }];
        let step = Step {
            tokens,
            spans: vec![Span::new(positions, leases)],
            output_rows: output_rows.into(),
            ..Step::default()
        };
        let ticket = model.backend.submit(model.program.id, &step).unwrap();
        outputs.extend(pollster::block_on(model.backend.read(ticket)).unwrap().row_outputs);
    }
    outputs
}

#[test]
fn matrices_split_over_buffers_and_a_cache_that_grows_change_nothing() {
    // Every matrix but attention's, and the head's int4 copy too, is over `binding_bytes`.
    let config = synthetic::qwen2(4, [256, 36_864, 40_009], [2, 1]);
    let binding_bytes = Some(5 << 20);
    let workload = Workload { rows: Some(32), output_rows: Some(2), kv_tokens: Some(300 * 32), ..Workload::default() };
    let backend = lavapipe::open(Options { variant: Some(Variant::default()), binding_bytes, ..Options::default() });
    let gpu = backend.gpu();
    let model = synthetic::load(backend, &config, workload);
    assert!(model.summary.notices[0].contains("shortened from 32768 to 10240"), "{:?}", model.summary.notices);
    let objects_at_load = gpu.counts().objects;
    let ours = prefill_and_decode(model);
    assert!(gpu.counts().objects > objects_at_load + 50, "the cache did not grow");
    for (ours, theirs) in
        ours.into_iter().zip(prefill_and_decode(synthetic::load(Reference::default(), &config, workload)))
    {
        assert_eq!(ours.token, theirs.token);
        assert!(theirs.logits.is_none_or(|theirs| row_error(&ours.logits.unwrap(), &theirs) < 1e-4));
    }
}

#[test]
fn a_profile_names_each_kernel() {
    let flags = ["--backend=wgpu", "--profile", "--prompt-tokens=200", "--new-tokens=1", "--runs=1"];
    let profile = halfbyte("bench", checkpoint("qwen2-awq")).args(flags).json()["profile"].take();
    for kernel in ["gemv", "gemm", "attention", "attention with rope", "combine", "scan", "rescore", "sample_token"] {
        let row = profile.as_array().unwrap().iter().find(|row| row["kernel"].as_str().unwrap().starts_with(kernel));
        assert!(row.is_some_and(|row| row["median_us"].as_f64().unwrap() > 0.0), "{kernel}: {profile}");
    }
}

#[test]
fn vision_towers_give_upstreams_features_and_answers() {
    vision::assert_sees(halfbyte::Backend::Wgpu, 1, Workload::default());
}

#[test]
fn two_ranks_see_in_steps_that_end_inside_an_image() {
    vision::assert_sees(halfbyte::Backend::Wgpu, 2, vision::small_steps());
}

#[test]
fn ranks_keep_a_window_in_chunks_and_after_a_prefix_hit() {
    any_backend::assert_windowed_logits(halfbyte::Backend::Wgpu, 2);
    int8_cache::assert_windowed_logits(halfbyte::Backend::Wgpu, 2);
}

#[test]
fn ranks_give_upstreams_embeddings() {
    embeddings::assert_embeddings_on_two_ranks(halfbyte::Backend::Wgpu);
}

#[test]
fn ranks_give_upstreams_logits() {
    let uneven = [("qwen2-awq-odd", 3), ("qwen2-awq-odd", 4), ("qwen2-awq", 3)];
    for (name, ranks) in tensor_parallel_cases(&[2]).chain(uneven) {
        let error = Expected::of(name).worst_error(&checkpoint(name), &["--backend=wgpu", &format!("--tp={ranks}")]);
        assert!(error <= F32_TOLERANCE, "{name} on {ranks} ranks: {error}");
    }
}

#[test]
fn an_adapter_gives_pefts_logits_on_one_rank_and_on_two() {
    let adapter = checkpoint("qwen2-lora").display().to_string();
    for ranks in ["--tp=1", "--tp=2"] {
        let flags = ["--adapters", &adapter, "--backend=wgpu", ranks];
        let error = Expected::of("qwen2-lora").worst_error(&checkpoint("qwen2-awq"), &flags);
        assert!(error <= F32_TOLERANCE, "{error} with {ranks}");
    }
}

#[test]
fn a_quantized_embedding_short_groups_and_mixed_orders_run() {
    halfbyte_test_kit::formats::unusual_weights_run_on("wgpu");
}
