//! The real SmolVLM 256M against what transformers computed from it.

use serde_json::Value;

use super::{halfbyte, shared};

/// An answer may part from upstream's only where that was ahead by less. It is the limit on a row of float logits, 0.004,
/// times the best logits, of about 20.
const ROUNDING: f64 = 0.08;

fn expected() -> Value {
    serde_json::from_slice(&std::fs::read(shared("models/expected/smolvlm-256m-instruct.json")).unwrap()).unwrap()
}

fn answer(expected: &Value, chat: &Value, flags: &[&str]) -> Value {
    let parts = &chat["messages"][0]["content"];
    let image = format!("--image={}", shared("checkpoints").join(parts[0]["image"].as_str().unwrap()).display());
    let max_tokens = format!("--max-tokens={}", expected["max_tokens"]);
    let [model, question] = [&expected["model"], &parts[1]["text"]].map(|text| text.as_str().unwrap());
    halfbyte(&[&["run", model, question, &image, &max_tokens, "--temperature=0", "--backend=cpu"], flags].concat())
}

#[test]
fn it_gives_upstreams_prompts_and_answers() {
    let expected = expected();
    for chat in expected["chats"].as_array().unwrap() {
        let found = answer(&expected, chat, &[]);
        assert_eq!(found["prompt_ids"], chat["prompt_ids"]);
        let leads = chat["leads"].as_array().unwrap();
        let parting = (0..leads.len()).find(|&step| found["output_ids"][step] != chat["output_ids"][step]);
        println!("{}: parts at {parting:?}", found["text"]);
        assert!(parting.is_none_or(|step| leads[step].as_f64().unwrap() < ROUNDING), "{}", found["text"]);
    }
}

#[test]
fn an_int8_tower_gives_the_same_one_word_answers() {
    let expected = expected();
    for chat in &expected["chats"].as_array().unwrap()[..3] {
        assert_eq!(answer(&expected, chat, &["--quantize-vision=int8"])["output_ids"], chat["output_ids"]);
    }
}
