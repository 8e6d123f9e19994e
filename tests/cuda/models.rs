//! Whole models on CUDA give upstream's numbers.

use serde_json::json;

use crate::folder::{BASIC_SET, Expected, INT8, TIGHT, checkpoint};
use crate::program::halfbyte;

#[test]
fn logits_are_within_tolerance() {
    for name in BASIC_SET {
        let error = Expected::of(name).worst_error(&checkpoint(name), &["--backend=cuda"]);
        println!("{name}: {error:.4}");
        assert!(error <= TIGHT, "{name}: {error}");
    }
    let rounded =
        Expected::of("qwen2-f16").worst_error(&checkpoint("qwen2-f16"), &["--backend=cuda", "--quantize=int8"]);
    assert!(rounded <= INT8, "{rounded}");
}

#[test]
fn run_gives_upstreams_answer_from_a_recorded_graph_on_old_and_new_cards() {
    for (name, card) in BASIC_SET.into_iter().flat_map(|name| [75, 86].map(|card| (name, card))) {
        let chat = &Expected::of(name).chats[0];
        let question = chat.messages[0]["content"].as_str().unwrap();
        let (answer, trace) =
            halfbyte("run", checkpoint(name)).args([question, "--backend=cuda"]).simulating("SM", card).traced();
        assert_eq!([&answer["output_ids"], &answer["backend"]], [&json!(chat.output_ids), &json!("cuda")], "{name}");
        assert_eq!(
            trace.iter().filter(|event| event["call"] == "cuGraphLaunch").count(),
            chat.output_ids.len(),
            "{name}"
        );
    }
}
