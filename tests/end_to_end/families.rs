//! Gemma 3, Phi, Qwen3.5 and the mixtures of experts, beyond the one form that their tiny checkpoints are saved in.

use halfbyte_test_kit::{Altered, Expected, F32_TOLERANCE, FRANCE, INT8_TOLERANCE, PARIS, checkpoint, halfbyte};
use serde_json::{Value, json};

const NEWER: [&str; 6] =
    ["gemma3-w4a16", "phi3-awq", "granite-moe", "qwen3-moe-awq", "qwen3_5-awq", "qwen3_5-moe-w4a16"];

#[track_caller]
fn assert_agrees(name: &str, altered: &Altered) {
    let error = Expected::of(name).worst_error(&altered.path, &["--backend=reference"]);
    assert!(error <= F32_TOLERANCE, "{name}: {error}");
}

/// Sets a field of the language model's config.
fn with_field(name: &str, field: &str, value: Value) -> Altered {
    Altered::of(name).config(|config| {
        let text = if config["text_config"].is_object() { &mut config["text_config"] } else { config };
        text[field] = value;
    })
}

#[test]
fn their_folders_load_with_no_notice() {
    for name in NEWER {
        assert_eq!(halfbyte("inspect", checkpoint(name)).succeeds().stderr, "", "{name}");
    }
}

#[test]
fn phi_takes_its_short_factors_within_the_original_length_under_any_name() {
    let mut expected = Expected::of("phi3-awq");
    expected.flags.clear();
    expected.ids.truncate(128);
    expected.rows.retain(|&row| row < 128);
    let short = expected.tensors.remove("short.logits").unwrap();
    expected.tensors.insert("logits".into(), short);
    for kind in ["longrope", "su", "yarn"] {
        let altered = Altered::of("phi3-awq").config(|config| config["rope_scaling"]["type"] = json!(kind));
        assert!(expected.worst_error(&altered.path, &["--backend=reference"]) <= F32_TOLERANCE, "{kind}");
    }
    let in_a_longer_session = ["--backend=reference", "--session-len=129"];
    assert!(expected.worst_error(&checkpoint("phi3-awq"), &in_a_longer_session) > 10.0 * F32_TOLERANCE);
}

#[test]
fn gemma_loads_from_beside_a_tower_and_as_transformers_5_saves_it() {
    for place in ["language_model.model.", "model.language_model."] {
        let nested = Altered::of("gemma3-w4a16").renamed("model.", place).config(|config| {
            let mut text = config.take();
            let fields = text.as_object_mut().unwrap();
            let quantization = fields.remove("quantization_config");
            // Published folders leave out what has its default.
            fields.retain(|name, _| !["head_dim", "rope_theta", "rope_local_base_freq"].contains(&name.as_str()));
            *config = json!({
                "architectures": ["Gemma3ForConditionalGeneration"], "text_config": text,
                "quantization_config": quantization,
            });
        });
        assert_agrees("gemma3-w4a16", &nested);
    }
    let resaved = Altered::of("gemma3-w4a16").config(|config| {
        config.as_object_mut().unwrap().retain(|name, _| !name.starts_with("rope_") && !name.ends_with("_pattern"));
        config["layer_types"] =
            json!(["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]);
        config["rope_parameters"] = json!({
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        });
    });
    assert_agrees("gemma3-w4a16", &resaved);
}

#[test]
fn qwen3_5_loads_without_its_tower_or_a_list_of_layers() {
    let alone = Altered::of("qwen3_5-awq").unsharded().renamed("model.language_model.", "model.").config(|config| {
        let quantization = config["quantization_config"].take();
        *config = config["text_config"].take();
        config["quantization_config"] = quantization;
        config["layer_types"] = json!(null);
    });
    assert_agrees("qwen3_5-awq", &alone);
}

#[test]
fn experts_load_stacked_under_transformers_5s_names() {
    let restacked = Altered::of("granite-moe")
        .renamed("block_sparse_moe.input_linear.weight", "mlp.experts.gate_up_proj")
        .renamed("block_sparse_moe.output_linear.weight", "mlp.experts.down_proj");
    assert_agrees("granite-moe", &restacked);
}

#[test]
fn experts_are_rounded_as_they_load() {
    for ranks in ["--tp=1", "--tp=2"] {
        let flags = ["--backend=cpu", ranks, "--quantize=int8"];
        let error = Expected::of("granite-moe").worst_error(&checkpoint("granite-moe"), &flags);
        assert!(error <= INT8_TOLERANCE, "{error} with {ranks}");
    }
    let answer = halfbyte("run", checkpoint("granite-moe")).args([FRANCE, "--backend=cpu", "--quantize=int4"]).json();
    assert_eq!(answer["text"], PARIS);
    let kernels = answer["kernels"].as_array().unwrap().iter().map(|kernel| kernel.as_str().unwrap());
    assert!(kernels.filter(|kernel| kernel.contains("experts")).any(|kernel| kernel.contains("int4")), "{answer}");
}

#[test]
fn each_is_timed_with_random_weights_as_stored_and_rounded_on_two_ranks() {
    for name in NEWER {
        let dense =
            Altered::of(name).config(|config| drop(config.as_object_mut().unwrap().remove("quantization_config")));
        for (folder, flags) in [(checkpoint(name), &[][..]), (dense.path.clone(), &["--quantize=int4", "--tp=2"])] {
            let work = ["--random-weights", "--backend=cpu", "--prompt-tokens=40", "--new-tokens=4"];
            let log = halfbyte("bench", folder).args(work).args(flags).succeeds().stderr;
            assert!(log.contains("int4") || (name == "granite-moe" && flags.is_empty()), "{name}: {log}");
        }
    }
}

#[test]
fn inspect_counts_experts_and_states() {
    let table = halfbyte("inspect", checkpoint("qwen3_5-moe-w4a16")).succeeds().stdout;
    for words in ["2 of 8 experts of 64, and a shared one of 96", "in 2 of 4 layers, with 548.9 kB of state a sequence"]
    {
        assert!(table.contains(words), "{table}");
    }
    // In bf16: two layers of attention, a router and three experts, and the head.
    let active = 2 * (2 * (384 * 128 + 8 * 128 + 3 * 3 * 96 * 128) + 483 * 128);
    assert_eq!(halfbyte("inspect", checkpoint("granite-moe")).json()["active_weight_bytes"], active);
}

#[test]
fn what_cannot_run_is_refused_by_name_before_any_weight_is_looked_at() {
    let cases = [
        ("qwen3_5-awq", "layer_types", json!(vec!["mamba"; 4]), "layer type `mamba` is not supported"),
        ("qwen3_5-awq", "layer_types", json!(vec!["linear_attention"; 4]), "no `full_attention` layer"),
        ("qwen3_5-awq", "linear_key_head_dim", json!(96), "`linear_key_head_dim` 96"),
        ("qwen3_5-awq", "linear_conv_kernel_dim", json!(3), "`linear_conv_kernel_dim` 3"),
        ("qwen3_5-awq", "linear_num_value_heads", json!(3), "does not divide"),
        ("qwen3-moe-awq", "num_experts_per_tok", json!(17), "`num_experts_per_tok` is 17"),
        ("qwen3-moe-awq", "num_experts", json!(513), "from 1 to 512"),
        ("qwen3-moe-awq", "moe_intermediate_size", json!(100), "multiples of 32"),
        ("gemma3-w4a16", "layer_types", json!(vec!["chunked_attention"; 4]), "layer type `chunked_attention`"),
        ("gemma3-w4a16", "final_logit_softcapping", json!(30.0), "`final_logit_softcapping` 30"),
        ("phi3-awq", "partial_rotary_factor", json!(0.5), "`short_factor` must have 32 numbers"),
        ("phi3-awq", "partial_rotary_factor", json!(1.5), "turns 192 numbers"),
        ("granite-moe", "architectures", json!(["GraniteMoeHybridForCausalLM"]), "runs GraniteMoeForCausalLM,"),
        ("granite-moe", "architectures", json!(["Gemma2ForCausalLM"]), "runs Gemma3For"),
        ("granite-moe", "architectures", json!(["MixtralForCausalLM"]), "runs MistralForCausalLM,"),
    ];
    for (name, field, value, words) in cases {
        let altered = with_field(name, field, value).bytes("model.safetensors", Vec::clear);
        halfbyte("run", &altered.path).args([FRANCE]).fails(1, &["config.json", words]);
    }
}

#[test]
fn tensors_that_contradict_the_experts_are_refused() {
    let fewer = with_field("granite-moe", "num_local_experts", json!(4));
    halfbyte("run", &fewer.path).args([FRANCE]).fails(1, &["router.layer.weight", "[8, 128]"]);
    let narrower = with_field("granite-moe", "intermediate_size", json!(64));
    halfbyte("run", &narrower.path).args([FRANCE]).fails(1, &["input_linear.weight", "[8, 128, 128]"]);
    for (field, value) in [("mlp_only_layers", json!([0])), ("decoder_sparse_step", json!(2))] {
        let partly_dense = with_field("qwen3-moe-awq", field, value);
        halfbyte("run", &partly_dense.path).args([FRANCE]).fails(1, &["model.layers.0.mlp.experts.0"]);
    }
}
