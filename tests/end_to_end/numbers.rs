//! Overflow, NaN and extreme sampling settings.

use halfbyte_test_kit::{Altered, Expected, FRANCE, HostBackend, PARIS, checkpoint, halfbyte};
use serde_json::json;

#[test]
fn a_residual_stream_beyond_f16_still_gives_the_answer() {
    let text = &Expected::of("qwen2-awq-overflow").chats[0].text;
    for backend in HostBackend::all() {
        assert_eq!(
            &halfbyte("run", checkpoint("qwen2-awq-overflow")).args([FRANCE]).args(backend.flags()).json()["text"],
            text
        );
    }
}

#[test]
fn a_key_bias_whose_scores_overflow_f16_gives_the_references_tokens() {
    // The lowest rope frequency hardly rotates, so this adds nearly the same huge number to every score of a row.
    let altered = Altered::of("qwen2-f16").numbers("model.layers.0.self_attn.k_proj.bias", |bias| bias[31] = 2048.0);
    let altered = altered.numbers("model.layers.0.self_attn.q_proj.bias", |bias| bias[31] = 500.0);
    let answer = |backend: HostBackend| {
        halfbyte("run", &altered.path).args([FRANCE, "--max-tokens=4"]).args(backend.flags()).json()
    };
    let expected = answer(HostBackend::Reference);
    assert!(!expected["text"].as_str().unwrap().contains("!!"), "{expected}");
    for backend in HostBackend::cpu() {
        assert_eq!(answer(backend)["output_ids"], expected["output_ids"], "{backend:?}");
    }
}

#[test]
fn a_nan_anywhere_in_the_pass_is_an_error_and_not_token_zero() {
    let tensors =
        ["model.norm.weight", "model.layers.0.post_attention_layernorm.weight", "model.layers.1.self_attn.v_proj.bias"];
    for (name, tensor) in ["qwen2-awq", "qwen2-f16"].into_iter().flat_map(|name| tensors.map(|tensor| (name, tensor))) {
        let altered = Altered::of(name).numbers(tensor, |numbers| numbers.fill(f32::MAX));
        for backend in HostBackend::all() {
            for sampling in ["--temperature=0", "--top-k=0"] {
                halfbyte("run", &altered.path).args([FRANCE, sampling]).args(backend.flags()).fails(1, &["NaN"]);
            }
        }
    }
}

#[test]
fn extreme_sampling_settings_give_the_best_tokens() {
    let settings = [
        &["--temperature=1e-8"][..],
        &["--temperature=50", "--top-p=0"],
        &["--temperature=50", "--top-k=1"],
        &["--temperature=50", "--min-p=1"],
        &["--temperature=1e-8", "--top-k=99999999"],
    ];
    for (flags, backend) in
        settings.into_iter().flat_map(|flags| HostBackend::all().map(move |backend| (flags, backend)))
    {
        let answer = halfbyte("run", checkpoint("qwen2-awq")).args([FRANCE]).args(flags).args(backend.flags()).json();
        assert_eq!(answer["text"], PARIS, "{flags:?} on {backend:?}");
    }
}

#[test]
fn a_seed_fixes_the_answer_and_the_generation_config_sets_the_defaults() {
    let hot = Altered::of("qwen2-awq").json("generation_config.json", |settings| {
        settings["do_sample"] = json!(true);
        settings["temperature"] = json!(50.0);
    });
    let text =
        |flags: &[&str]| halfbyte("run", &hot.path).args([FRANCE, "--max-tokens=20"]).args(flags).json()["text"].take();
    assert_eq!(text(&["--seed=1"]), text(&["--seed=1", "--threads=1"]));
    assert_ne!(text(&["--seed=1"]), text(&["--seed=2"]));
    assert_ne!(text(&["--ignore-eos"]), text(&["--ignore-eos"]));
    assert_eq!(text(&["--temperature=0"]), PARIS);
}
