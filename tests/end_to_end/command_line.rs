//! The commands' flags, fields and exit codes, which scripts rely on.

use std::process::Stdio;

use halfbyte_test_kit::{
    Altered, Expected, FRANCE, Halfbyte, HostBackend, INT8_TOLERANCE, PARIS, checkpoint, halfbyte,
};
use serde_json::json;

fn tiny(command: &str) -> Halfbyte {
    halfbyte(command, checkpoint("qwen2-awq"))
}

#[test]
fn run_says_which_backend_and_kernels_it_uses() {
    for backend in HostBackend::all() {
        let outcome = tiny("run").args([FRANCE, "--json", "--max_tokens", "3"]).args(backend.flags()).succeeds();
        let answer: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
        let (name, family) = match backend {
            HostBackend::Reference => ("reference", "scalar"),
            HostBackend::Cpu(kernels) => ("cpu", kernels.name()),
        };
        assert_eq!((&answer["backend"], &answer["finish_reason"]), (&json!(name), &json!("length")));
        assert!(
            answer["kernels"].as_array().unwrap().iter().all(|kernel| kernel.as_str().unwrap().starts_with(family))
        );
        assert!(outcome.stderr.contains(&format!("backend: {name}")) && outcome.stderr.contains(family));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn the_default_threads_follow_the_cpu_allowance() {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap();
    let first = allowed.trim().split(['-', ',']).next().unwrap();
    let mut pinned = std::process::Command::new("taskset");
    pinned
        .args(["-c", first])
        .arg(halfbyte_test_kit::binary())
        .arg("run")
        .arg(checkpoint("qwen2-awq"))
        .args([FRANCE, "--backend=cpu"]);
    assert!(String::from_utf8(pinned.output().unwrap().stderr).unwrap().contains("cpu, 1 thread,"));
}

#[test]
fn bad_usage_exits_2_and_what_this_build_lacks_exits_1() {
    let cases: [(&str, &[&str], i32, &str); 16] = [
        ("run", &["hi", "--nonsense"], 2, "--nonsense"),
        ("run", &["hi", "--threads=0"], 2, "--threads"),
        ("run", &["hi", "--temperature", "-1"], 2, "temperature"),
        ("run", &["hi", "--top-p=NaN"], 2, "top_p"),
        ("run", &[], 2, "the prompt is empty"),
        ("eval", &[], 2, "--text"),
        ("eval", &["--ids=1,2"], 2, "--save-logits"),
        ("bench", &["--batch=0"], 2, "--batch"),
        ("bench", &["--top-p=2"], 2, "top_p"),
        ("bench", &["--prompt=hi", "--prompt-tokens=5"], 2, "--prompt-tokens"),
        ("bench", &["--prompt=hi", "--new-tokens=5000"], 1, "context holds 4096"),
        ("run", &["hi", "--backend=cuda"], 1, "cannot use CUDA: "),
        ("run", &["hi", "--tp=5"], 1, "--tp 5"),
        ("run", &["hi", "--image=a.png"], 1, "a.png"),
        ("run", &["hi", "--quantize=int8"], 1, "already AWQ"),
        ("bench", &["--prompt-tokens=5000"], 1, "context holds 4096"),
    ];
    for (command, flags, code, word) in cases {
        tiny(command).args(flags).fails(code, &[word]);
    }
}

#[test]
fn a_closed_pipe_ends_run_quietly() {
    let mut command = tiny("run").args([FRANCE, "--ignore-eos"]).into_command();
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    drop(child.stdout.take());
    assert!(child.wait().unwrap().success());
}

#[test]
fn rounding_at_load_keeps_a_dense_models_answers() {
    for name in ["qwen2-f16", "llama3-bf16", "qwen2-yarn-f32"] {
        assert!(Expected::of(name).worst_error(&checkpoint(name), &["--quantize=int8"]) <= INT8_TOLERANCE, "{name}");
        let answer = halfbyte("run", checkpoint(name)).args([FRANCE, "--quantize=int4"]).json();
        assert_eq!(answer["text"], PARIS);
        assert!(answer["kernels"].to_string().contains("linear int4"));
    }
}

#[test]
fn inspect_counts_the_bytes_that_the_file_holds_even_without_the_file() {
    let file = std::fs::read(checkpoint("qwen2-awq/model.safetensors")).unwrap();
    let tensor_bytes = file.len() as u64 - 8 - u64::from_le_bytes(*file.first_chunk().unwrap());
    let settings_only = Altered::of("qwen2-awq").without("model.safetensors");
    for folder in [checkpoint("qwen2-awq"), settings_only.path.clone()] {
        let found = halfbyte("inspect", folder).json();
        let fields = ["architecture", "quantization", "weight_bytes", "kv_bytes_per_token"].map(|name| &found[name]);
        // Keys and values, of 2 layers of 2 heads of 64, in f16.
        assert_eq!(json!(fields), json!(["Qwen2ForCausalLM", "awq", tensor_bytes, 2 * 2 * 2 * 64 * 2]));
    }
}

#[test]
fn bench_takes_a_real_prompt_and_sampling_as_run_does() {
    let model = Altered::of("qwen2-awq")
        .json("generation_config.json", |all| *all = json!({ "do_sample": true, "top_p": 0.5 }));
    let bench =
        |flags: &[&str]| halfbyte("bench", &model.path).args(["--new-tokens=40", "--runs=2"]).args(flags).json();
    let cases: [(&[&str], _); 4] = [
        (&["--prompt-tokens=4"], json!([0.0, 0, 1.0])),
        (&["--prompt-tokens=4", "--top-k=7"], json!([1.0, 7, 1.0])),
        (&["--prompt=Hi"], json!([1.0, 50, 0.5])),
        (&["--prompt=Hi", "--temperature=2", "--top-k=0"], json!([2.0, 0, 0.5])),
    ];
    for (flags, expected) in cases {
        let sampling = &bench(flags)["sampling"];
        assert_eq!(json!([sampling["temperature"], sampling["top_k"], sampling["top_p"]]), expected, "{flags:?}");
    }

    let found = bench(&["--prompt=Hi", "--batch=3", "--temperature=0", "--backend=cpu"]);
    let answer = halfbyte("run", &model.path).args(["Hi", "--max-tokens=1"]).json();
    assert_eq!(found["prompt_tokens"], answer["prompt_ids"].as_array().unwrap().len());
    // No end token stops an answer.
    assert_eq!([&found["head"]["screened"], &found["head"]["full"]], [2 * 3 * 41, 0]);
}

#[test]
fn bench_needs_only_a_config_for_random_weights() {
    let settings_only = Altered::of("qwen2-awq").without("model.safetensors").without("tokenizer.json");
    let flags = ["--random-weights", "--prompt-tokens=40", "--new-tokens=5", "--batch=3", "--runs=2"];
    let found = halfbyte("bench", &settings_only.path).args(flags).json();
    let mut fields = vec![
        "/prompt_tokens_per_s",
        "/decode_tokens_per_s",
        "/latency_ms/mean",
        "/latency_ms/p50",
        "/latency_ms/p95",
        "/bytes_per_token",
    ];
    if cfg!(target_os = "linux") {
        fields.push("/peak_rss_bytes");
    }
    for field in fields {
        assert!(found.pointer(field).unwrap().as_f64().unwrap() > 0.0, "{field}");
    }
}

#[test]
fn eval_scores_whole_windows_and_finds_a_model_equal_to_itself() {
    let folder = tempfile::tempdir().unwrap();
    let score = |text: &str, flags: &[&str]| {
        std::fs::write(folder.path().join("text"), text).unwrap();
        tiny("eval").args(["--window=16", "--text"]).args([folder.path().join("text")]).args(flags)
    };
    // Each digit and each line end is a token: 55 make three windows.
    let text = "0123456789\n".repeat(5);
    let itself = checkpoint("qwen2-awq");
    let plain = score(&text, &["--against", itself.to_str().unwrap()]).json();
    assert_eq!([&plain["tokens"], &plain["kl"], &plain["top1"]], [&json!(45), &json!(0.0), &json!(1.0)]);
    assert_eq!(
        score(&format!("\u{FEFF}{}", text.replace('\n', "\r\n")), &[]).json()["perplexity"],
        plain["perplexity"]
    );
    assert_eq!(score(&text, &["--windows=2"]).json()["tokens"], 30);
    score("", &[]).fails(1, &["text", "at least 2"]);
    score(&text, &["--against", checkpoint("llama3-bf16").to_str().unwrap()]).fails(1, &["another vocabulary"]);
}

#[test]
fn a_failed_eval_leaves_the_old_logits_and_no_partial_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("logits");
    std::fs::write(&file, "old").unwrap();
    tiny("eval").args(["--ids=1,512", "--save-logits"]).args([&file]).fails(1, &["512 is outside"]);
    assert_eq!(std::fs::read_to_string(file).unwrap(), "old");
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn doctor_passes_every_kernel_family_of_this_machine() {
    let report: serde_json::Value = serde_json::from_str(&halfbyte("doctor", "--json").succeeds().stdout).unwrap();
    assert_eq!(
        (&report["ok"], report["devices"].as_array().unwrap().len()),
        (&json!(true), HostBackend::cpu().count())
    );
}

#[test]
fn doctor_fails_if_the_one_backend_that_it_is_to_check_has_no_device() {
    let outcome = halfbyte("doctor", "--backend=cuda").outcome();
    assert_eq!(outcome.code, Some(1));
    assert!(outcome.stdout.starts_with("cuda is unavailable") && outcome.stderr.contains("nothing was checked"));
}
