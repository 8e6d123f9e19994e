//! Every route gives transformers' numbers on every tiny checkpoint.

use halfbyte::internal::Workload;
use serde_json::json;

use crate::chats::worst_chat_error;
use crate::folder::{Altered, BASIC_SET, Expected, Route, TIGHT, checkpoint, every_checkpoint};
use crate::program::halfbyte;

#[test]
fn logits_are_within_tolerance() {
    for name in every_checkpoint() {
        for route in Route::all() {
            let error = Expected::of(name).worst_error(&checkpoint(name), &route.flags());
            println!("{name} {route:?}: {error:.4}");
            assert!(error <= route.tolerance(name), "{name} on {route:?}: {error}");
        }
    }
}

#[test]
fn the_comparison_notices_a_wrong_rope() {
    let altered = Altered::of("llama3-bf16").config(|config| config["rope_scaling"] = json!(null));
    assert!(Expected::of("llama3-bf16").worst_error(&altered.path, &[]) > 10.0 * TIGHT);
}

#[test]
fn mistral_is_llama_under_another_name() {
    let altered = Altered::of("llama3-bf16").config(|config| config["architectures"] = json!(["MistralForCausalLM"]));
    assert!(Expected::of("llama3-bf16").worst_error(&altered.path, &[]) <= TIGHT);
}

/// Covers the chats with tools and several turns, which `run` has no flags for.
#[test]
fn every_chat_starts_with_upstreams_logits_and_gives_its_answer() {
    for (name, route) in every_checkpoint().flat_map(|name| Route::all().map(move |route| (name, route))) {
        let error = worst_chat_error(name, route.compile(name, 2, Workload::default()), |_| true);
        assert!(error <= route.tolerance(name), "{name} on {route:?}: {error}");
    }
}

#[test]
fn run_gives_upstreams_prompt_tokens_and_text() {
    let mut checked = 0;
    for name in every_checkpoint() {
        for chat in Expected::of(name).chats {
            let Some(arguments) = chat.arguments() else { continue };
            for route in Route::all() {
                let answer = halfbyte("run", checkpoint(name)).args(&arguments).args(route.flags()).json();
                let found = [&answer["output_ids"], &answer["text"], &answer["finish_reason"]];
                assert_eq!(json!(found), json!([chat.output_ids, chat.text, "stop"]), "{name} {route:?}");
                assert!(
                    answer["prompt_ids"] == json!(chat.prompt_ids) || chat.prompt.contains("<img>images/"),
                    "{name} {route:?}"
                );
            }
            checked += 1;
        }
    }
    assert!(checked >= 3 * BASIC_SET.len());
}

#[test]
fn a_qwen_base_model_gets_no_chatml() {
    let base =
        Altered::of("qwen1-bf16").json("generation_config.json", |settings| settings["chat_format"] = json!("raw"));
    let answer = halfbyte("run", &base.path).args(["Hello, world!", "--max-tokens=1"]).json();
    assert_eq!(answer["prompt_ids"], json!([39, 68, 382, 78, 11, 329, 355, 75, 67, 0]));
}
