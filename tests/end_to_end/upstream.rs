//! Every route gives transformers' numbers on every tiny checkpoint.

use halfbyte::internal::Workload;
use halfbyte_core::conformance::row_error;
use halfbyte_core::engine::{Event, FinishReason, Request, RequestId};
use serde_json::json;

use crate::folder::{Altered, BASIC_SET, Expected, Route, TIGHT, checkpoint};
use crate::program::halfbyte;

#[test]
fn logits_are_within_tolerance() {
    for name in BASIC_SET {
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
    for (name, route) in BASIC_SET.into_iter().flat_map(|name| Route::all().map(move |route| (name, route))) {
        let (expected, (mut engine, _)) =
            (Expected::of(name), route.compile(name, 2, Workload::default()).into_engine());
        let settings = std::fs::read(checkpoint(name).join("generation_config.json")).unwrap();
        let settings: serde_json::Value = serde_json::from_slice(&settings).unwrap();
        for (index, chat) in expected.chats.iter().enumerate() {
            let request = Request {
                prompt: chat.prompt_ids.clone(),
                max_tokens: 200,
                end_tokens: serde_json::from_value(settings["eos_token_id"].clone()).unwrap(),
                logits_from: Some(chat.prompt_ids.len() - 1),
                ..Request::default()
            };
            engine.add(RequestId(0), request).unwrap();
            let (mut tokens, mut logits) = (Vec::new(), Vec::new());
            while engine.load().requests > 0 {
                for (_, event) in pollster::block_on(engine.step()).unwrap() {
                    match event {
                        Event::Logits(row) => logits.push(row),
                        Event::Token(token) => tokens.push(token),
                        Event::Reused(_) => {}
                        last => assert!(matches!(last, Event::Finished(FinishReason::Stop)), "{last:?}"),
                    }
                }
            }
            let error = row_error(&logits[0], &expected.tensors[&format!("chat.{index}.logits")].floats());
            assert!(error <= route.tolerance(name), "{name} chat {index} on {route:?}: {error}");
            assert_eq!(tokens, chat.output_ids, "{name} chat {index} on {route:?}");
        }
    }
}

#[test]
fn run_gives_upstreams_prompt_tokens_and_text() {
    let mut checked = 0;
    for name in BASIC_SET {
        let chats = Expected::of(name).chats.into_iter();
        for chat in
            chats.filter(|chat| chat.messages.len() == 1 && chat.tools.is_none() && chat.chat_template_kwargs.is_none())
        {
            for route in Route::all() {
                let question = chat.messages[0]["content"].as_str().unwrap();
                let answer = halfbyte("run", checkpoint(name)).args([question]).args(route.flags()).json();
                let found = [&answer["prompt_ids"], &answer["output_ids"], &answer["text"], &answer["finish_reason"]];
                assert_eq!(
                    json!(found),
                    json!([chat.prompt_ids, chat.output_ids, chat.text, "stop"]),
                    "{name} {route:?}"
                );
                checked += 1;
            }
        }
    }
    assert!(checked >= 2 * BASIC_SET.len());
}
