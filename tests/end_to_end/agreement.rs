//! Where a folder's settings and tensors differ, the tensors are followed with a notice, or the folder is refused.

use std::fs;

use halfbyte_core::random::Random;
use halfbyte_test_kit::formats::{Layer, Rounded, Scheme, TABLE, Tool, unusual_weights_run_on};
use halfbyte_test_kit::{Altered, Expected, F32_TOLERANCE, FRANCE, Tensor, halfbyte};
use safetensors::Dtype;
use serde_json::{Value, json};

const ASYMMETRIC: Scheme = Scheme { bits: 4, group: 32, is_symmetric: false, has_act_order: false };
const SYMMETRIC: Scheme = Scheme { is_symmetric: true, ..ASYMMETRIC };
const DOWN: &str = "model.layers.1.mlp.down_proj";

fn rounded(scheme: Scheme) -> Rounded {
    Rounded::new(scheme, &mut Random::new(7))
}

fn labelled(folder: Altered, settings: Value) -> Altered {
    folder.config(|config| config["quantization_config"] = settings)
}

/// Checks the logits, and that the tensors are followed with a notice that has all of `words`, or with none.
#[track_caller]
fn assert_runs(expected: &Expected, folder: &Altered, words: &[&str]) {
    let eval = halfbyte("eval", &folder.path).args(["--backend=reference"]);
    let (error, log) = expected.try_worst_error_of(eval).unwrap();
    assert!(error <= F32_TOLERANCE, "{error}: {log}");
    let notices = Vec::from_iter(log.lines().filter(|line| line.contains("; following") || line.contains("; using")));
    assert_eq!(notices.is_empty(), words.is_empty(), "{log}");
    assert!(words.iter().all(|word| notices.concat().contains(word)), "expected {words:?} in: {log}");
}

#[track_caller]
fn assert_refused(folder: &Altered, words: &[&str]) {
    halfbyte("run", &folder.path).args([FRANCE]).fails(1, words);
}

#[test]
fn tensors_overrule_a_wrong_label() {
    let wrong = [
        ("qwen2-awq", "/group_size", json!(64), &["groups of 64", "13 more", "groups of 128"][..]),
        ("qwen2-awq", "/zero_point", json!(false), &["symmetric", "qzeros"]),
        ("qwen2-awq", "/version", json!("gemv"), &["AWQ gemv"]),
        ("qwen2-awq", "", json!({"quant_method": "gptq", "bits": 4}), &["say GPTQ", "say AWQ"]),
        ("qwen2-gptq-int4", "/quant_method", json!("awq"), &["say AWQ", "say GPTQ"]),
        ("qwen2-gptq-int4", "/desc_act", json!(false), &["no act-order"]),
        ("qwen2-gptq-int4", "/sym", json!(true), &["symmetric", "qzeros"]),
        ("qwen2-gptq-int8", "/bits", json!(4), &["4 bits", "8 bits"]),
        ("qwen2-w4a16", "/ignore", json!(["re:.*down_proj"]), &["say dense", "down_proj` and 1 more"]),
        ("qwen2-gptq-int4", "/quant_method", json!("gptq_marlin"), &[]),
        ("qwen2-awq", "", json!({"bits": 4, "group_size": 128}), &[]),
        ("qwen2-awq", "", json!({"quant_method": "awq", "zero_point": true, "sym": true}), &[]),
    ];
    for (name, pointer, value, words) in wrong {
        let folder =
            Altered::of(name).config(|config| *config["quantization_config"].pointer_mut(pointer).unwrap() = value);
        assert_runs(&Expected::of(name), &folder, words);
    }
    let stale = Altered::of("qwen2-awq").json("quant_config.json", |file| *file = json!({"w_bit": 3}));
    assert_runs(&Expected::of("qwen2-awq"), &stale, &["`bits` 4 in config.json", "`w_bit` 3 in quant_config.json"]);
}

#[test]
fn gptq_zero_points_are_read_as_they_are_stored_whatever_the_label() {
    for (scheme, less) in [SYMMETRIC, ASYMMETRIC, Scheme { bits: 8, ..SYMMETRIC }]
        .into_iter()
        .flat_map(|scheme| [(scheme, 0), (scheme, 1)])
    {
        let model = rounded(scheme);
        let format = ["gptq", "gptq_v2"][less as usize];
        let settings = json!({"quant_method": "gptq", "sym": scheme.is_symmetric, "checkpoint_format": format});
        let folder = model.packed(|layer| layer.gptq(Dtype::I32, less, false));
        assert_runs(&model.expected(), &folder, &[]);
        assert_runs(&model.expected(), &labelled(folder, settings), &["zero points are stored", "qzeros"]);
    }
    // Upstream's own asymmetric checkpoint, with act-order.
    let folder = Altered::of("qwen2-gptq-int4")
        .config(|config| config["quantization_config"]["checkpoint_format"] = json!("gptq_v2"));
    assert_runs(&Expected::of("qwen2-gptq-int4"), &folder, &["as they are", "less one"]);
}

#[test]
fn zero_points_that_nothing_decides_are_refused() {
    let undecided = rounded(Scheme { bits: 8, ..ASYMMETRIC }).written_by(Tool::named("GPTQModel"));
    let undecided = undecided.json("quantize_config.json", |file| file["checkpoint_format"] = json!("gptq_v2"));
    assert_refused(&undecided, &["qzeros", "nothing decides", "`checkpoint_format`"]);
    let off_centre = Altered::of("qwen2-gptq-int8")
        .tensors(|tensors| tensors.get_mut(&format!("{DOWN}.qzeros")).unwrap().bytes[1] = 3);
    assert_refused(&off_centre, &["down_proj.qzeros", "symmetric"]);
}

#[test]
fn what_the_settings_or_the_other_layers_declare_must_be_there() {
    let model = rounded(Scheme { has_act_order: true, ..ASYMMETRIC });
    let cases = [
        ("llm-compressor", "weight_zero_point", "`symmetric`"),
        ("llm-compressor", "weight_g_idx", "`actorder`"),
        ("AutoGPTQ 0.2", "qzeros", "`sym`"),
        ("AutoGPTQ 0.2", "g_idx", "`desc_act`"),
    ];
    for (tool, suffix, setting) in cases {
        let tool = Tool::named(tool);
        let in_none = model.written_by(tool).tensors(|tensors| tensors.retain(|name, _| !name.ends_with(suffix)));
        assert_refused(&in_none, &[suffix, setting]);
        let name = format!("{DOWN}.{suffix}");
        assert_refused(&model.packed(tool.pack).tensors(|tensors| drop(tensors.remove(&name))), &[&name]);
    }
}

#[test]
fn what_a_symmetric_or_unsorted_layer_does_not_need_may_be_absent_or_unset() {
    let model = rounded(SYMMETRIC);
    for tool in ["AutoAWQ", "AutoGPTQ"] {
        let bare = model.written_by(Tool::named(tool));
        let bare =
            bare.tensors(|tensors| tensors.retain(|name, _| !name.ends_with("qzeros") && !name.ends_with("g_idx")));
        assert_runs(&model.expected(), &bare, &[]);
    }
    let unset = Altered::of("qwen2-w4a16").tensors(|tensors| {
        let minus_ones = Tensor { dtype: Dtype::I32, shape: vec![384], bytes: vec![0xFF; 4 * 384] };
        tensors.insert(format!("{DOWN}.weight_g_idx"), minus_ones);
    });
    assert_runs(&Expected::of("qwen2-w4a16"), &unset, &[]);
    let partly = unset.tensors(|tensors| tensors.get_mut(&format!("{DOWN}.weight_g_idx")).unwrap().bytes[..4].fill(0));
    assert_refused(&partly, &["weight_g_idx", "3 equal groups"]);
}

#[test]
fn a_short_last_group_needs_something_to_give_its_size() {
    let model = rounded(Scheme { group: 96, ..ASYMMETRIC });
    let with_g_idx = model.packed(Tool::named("AutoGPTQ").pack);
    assert_runs(&model.expected(), &with_g_idx, &[]);
    let without = with_g_idx.tensors(|tensors| tensors.retain(|name, _| !name.ends_with("g_idx")));
    assert_refused(&without, &["scales", "2 groups for 128 inputs", "`group_size`"]);
    assert_runs(&model.expected(), &labelled(without, json!({"quant_method": "gptq", "group_size": 96})), &[]);
}

#[test]
fn layers_may_each_have_their_own_scheme() {
    let mut model = rounded(SYMMETRIC);
    model.round(DOWN, Scheme { bits: 8, group: 64, ..ASYMMETRIC }, 0);
    let own = json!({"bits": 8, "group_size": 64, "sym": false});
    let own_weights = json!({"num_bits": 8, "group_size": 64, "symmetric": false});
    let overrides = [
        ("GPTQModel, gptq_v2", "/dynamic", json!({r"+:.*\.1\.mlp\.down": own, "-:.*lm_head": {}})),
        ("auto-round", "/extra_config", json!({DOWN: own, "lm_head": {"bits": 16, "data_type": "fp"}})),
        ("auto-round", "/extra_config", json!({r"1\.mlp\.down": own})),
        (
            "llm-compressor",
            "/config_groups/group_1",
            json!({"targets": [r"re:.*\.1\.mlp\.down"], "weights": own_weights}),
        ),
    ];
    for (tool, pointer, value) in overrides {
        let folder = model.written_by(Tool::named(tool)).config(|config| {
            let keys = pointer.split('/').skip(1);
            *keys.fold(&mut config["quantization_config"], |settings, key| &mut settings[key]) = value;
        });
        assert_runs(&model.expected(), &folder, &[]);
    }
}

#[test]
fn one_scale_may_serve_a_whole_layer() {
    let name = format!("{DOWN}.weight_scale");
    let with_scales = |shape: &[usize]| {
        let scales = Tensor::f32(shape, &vec![1.0 / 1024.0; shape.iter().product()]);
        Altered::of("qwen2-w8a16").tensors(|tensors| drop(tensors.insert(name.clone(), scales)))
    };
    let expected = Expected::computed_by(
        halfbyte("eval", &with_scales(&[128, 1]).path).args(["--backend=reference"]),
        vec![1, 2, 3],
    );
    for shape in [&[][..], &[1], &[128]] {
        assert_runs(&expected, &with_scales(shape), &[]);
    }
}

#[test]
fn a_quantized_embedding_runs() {
    for backend in ["reference", "cpu"] {
        unusual_weights_run_on(backend);
    }
    let mut model = rounded(SYMMETRIC);
    model.round(TABLE, SYMMETRIC, 0);
    let folder = model.written_by(Tool::named("llm-compressor"));
    assert_runs(&model.expected(), &folder, &[]);
    assert!(model.expected().worst_error(&folder.path, &["--backend=reference", "--tp=2"]) <= F32_TOLERANCE);
    let log = halfbyte("run", &folder.path).args([FRANCE, "--max-tokens=1"]).succeeds().stderr;
    assert!(log.contains("the embedding is stored as int4 g32, and is expanded to f16"), "{log}");
}

#[test]
fn gptqmodels_embedding_has_tokens_for_inputs() {
    let transposed = |tensor: &Tensor| {
        let [rows, columns] = tensor.shape[..] else { panic!() };
        let numbers = tensor.floats();
        Tensor::f32(
            &[columns, rows],
            &Vec::from_iter((0..rows * columns).map(|at| numbers[at % rows * columns + at / rows])),
        )
    };
    let name = format!("{TABLE}.weight");
    let model = rounded(ASYMMETRIC);
    let mut parts = Vec::new();
    let dense = model.written_by(Tool::named("GPTQModel")).tensors(|tensors| {
        let layer = Layer::round(&transposed(&tensors[&name]), ASYMMETRIC, 0);
        tensors.insert(name.clone(), transposed(&layer.dense()));
        parts = layer.gptq(Dtype::I32, 1, true);
    });
    let expected =
        Expected::computed_by(halfbyte("eval", &dense.path).args(["--backend=reference"]), vec![3, 250, 480]);
    let packed = dense.tensors(|tensors| {
        tensors.remove(&name);
        tensors.extend(parts.into_iter().map(|(suffix, tensor)| (format!("{TABLE}.{suffix}"), tensor)));
    });
    assert_runs(&expected, &packed, &[]);
    assert!(expected.worst_error(&packed.path, &["--backend=reference", "--tp=2"]) <= F32_TOLERANCE);
}

#[test]
fn a_saved_head_that_differs_wins_over_a_tie() {
    let tied = || Altered::of("llama3-bf16").config(|config| config["tie_word_embeddings"] = json!(true));
    assert_runs(&Expected::of("llama3-bf16"), &tied(), &["says tied", "`lm_head`"]);

    let table = format!("{TABLE}.weight");
    let with_copy =
        || Altered::of("qwen2-f16").tensors(|all| drop(all.insert("lm_head.weight".into(), all[&table].clone())));
    let head_of = |folder: &Altered| halfbyte("inspect", &folder.path).succeeds().stdout;
    let widened = with_copy().numbers("lm_head.weight", |_| {});
    assert_runs(&Expected::of("qwen2-f16"), &widened, &[]);
    assert!(head_of(&widened).contains("tied head"));
    assert!(head_of(&with_copy().numbers("lm_head.weight", |all| all[301 * 128 + 7] += 1.0)).contains("own head"));

    let only_head = with_copy().tensors(|tensors| drop(tensors.remove(&table)));
    assert_runs(&Expected::of("qwen2-f16"), &only_head, &[]);
    let headless = Altered::of("qwen2-f16").config(|config| config["tie_word_embeddings"] = json!(false));
    assert_refused(&headless, &["model.safetensors", "lm_head.weight"]);
}

#[test]
fn a_saved_bias_is_used_unless_it_is_zero() {
    let as_llama = Altered::of("qwen2-f16").config(|config| config["architectures"] = json!(["LlamaForCausalLM"]));
    assert_runs(&Expected::of("qwen2-f16"), &as_llama, &["q_proj.bias"]);
    // AutoGPTQ gave its own checkpoint a bias of zeros in every layer.
    assert_runs(&Expected::of("qwen2-gptq-int4"), &Altered::of("qwen2-gptq-int4"), &[]);
    let with_bias = |module: &str, value| {
        let bias = Tensor::f32(&[128], &[value; 128]);
        Altered::of("qwen2-f16").tensors(|tensors| drop(tensors.insert(format!("{module}.bias"), bias)))
    };
    assert_runs(&Expected::of("qwen2-f16"), &with_bias("model.norm", 0.0), &[]);
    assert_refused(&with_bias("model.norm", 1.0), &["model.norm.bias"]);
    assert_refused(&with_bias(DOWN, 1.0), &["gate_proj.bias"]);
}

#[test]
fn no_tensor_of_a_layer_is_passed_over() {
    let as_llama = Altered::of("qwen3-awq").config(|config| config["architectures"] = json!(["LlamaForCausalLM"]));
    assert_refused(&as_llama, &["k_norm.weight", "`architectures`"]);
    let shallow = Altered::of("qwen2-awq").config(|config| config["num_hidden_layers"] = json!(1));
    assert_refused(&shallow, &["model.layers.1.", "`num_hidden_layers`"]);
    let with = |name: String| {
        Altered::of("qwen2-awq").tensors(|tensors| drop(tensors.insert(name, Tensor::f32(&[1], &[2.0]))))
    };
    assert_refused(&with(format!("{DOWN}.pre_quant_scale")), &["pre_quant_scale"]);
    assert_runs(&Expected::of("qwen2-awq"), &with("model.layers.0.self_attn.rotary_emb.inv_freq".into()), &[]);
}

#[test]
fn an_unknown_format_is_not_called_by_a_known_ones_name() {
    let renamed = |renames: &'static [(&str, &str)]| {
        let rename = |name: String| renames.iter().fold(name, |name, (old, new)| name.replace(old, new));
        let bare = labelled(Altered::of("qwen2-awq"), json!({"bits": 4, "group_size": 128}));
        bare.tensors(|tensors| {
            *tensors = std::mem::take(tensors).into_iter().map(|(name, tensor)| (rename(name), tensor)).collect()
        })
    };
    let with_a_new_type = |bytes: &mut Vec<u8>| {
        let at = bytes.windows(3).position(|three| three == b"I32").unwrap();
        bytes[at..at + 3].copy_from_slice(b"NF4");
    };
    let mlx = || renamed(&[("qweight", "weight"), ("qzeros", "biases")]);
    let cases = [
        (mlx().config(|config| config["quantization"] = json!({"bits": 4})), "MLX"),
        (mlx(), "down_proj.biases"),
        (renamed(&[("qweight", "B"), ("scales", "s")]), "down_proj.B"),
        (labelled(Altered::of("qwen2-f16"), json!({"quant_method": "bitsandbytes"})), "`bitsandbytes`"),
        (Altered::of("qwen2-awq").bytes("model.safetensors", with_a_new_type), "`NF4`"),
    ];
    for (folder, word) in cases {
        let error = halfbyte("run", &folder.path).args([FRANCE]).outcome().stderr;
        let (problem, _advice) = error.split_once("; ").unwrap();
        assert!(problem.contains(word) && !problem.contains("AWQ") && !error.contains("download"), "{error}");
    }
}

#[test]
fn only_what_would_have_to_run_beside_the_weights_is_refused() {
    let transform =
        |location| json!({"config_groups": {"R1": {"type": "hadamard", "apply": [{"location": location}]}}});
    let with = |name: &str, setting: &str, value: Value| {
        Altered::of(name).config(|config| config["quantization_config"][setting] = value)
    };
    assert_runs(&Expected::of("qwen2-w4a16"), &with("qwen2-w4a16", "transform_config", transform("weight_input")), &[]);
    let pruned = json!({"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}});
    assert_runs(&Expected::of("qwen2-f16"), &labelled(Altered::of("qwen2-f16"), pruned), &[]);
    let refused = [
        ("qwen2-w4a16", "transform_config", transform("input")),
        ("qwen2-w4a16", "kv_cache_scheme", json!({"num_bits": 8})),
        ("qwen2-gptq-int4", "rotation", json!("hadamard")),
        ("qwen2-gptq-int4", "adapter", json!({"name": "lora", "rank": 64})),
        ("qwen2-gptq-int4", "format", json!("marlin")),
        ("qwen2-awq", "version", json!("gemv_fast")),
    ];
    for (name, setting, value) in refused {
        assert_refused(&with(name, setting, value), &["config.json", setting, "not supported"]);
    }
}

#[test]
fn weights_are_found_whatever_their_file_is_called() {
    let moved = |name: &str, old: &str, new: &str| {
        let folder = Altered::of(name);
        fs::rename(folder.path.join(old), folder.path.join(new)).unwrap();
        folder
    };
    let gptq = Expected::of("qwen2-gptq-int4");
    for name in [
        "gptq_model-4bit-32g.safetensors",
        "gptq_model-4bit-32g.bin",
        "Qwen-4bit.SafeTensors",
        "model.fp16.safetensors",
    ] {
        let folder = moved("qwen2-gptq-int4", "model.safetensors", name).bytes("adapter_model.safetensors", |_| {});
        assert_runs(&gptq, &folder, &[]);
    }
    let index = "model.safetensors.index.json";
    for folder in
        [moved("qwen2-awq-odd", index, "awq.safetensors.index.json"), Altered::of("qwen2-awq-odd").without(index)]
    {
        assert_runs(&Expected::of("qwen2-awq-odd"), &folder, &[]);
    }
    let two = || moved("qwen2-gptq-int4", "model.safetensors", "b.safetensors").bytes("a.safetensors", |_| {});
    assert_refused(&two(), &["a.safetensors, b.safetensors", "`transformers_weights`"]);
    assert_runs(&gptq, &two().config(|config| config["transformers_weights"] = json!("b.safetensors")), &[]);
    assert_runs(&gptq, &two().json("quantize_config.json", |file| file["model_file_base_name"] = json!("b")), &[]);
}
