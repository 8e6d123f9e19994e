//! Folders as people really have them: odd ones load and give upstream's numbers, broken ones are refused by name.

use std::path::Path;

use halfbyte_core::random::Random;
use halfbyte_test_kit::{
    Altered, Expected, F32_TOLERANCE, FRANCE, Halfbyte, INT8_TOLERANCE, PARIS, Tensor, Tensors, checkpoint, halfbyte,
};
use safetensors::Dtype;
use serde_json::{Value, json};

const DOWN: &str = "model.layers.1.mlp.down_proj";

fn ask(folder: impl AsRef<Path>) -> Halfbyte {
    halfbyte("run", folder.as_ref()).args([FRANCE, "--max-tokens", "30"])
}

fn reference_error(name: &str, altered: &Altered) -> f64 {
    Expected::of(name).worst_error(&altered.path, &["--backend", "reference"])
}

/// Removes a module's AWQ tensors, and returns its weights as `[output][input]`, dequantized by
/// the format's definition and not by the loader.
fn take_awq(tensors: &mut Tensors, module: &str) -> Tensor {
    let [levels, zeros, scales] =
        ["qweight", "qzeros", "scales"].map(|part| tensors.remove(&format!("{module}.{part}")).unwrap());
    let inputs = levels.shape[0];
    let outputs = scales.shape[1];
    let group = inputs / scales.shape[0];
    let nibble = |tensor: &Tensor, row: usize, output: usize| {
        let place = row * outputs + output / 8 * 8 + [0, 4, 1, 5, 2, 6, 3, 7][output % 8];
        f32::from(tensor.bytes[place / 2] >> (place % 2 * 4) & 15)
    };
    let scales = scales.floats();
    let mut weights = Vec::new();
    for output in 0..outputs {
        for input in 0..inputs {
            let level = nibble(&levels, input, output) - nibble(&zeros, input / group, output);
            weights.push(level * scales[input / group * outputs + output]);
        }
    }
    Tensor::f32(&[outputs, inputs], &weights)
}

#[test]
fn awq_runs_with_no_flag_wherever_its_settings_are_or_with_none() {
    let claim = json!({"quant_method": "AWQ", "version": "GEMM", "bits": 4, "group_size": 128});
    let bare = || Altered::of("qwen2-awq").config(|config| config["quantization_config"] = Value::Null);
    let folders = [
        bare(),
        bare().config(|config| config["llm_config"]["quantization_config"] = claim.clone()),
        bare().config(|config| config["text_config"]["quantization_config"] = claim.clone()),
        bare().json("quant_config.json", |file| *file = claim.clone()),
        bare().json("quantize_config.json", |file| *file = claim.clone()),
    ];
    for folder in folders {
        let answer = ask(&folder.path).json();
        assert_eq!(answer["text"], PARIS);
        assert!(answer["kernels"].to_string().contains("int4 g128"), "{answer}");
    }
}

#[test]
fn a_model_format_that_contradicts_the_tensors_names_both() {
    ask(checkpoint("qwen2-awq")).args(["--model-format", "awq"]).succeeds();
    ask(checkpoint("qwen2-awq")).args(["--model-format", "gptq"]).fails(1, &["`gptq`", "`awq`"]);
    ask(checkpoint("qwen2-f16")).args(["--model_format", "awq"]).fails(1, &["`awq`", "`hf`"]);
}

#[test]
fn groups_of_any_size_load() {
    // Repeating each group's scales and zeros gives the same weights in smaller groups.
    for group in [2, 16] {
        let altered =
            Altered::of("qwen2-awq").config(|config| config["quantization_config"]["group_size"] = json!(group));
        let altered = altered.tensors(|tensors| {
            for (_, tensor) in
                tensors.iter_mut().filter(|(name, _)| name.ends_with("scales") || name.ends_with("qzeros"))
            {
                let rows = tensor.bytes.chunks(tensor.bytes.len() / tensor.shape[0]);
                tensor.bytes = rows.flat_map(|row| row.repeat(128 / group)).collect();
                tensor.shape[0] *= 128 / group;
            }
        });
        assert!(reference_error("qwen2-awq", &altered) <= F32_TOLERANCE);
        assert!(Expected::of("qwen2-awq").worst_error(&altered.path, &[]) <= INT8_TOLERANCE);
    }
}

#[test]
fn layers_left_dense_in_a_quantized_folder_load_dense() {
    for (module, widened) in
        [(DOWN, false), ("model.layers.0.self_attn.k_proj", true), ("model.layers.0.mlp.up_proj", true)]
    {
        let altered = Altered::of("qwen2-awq").tensors(|tensors| {
            let dense = take_awq(tensors, module);
            tensors.insert(format!("{module}.weight"), dense);
            tensors.insert("visual.patch.weight".into(), Tensor::f32(&[2], &[1.0, 2.0]));
        });
        assert!(reference_error("qwen2-awq", &altered) <= F32_TOLERANCE, "{module}");
        assert!(Expected::of("qwen2-awq").worst_error(&altered.path, &[]) <= INT8_TOLERANCE, "{module}");
        let log = ask(&altered.path).succeeds().stderr;
        assert!(log.contains("linear f32 × f32") && log.contains("linear int4"), "{log}");
        assert_eq!(log.contains("run slowly"), widened, "{log}");
    }
}

#[test]
fn newer_spellings_of_the_config_give_the_same_logits() {
    let altered = Altered::of("qwen2-yarn-f32").config(|config| {
        let fields = config.as_object_mut().unwrap();
        let [mut rope, theta, dtype] =
            ["rope_scaling", "rope_theta", "torch_dtype"].map(|name| fields.remove(name).unwrap());
        rope["rope_theta"] = theta;
        rope["type"] = Value::Null;
        config["rope_parameters"] = rope;
        config["dtype"] = dtype;
        config["head_dim"] = Value::Null;
        config["sliding_window"] = json!(8);
    });
    assert!(reference_error("qwen2-yarn-f32", &altered) <= F32_TOLERANCE);
}

#[test]
fn pythons_nan_and_infinity_are_an_error_only_in_a_setting_that_is_read() {
    let with = |fields: &str| {
        Altered::of("qwen2-w4a16").bytes("config.json", |bytes| {
            *bytes =
                format!("{},{fields}}}", str::from_utf8(bytes).unwrap().trim_end().strip_suffix('}').unwrap()).into()
        })
    };
    let unread = with(r#""ratio": NaN, "limits": [-Infinity, Infinity], "note": "a \"NaN\"""#);
    assert!(reference_error("qwen2-w4a16", &unread) <= F32_TOLERANCE);
    ask(&with(r#""rope_theta": NaN"#).path).fails(1, &["config.json", "`rope_theta`", "NaN"]);
}

#[test]
fn an_end_token_in_either_file_ends_the_answer() {
    let first = Expected::of("qwen2-awq").chats[0].output_ids[0];
    for (file, ids) in [("config.json", json!(first)), ("generation_config.json", json!([first, 482]))] {
        let altered = Altered::of("qwen2-awq").json(file, |settings| settings["eos_token_id"] = ids);
        assert_eq!(ask(&altered.path).json()["output_ids"], json!([]));
    }
}

#[test]
fn damaged_weights_are_refused_with_the_file_and_the_tensor() {
    const FILE: &str = "model.safetensors";
    const SHARD: &str = "model-00002-of-00002.safetensors";
    let awq = || Altered::of("qwen2-awq");
    let edit = |part: &str, change: fn(&mut Tensor)| {
        awq().tensors(|all| change(all.get_mut(&format!("{DOWN}.{part}")).unwrap()))
    };
    let remove = |name: &str| awq().tensors(|tensors| drop(tensors.remove(name).unwrap()));
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n";
    let cases: [(Altered, &[&str]); 15] = [
        (Altered::of("qwen2-awq-odd").without(SHARD), &[SHARD, "is missing, and holds `"]),
        (awq().without(FILE), &["has no model.safetensors"]),
        (remove("model.norm.weight"), &[FILE, "no tensor `model.norm.weight`"]),
        (remove("model.layers.0.self_attn.k_proj.bias"), &[FILE, "k_proj.bias"]),
        (remove(&format!("{DOWN}.qzeros")), &[FILE, "down_proj.qzeros"]),
        (remove(&format!("{DOWN}.qweight")), &[FILE, "down_proj.qweight"]),
        (awq().bytes(FILE, |bytes| bytes.truncate(bytes.len() - 1)), &[FILE, "cut short", "tensor `"]),
        (awq().bytes(FILE, Vec::clear), &[FILE, "cut short at 0 bytes"]),
        (awq().bytes(FILE, |bytes| *bytes = pointer.into()), &[FILE, "git lfs pull"]),
        (awq().bytes(FILE, |bytes| *bytes = b"<!doctype html>".into()), &[FILE, "not a safetensors file"]),
        (
            awq().config(|config| config["intermediate_size"] = json!(384)),
            &[FILE, "gate_proj.qweight", "[256, 64]", "[256, 48]"],
        ),
        (edit("scales", |scales| scales.bytes[6..8].fill(0xFF)), &[FILE, "down_proj.scales", "NaN"]),
        (awq().numbers("model.embed_tokens.weight", |all| all[9] = f32::INFINITY), &[FILE, "embed_tokens", "infinity"]),
        (edit("qweight", |levels| levels.shape = vec![64, 256]), &[FILE, "down_proj.qweight", "GPTQ"]),
        (edit("qweight", |levels| levels.dtype = Dtype::F32), &[FILE, "down_proj.qweight", "I32"]),
    ];
    for (altered, words) in cases {
        ask(&altered.path).fails(1, words);
    }
}

#[test]
fn a_shard_outside_the_folder_is_refused() {
    let index = "model.safetensors.index.json";
    let altered =
        Altered::of("qwen2-awq-odd").json(index, |index| index["weight_map"]["lm_head.weight"] = json!("../x"));
    ask(&altered.path).fails(1, &[index, "must lie beside"]);
}

#[test]
fn no_damage_to_a_header_or_a_config_causes_a_panic() {
    let mut random = Random::new(5);
    for round in 0..120 {
        let file = ["model.safetensors", "config.json"][round % 2];
        let altered = Altered::of("qwen3-awq").bytes(file, |bytes| {
            let digits: Vec<usize> = (0..bytes.len().min(5000)).filter(|&at| bytes[at].is_ascii_digit()).collect();
            bytes[digits[random.below(digits.len())]] = b"0123456789-e."[random.below(13)];
        });
        let outcome = ask(&altered.path).outcome();
        assert!(matches!(outcome.code, Some(0 | 1)), "round {round}: {}", outcome.stderr);
    }
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let cases = [
        ("/architectures/0", json!("MixtralForCausalLM"), "`MixtralForCausalLM`"),
        ("/rope_scaling", json!({"rope_type": "proportional"}), "`proportional`"),
        ("/quantization_config/bits", json!(3), "3-bit"),
    ];
    for (pointer, value, name) in cases {
        let altered = Altered::of("qwen2-awq").config(|config| *config.pointer_mut(pointer).unwrap() = value);
        ask(&altered.path).fails(1, &["config.json", name, "not supported"]);
    }
}

#[cfg(unix)]
#[test]
fn links_spaces_slashes_tildes_and_byte_order_marks_all_work() {
    let mut altered = Altered::of("qwen2-awq-odd");
    for file in [
        "config.json",
        "generation_config.json",
        "tokenizer_config.json",
        "tokenizer.json",
        "model.safetensors.index.json",
    ] {
        altered = altered.bytes(file, |bytes| {
            *bytes = format!("\u{FEFF}{}", str::from_utf8(bytes).unwrap().replace('\n', "\r\n")).into()
        });
    }
    let links = altered.home.path().join("links");
    std::fs::create_dir(&links).unwrap();
    for name in std::fs::read_dir(&altered.path).unwrap().map(|file| file.unwrap().file_name()) {
        std::os::unix::fs::symlink(Path::new("../my model").join(&name), links.join(name)).unwrap();
    }
    for path in [links.clone(), altered.path.join(""), "~/my model".into(), "~/links/".into()] {
        let command = ask(&path).env("HOME", altered.home.path());
        assert_eq!(command.json()["text"], PARIS, "{path:?}");
    }
    let _altered = altered.without("tokenizer.json");
    ask(links).fails(1, &["tokenizer.json", "link to a file that is gone"]);
}

#[test]
fn a_path_that_is_no_model_says_what_to_give() {
    ask("./no such folder").fails(1, &["no such folder", "owner/name"]);
    ask(checkpoint("qwen2-awq/config.json")).fails(1, &["is a file", "folder"]);
    ask(checkpoint("expected")).fails(1, &["has no config.json"]);
}

#[test]
fn what_does_not_fit_in_memory_is_refused_or_shortened_with_both_numbers() {
    let huge = Altered::of("qwen2-awq").config(|config| {
        config["intermediate_size"] = json!(1 << 20);
        config["hidden_size"] = json!(1 << 12);
        config["num_hidden_layers"] = json!(1024);
    });
    halfbyte("bench", &huge.path)
        .args(["--random-weights"])
        .fails(1, &["the model needs 69", "GB of memory", "is available"]);

    // 16 million positions of half a megabyte each.
    let long = Altered::of("qwen2-awq").config(|config| {
        config["max_position_embeddings"] = json!(1 << 24);
        config["num_hidden_layers"] = json!(256);
        config["head_dim"] = json!(256);
    });
    let bench =
        || halfbyte("bench", &long.path).args(["--random-weights", "--prompt-tokens=1", "--new-tokens=0", "--runs=1"]);
    assert!(bench().succeeds().stderr.contains("context shortened from 16777216 to "));
    let too_long = bench().args(["--session-len=16777216", "--cpu-kernels=portable"]);
    too_long.fails(1, &["16777216 tokens need 8796.09 GB", "there is room for"]);
}
