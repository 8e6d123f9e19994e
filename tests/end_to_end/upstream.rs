//! The reference and every CPU kernel family give transformers' numbers on every tiny checkpoint.

use halfbyte::internal::Workload;
use halfbyte_test_kit::{
    Altered, BASIC_SET, Expected, F32_TOLERANCE, HostBackend, checkpoint, every_checkpoint, halfbyte, worst_chat_error,
};
use serde_json::json;

#[test]
fn logits_are_within_tolerance() {
    for name in every_checkpoint() {
        for backend in HostBackend::all() {
            let error = Expected::of(name).worst_error(&checkpoint(name), &backend.flags());
            println!("{name} {backend:?}: {error:.4}");
            assert!(error <= backend.tolerance(name), "{name} on {backend:?}: {error}");
        }
    }
}

#[test]
fn the_comparison_notices_a_wrong_rope() {
    let altered = Altered::of("llama3-bf16").config(|config| config["rope_scaling"] = json!(null));
    assert!(Expected::of("llama3-bf16").worst_error(&altered.path, &[]) > 10.0 * F32_TOLERANCE);
}

#[test]
fn mistral_is_llama_under_another_name() {
    let altered = Altered::of("llama3-bf16").config(|config| config["architectures"] = json!(["MistralForCausalLM"]));
    assert!(Expected::of("llama3-bf16").worst_error(&altered.path, &[]) <= F32_TOLERANCE);
}

/// Covers the chats with tools and several turns, which `run` has no flags for.
#[test]
fn every_chat_starts_with_upstreams_logits_and_gives_its_answer() {
    for (name, backend) in every_checkpoint().flat_map(|name| HostBackend::all().map(move |backend| (name, backend))) {
        let error = worst_chat_error(name, backend.compile(name, 2, Workload::default()), |_| true);
        assert!(error <= backend.tolerance(name), "{name} on {backend:?}: {error}");
    }
}

#[test]
fn run_gives_upstreams_prompt_tokens_and_text() {
    let mut checked = 0;
    for name in every_checkpoint() {
        for chat in Expected::of(name).chats {
            let Some(arguments) = chat.arguments() else { continue };
            for backend in HostBackend::all() {
                let answer = halfbyte("run", checkpoint(name)).args(&arguments).args(backend.flags()).json();
                let found = [&answer["output_ids"], &answer["text"], &answer["finish_reason"]];
                assert_eq!(json!(found), json!([chat.output_ids, chat.text, "stop"]), "{name} {backend:?}");
                assert!(
                    answer["prompt_ids"] == json!(chat.prompt_ids) || chat.spells_image_path(),
                    "{name} {backend:?}"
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
