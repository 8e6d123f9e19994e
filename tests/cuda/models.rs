//! Whole models on CUDA give upstream's numbers.

use halfbyte::Backend;
use halfbyte::internal::Workload;
use halfbyte_test_kit::{
    BASIC_SET, Expected, F32_TOLERANCE, FRANCE, INT8_TOLERANCE, OTHER_FAMILIES, OTHER_FORMATS, checkpoint,
    every_checkpoint, halfbyte, vision,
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
        // One more step is already queued when the end token is read.
        let launches = trace.iter().filter(|event| event["call"] == "cuGraphLaunch").count();
        assert_eq!(launches, chat.output_ids.len() + 1, "{name}");
    }
}

#[test]
fn vision_towers_give_upstreams_features_and_answers() {
    vision::assert_sees(Backend::Cuda, 1, Workload::default());
}

#[test]
fn a_draft_is_verified_by_a_recorded_graph() {
    // A negative penalty makes the answer repeat itself, with variations, so some drafts hold and some do not.
    let flags = [FRANCE, "--frequency-penalty=-2", "--ignore-eos", "--max-tokens=40"];
    let run = || halfbyte("run", checkpoint("qwen2-awq")).args(flags);
    let (answer, trace) = run().args(["--backend=cuda"]).traced();
    assert_eq!(answer["output_ids"], run().args(["--backend=reference", "--no-speculation"]).json()["output_ids"]);
    let steps = Vec::from_iter(trace.iter().filter(|event| event["kernel"] == "sample_token"));
    assert!(steps[1..].iter().all(|step| step["in_graph"] == true));
    assert!(steps.iter().any(|step| step["blocks"] == 2));
}

#[test]
fn a_quantized_embedding_short_groups_and_mixed_orders_run() {
    halfbyte_test_kit::formats::unusual_weights_run_on("cuda");
}
