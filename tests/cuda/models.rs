//! Whole models on CUDA give upstream's numbers.

use halfbyte_test_kit::{
    BASIC_SET, Expected, F32_TOLERANCE, INT8_TOLERANCE, OTHER_FAMILIES, OTHER_FORMATS, VISION_SET, checkpoint,
    compiled, every_checkpoint, halfbyte, worst_vision_error,
};
use serde_json::json;

#[test]
fn logits_are_within_tolerance() {
    for name in every_checkpoint() {
        let error = Expected::of(name).worst_error(&checkpoint(name), &["--backend=cuda"]);
        println!("{name}: {error:.4}");
        assert!(error <= F32_TOLERANCE, "{name}: {error}");
    }
    let rounded =
        Expected::of("qwen2-f16").worst_error(&checkpoint("qwen2-f16"), &["--backend=cuda", "--quantize=int8"]);
    assert!(rounded <= INT8_TOLERANCE, "{rounded}");
}

#[test]
fn run_gives_upstreams_answer_from_a_recorded_graph_on_old_and_new_cards() {
    let on_both = BASIC_SET.into_iter().flat_map(|name| [75, 86].map(|card| (name, card)));
    for (name, card) in on_both.chain(OTHER_FORMATS.into_iter().chain(OTHER_FAMILIES).map(|name| (name, 86))) {
        let chat = &Expected::of(name).chats[0];
        let question = chat.messages[0]["content"].as_str().unwrap();
        let (answer, trace) = halfbyte("run", checkpoint(name))
            .args([question, "--backend=cuda", "--no-speculation"])
            .simulating("SM", card)
            .traced();
        assert_eq!([&answer["output_ids"], &answer["backend"]], [&json!(chat.output_ids), &json!("cuda")], "{name}");
        assert_eq!(
            trace.iter().filter(|event| event["call"] == "cuGraphLaunch").count(),
            chat.output_ids.len(),
            "{name}"
        );
    }
}

#[test]
fn vision_towers_give_upstreams_features_and_answers() {
    for name in VISION_SET {
        let error = worst_vision_error(name, compiled(name, halfbyte::Backend::Cuda, 1));
        assert!(error <= F32_TOLERANCE, "{name}: {error}");
    }
}

#[test]
fn a_rejected_draft_is_checked_by_a_recorded_graph() {
    let chat = &Expected::of("qwen2-awq").chats[0];
    let (answer, trace) = halfbyte("run", checkpoint("qwen2-awq")).args(chat.arguments().unwrap()).traced();
    let steps = trace.iter().filter(|event| event["kernel"] == "sample_token");
    let recorded = Vec::from_iter(steps.map(|event| event["in_graph"] == true));
    assert_eq!(answer["output_ids"], json!(chat.output_ids));
    assert!(recorded[1..].iter().all(|&in_graph| in_graph), "{recorded:?}");
    // "… capital of France" is followed by a question mark in the prompt, so prompt lookup drafts one.
    assert!(trace.iter().any(|event| event["kernel"] == "sample_token" && event["blocks"] == 2));
}
