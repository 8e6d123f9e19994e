//! The real Granite 3.1 1B, a mixture of experts, against what transformers computed from it.

use serde_json::Value;

use super::{assert_near, eval, halfbyte, shared};

fn expected() -> (String, Value) {
    let file = shared("models/expected/granite-3.1-1b-a400m-instruct.json");
    let expected: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    (expected["model"].as_str().unwrap().into(), expected)
}

#[test]
fn it_has_upstreams_perplexity() {
    let (model, expected) = expected();
    let found = eval(&model, &["--windows=4", "--backend=cpu"]);
    assert_near(&found["perplexity"], expected["perplexity"]["4"].as_f64().unwrap(), 0.005);
}

#[test]
fn it_answers_as_upstream_does_and_sensibly_in_int4() {
    let (model, expected) = expected();
    let chat = &expected["chats"][0];
    let [system, question] = [0, 1].map(|turn| chat["messages"][turn]["content"].as_str().unwrap());
    let run = ["run", &model, question, "--system", system, "--temperature=0", "--max-tokens=12", "--backend=cpu"];
    let dense = halfbyte(&run);
    assert_eq!(dense["prompt_ids"], chat["prompt_ids"]);
    assert_eq!(dense["output_ids"].as_array().unwrap()[..], chat["output_ids"].as_array().unwrap()[..12]);
    let rounded = halfbyte(&[&run[..], &["--quantize=int4"]].concat());
    assert!(rounded["text"].as_str().unwrap().starts_with("The capital of France is Paris."), "{rounded}");
}
