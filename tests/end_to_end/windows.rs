//! Sliding windows on the reference and the CPU.

use halfbyte::Backend;
use halfbyte_test_kit::{Altered, Expected, F32_TOLERANCE, FRANCE, any_backend, checkpoint, halfbyte};
use serde_json::{Value, json};

#[test]
fn a_window_gives_upstreams_logits_in_chunks_and_after_a_prefix_hit() {
    for backend in [Backend::Reference, Backend::Cpu] {
        for ranks in [1, 2] {
            any_backend::assert_windowed_logits(backend, ranks);
        }
    }
}

#[test]
fn the_comparison_notices_a_window_that_is_off_by_one() {
    for window in [39, 41] {
        let altered = Altered::of("mistral-window").config(|config| config["sliding_window"] = json!(window));
        assert!(Expected::of("mistral-window").worst_error(&altered.path, &[]) > 2.0 * F32_TOLERANCE, "{window}");
    }
}

#[test]
fn the_kv_cache_is_no_larger_at_ten_windows_than_at_two() {
    let cache = |context: usize| {
        let flags = ["hi", "--raw", "--ignore-eos", "--json", &format!("--session-len={context}")];
        let outcome = halfbyte("run", checkpoint("mistral-window")).args(flags).succeeds();
        let answer: Value = serde_json::from_str(&outcome.stdout).unwrap();
        assert!(answer["output_ids"].as_array().unwrap().len() > context - 10);
        let line = outcome.stderr.lines().find(|line| line.contains("KV cache")).unwrap();
        line.split([',', ';']).find(|part| part.contains("KV cache")).unwrap().to_owned()
    };
    assert_eq!(cache(400), cache(80));
}

/// The first layer keeps every token and the second slides, so the model has two pools.
#[test]
fn a_model_with_both_kinds_of_layer_is_the_same_on_every_host_route() {
    let with_window = |window: usize| {
        Altered::of("qwen2-f16").config(|config| {
            config["use_sliding_window"] = json!(true);
            config["max_window_layers"] = json!(1);
            config["sliding_window"] = json!(window);
        })
    };
    let expected = Expected::of("qwen2-f16");
    assert!(expected.worst_error(&with_window(expected.ids.len()).path, &[]) <= F32_TOLERANCE);

    let hybrid = with_window(24);
    assert!(expected.worst_error(&hybrid.path, &[]) > 2.0 * F32_TOLERANCE);
    let [reference, cpu, sharded] = ["--backend=reference", "--backend=cpu", "--tp=2"].map(|route| {
        halfbyte("run", &hybrid.path).args([FRANCE, "--ignore-eos", "--max-tokens=120", route]).json()["output_ids"]
            .take()
    });
    assert_eq!([&cpu, &sharded], [&reference; 2]);
}
