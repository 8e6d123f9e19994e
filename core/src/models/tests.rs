use serde_json::{Value, json};

use super::*;
use crate::checkpoint::{Documents, Method, RopeConfig};
use crate::graph::Op;
use crate::weights::Float;
use crate::{Result, TokenId};

/// Parses a small Qwen2 config with `changes` laid over it, beside some other files.
fn parse(changes: Value, files: &[(&str, Value)]) -> Result<Checkpoint> {
    let mut config = json!({
        "architectures": ["Qwen2ForCausalLM"], "hidden_size": 64, "intermediate_size": 128, "vocab_size": 100,
        "num_attention_heads": 8, "num_hidden_layers": 2, "max_position_embeddings": 64,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let mut documents = Documents::new("model");
    for (name, content) in files.iter().chain([&("config.json", config)]) {
        documents.insert(name, content.to_string().into_bytes())?;
    }
    Checkpoint::parse(&documents, &Default::default())
}

fn config(changes: Value) -> Config {
    parse(changes, &[]).unwrap().config
}

fn rope(changes: Value) -> RopeConfig {
    config(changes).layers[0].attention().unwrap().rope.clone()
}

#[test]
fn awq_is_detected_wherever_and_however_it_is_written() {
    let claim = json!({"quant_method": "AWQ", "version": "GEMM", "bits": 4, "group_size": 64});
    let old_claim = json!({"zero_point": true, "q_group_size": 64, "w_bit": 4, "version": "Gemm"});
    let cases = [
        parse(json!({"quantization_config": claim}), &[]),
        parse(json!({"llm_config": {"quantization_config": claim}}), &[]),
        parse(json!({"text_config": {"quantization_config": claim}, "quantization_config": null}), &[]),
        parse(json!({}), &[("quant_config.json", old_claim)]),
        parse(json!({}), &[("quantize_config.json", claim)]),
    ];
    for checkpoint in cases {
        let declared = checkpoint.unwrap().declared.unwrap();
        assert_eq!((declared.method(), declared.group()), (Some(Method::Awq), Some(64)));
    }
    assert!(parse(json!({}), &[]).unwrap().declared.is_none());
}

#[test]
fn every_spelling_of_rope_gives_the_same_frequencies() {
    let spellings = [
        json!({"rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2}}),
        json!({"rope_theta": 100.0, "rope_scaling": {"rope_type": "LINEAR", "factor": 2.0}}),
        json!({"rope_theta": 100, "rope_type": "linear", "factor": 2}),
        json!({"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 100}, "rope_scaling": null}),
        json!({"rope_parameters": {"rope_type": "default", "rope_theta": 100}, "rope_scaling": {"type": "linear", "factor": 2}}),
    ];
    for spelling in spellings {
        assert_eq!(rope(spelling).rotary(4, 64).frequencies, [0.5, 0.05]);
    }
}

#[test]
fn dynamic_rope_scales_only_for_a_session_beyond_the_trained_length() {
    let rope = rope(json!({"rope_theta": 100, "rope_scaling": {"type": "dynamic", "factor": 2}}));
    assert_eq!(rope.rotary(4, 64).frequencies, [1.0, 0.1]);
    // At four times the length, theta grows by (2 × 4 − 1)^(4 / 2), so the second frequency falls sevenfold.
    assert_eq!(rope.rotary(4, 256).frequencies, [1.0, (0.1f64 / 7.0) as f32]);
}

#[test]
fn a_pasted_yarn_snippet_extends_the_context() {
    let yarn = json!({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}});
    assert_eq!(config(yarn).own_context(), 256);
}

#[test]
fn optional_fields_may_be_null_renamed_or_explicit() {
    let nulls = json!({"head_dim": null, "num_key_value_heads": null, "rope_scaling": null, "rope_theta": null,
        "tie_word_embeddings": null, "eos_token_id": null, "torch_dtype": null, "sliding_window": null});
    let plain = format!("{:?}", config(json!({})));
    assert_eq!(format!("{:?}", config(nulls)), plain);
    assert_eq!(config(json!({"head_dim": 32})).layers[0].attention().unwrap().head_dim, 32);
    assert_eq!(config(json!({"torch_dtype": "bfloat16"})).float, Float::Bf16);
    assert_eq!(config(json!({"dtype": "bfloat16"})).float, Float::Bf16);
    assert_eq!(format!("{:?}", config(json!({"architectures": null, "model_type": "qwen2"}))), plain);
}

#[test]
fn each_layer_slides_only_where_that_is_switched_on() {
    let kinds = ["sliding_attention", "full_attention"];
    let cases = [
        (json!({"sliding_window": 16, "use_sliding_window": false, "max_window_layers": 0}), [None, None]),
        (json!({"sliding_window": 16, "use_sliding_window": true, "max_window_layers": 2}), [None, None]),
        (json!({"sliding_window": 16, "use_sliding_window": true, "max_window_layers": 1}), [None, Some(16)]),
        (json!({"sliding_window": 16, "use_sliding_window": true, "layer_types": kinds}), [Some(16), None]),
        (json!({"sliding_window": 16, "architectures": ["MistralForCausalLM"]}), [Some(16), Some(16)]),
        (json!({"architectures": ["MistralForCausalLM"]}), [Some(4096), Some(4096)]),
        (json!({"sliding_window": null, "architectures": ["MistralForCausalLM"]}), [None, None]),
    ];
    for (changes, windows) in cases {
        let graph = Blueprint::new(&config(changes.clone()), 64).graph;
        assert_eq!(Vec::from_iter(graph.attentions().map(|op| op.mask.window())), windows, "{changes}");
        assert_eq!(Vec::from_iter(graph.caches.iter().map(|cache| graph.pools[cache.pool.0].window)), windows);
    }
}

#[test]
fn each_layer_gets_its_own_shape_rope_and_scale() {
    let mut config = config(json!({}));
    let other = rope(json!({"rope_theta": 100}));
    let attention = AttentionConfig {
        heads: 4,
        kv_heads: 2,
        head_dim: 4,
        rotated: 4,
        rope: other,
        scale: 0.25,
        ..config.layers[1].attention().unwrap().clone()
    };
    config.layers[1] = Layer { mixer: Mixer::Attention(attention), mlp: Mlp::Dense(DenseMlp::new(32)) };
    let mut model = Blueprint::new(&config, 64);
    model.set_context(&config, 32);

    let graph = &model.graph;
    assert_eq!(Vec::from_iter(graph.attentions().map(|op| op.scale)), [8f32.sqrt().recip(), 0.25]);
    assert_eq!(Vec::from_iter(graph.rotaries.iter().map(|rotary| rotary.frequencies.len())), [4, 2]);
    assert_eq!(graph.rotaries[1].frequencies, [1.0, 0.1]);
    let written = graph.ops.iter().filter_map(|op| if let Op::Linear(op) = op { Some(op.output) } else { None });
    assert_eq!(Vec::from_iter(written.map(|value| graph.values[value.0].width)), [192, 64, 128, 64, 32, 64, 32, 64]);
}

#[test]
fn end_tokens_come_from_both_files_as_a_number_or_a_list() {
    for (in_config, in_generation) in [(json!(7), json!([9, 7])), (json!([7, 9]), json!(null)), (json!(9), json!(7))] {
        let files = [("generation_config.json", json!({"eos_token_id": in_generation}))];
        let generation = parse(json!({"eos_token_id": in_config}), &files).unwrap().generation;
        assert_eq!(generation.end_tokens, [TokenId(7), TokenId(9)]);
    }
}

#[test]
fn sampling_follows_the_generation_config() {
    let sampling = |file| parse(json!({}), &[("generation_config.json", file)]).unwrap().generation.sampling;
    let qwen =
        sampling(json!({"do_sample": true, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}));
    assert_eq!((qwen.temperature, qwen.top_k, qwen.top_p, qwen.repetition_penalty), (0.7, 20, 0.8, 1.1));
    assert_eq!(sampling(json!({"temperature": 0.7})).temperature, 0.0);
    assert_eq!(sampling(json!({"do_sample": true, "top_k": 0})).top_k, 0);
}

#[test]
fn what_is_not_implemented_or_makes_no_sense_is_refused_by_name() {
    let awq = |key: &str, value: Value| json!({"quantization_config": {"quant_method": "awq", key: value}});
    let compressed = |format: &str, scheme: Value| json!({"quantization_config": {"quant_method": "compressed-tensors", "format": format, "config_groups": {"a": scheme}}});
    let cases = [
        (compressed("float-quantized", json!({})), "`format` `float-quantized`"),
        (compressed("pack-quantized", json!({"weights": {"num_bits": 2}})), "2-bit quantization (`num_bits`)"),
        (compressed("pack-quantized", json!({"weights": {"strategy": "block"}})), "`strategy` `block`"),
        (compressed("pack-quantized", json!({"input_activations": {"num_bits": 8}})), "`input_activations`"),
        (json!({"architectures": ["GPT2LMHeadModel"]}), "architecture `GPT2LMHeadModel` is not supported"),
        (
            json!({"architectures": ["Qwen2ForSequenceClassification"], "model_type": "qwen2"}),
            "ForSequenceClassification",
        ),
        (json!({"rope_scaling": {"type": "proportional"}}), "rope type `proportional`"),
        (json!({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}), "must have 4 numbers"),
        (json!({"rope_scaling": {"factor": 2}}), "`rope_type` is missing"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor` 0.5"),
        (json!({"hidden_act": "gelu"}), "activation `gelu`"),
        (awq("bits", json!(3)), "3-bit quantization (`bits`)"),
        (awq("version", json!("GEMV_FAST")), "`version` `GEMV_FAST`"),
        (awq("quant_method", json!("bitsandbytes")), "`quant_method` `bitsandbytes`"),
        (json!({"hidden_size": null}), "`hidden_size` is missing"),
        (json!({"hidden_size": "wide"}), "`hidden_size`: invalid type"),
        (json!({"num_attention_heads": 0}), "`num_attention_heads` is 0"),
        (json!({"num_hidden_layers": 1e12}), "from 1 to 1024"),
        (json!({"num_key_value_heads": 3}), "3 does not divide"),
        (json!({"use_sliding_window": true, "layer_types": ["full_attention"]}), "`layer_types` names 1 layers"),
        (json!({"use_sliding_window": true, "layer_types": ["full_attention", "chunked"]}), "layer type `chunked`"),
        (json!({"head_dim": 7}), "`head_dim` is 7"),
    ];
    for (changes, expected) in cases {
        let message = parse(changes, &[]).unwrap_err().to_string();
        assert!(message.starts_with("model/config.json: ") && message.contains(expected), "{message}");
    }
}
