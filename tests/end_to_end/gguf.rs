//! GGUF files and Ollama's names are refused with what to use in their place. Hub repositories of GGUF are in
//! `tests/clients/test_hub_cache.py`.

use std::fs;
use std::path::Path;

use halfbyte_test_kit::{Altered, checkpoint, halfbyte};

const ADVICE: [&str; 3] = ["does not read GGUF", "--quantize int4", "`halfbyte quantize`"];
const ANY_MODEL: &str = "safetensors or AWQ copy";

#[track_caller]
fn assert_advises(model: impl AsRef<Path>, words: &[&str]) {
    halfbyte("run", model.as_ref()).args(["Hi"]).fails(1, &[&ADVICE, words].concat());
}

#[test]
fn every_command_says_what_to_use_in_place_of_gguf() {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("folder");
    let file = folder.join("model.Q4_K_M.gguf");
    fs::create_dir(&folder).unwrap();
    fs::write(&file, "GGUF").unwrap();
    let text = checkpoint("qwen2-awq/config.json");
    let output = home.path().join("output");
    let results = home.path().join("results.jsonl");
    let commands: [(&str, &[&str]); 9] = [
        ("run", &["Hi"]),
        ("chat", &[]),
        ("serve", &["--server-name=127.0.0.1", "--port=0"]),
        ("batch", &["-i", text.to_str().unwrap(), "-o", results.to_str().unwrap()]),
        ("pull", &[]),
        ("quantize", &["-o", output.to_str().unwrap()]),
        ("bench", &[]),
        ("eval", &["--text", text.to_str().unwrap()]),
        ("inspect", &[]),
    ];
    for (command, arguments) in commands {
        for model in [&file, &folder, Path::new("qwen2.5:0.5b")] {
            halfbyte(command, model).args(arguments).fails(1, &ADVICE);
        }
    }
    halfbyte("rm", "qwen2.5:0.5b").env("HF_HUB_CACHE", home.path()).fails(1, &ADVICE);
}

#[test]
fn gguf_is_known_by_its_name_in_any_case_or_by_its_first_bytes() {
    let home = tempfile::tempdir().unwrap();
    for (name, content) in [("MODEL.GGUF", ""), ("a@b.Gguf", ""), ("sha256-74701a8c", "GGUF\x03\0\0\0")] {
        fs::write(home.path().join(name), content).unwrap();
        assert_advises(home.path().join(name), &[name, ANY_MODEL]);
    }
    assert_advises(home.path(), &["has only GGUF weights"]);
    assert_advises("models/missing.gguf", &["no such folder or file", ANY_MODEL]);
}

#[test]
fn gguf_beside_what_a_command_reads_is_passed_over() {
    let both = Altered::of("qwen2-awq");
    fs::write(both.path.join("model.gguf"), "GGUF").unwrap();
    halfbyte("run", &both.path).args(["Hi", "--max-tokens=1"]).succeeds();
    let settings = both.without("model.safetensors");
    assert_eq!(halfbyte("inspect", &settings.path).json()["quantization"], "awq");
    assert_advises(&settings.path, &["has only GGUF weights"]);
}

#[test]
fn an_ollama_name_gets_its_hub_id_where_that_is_known() {
    for (name, substitute) in [
        ("llama3.2", "use meta-llama/Llama-3.2-3B-Instruct."),
        ("llama3.2:1b", "use meta-llama/Llama-3.2-1B-Instruct."),
        ("qwen2.5:0.5b", "use Qwen/Qwen2.5-0.5B-Instruct-AWQ."),
        ("Qwen2.5-Coder:14B-instruct-q4_K_M", "use Qwen/Qwen2.5-Coder-14B-Instruct-AWQ."),
        ("qwen3:latest", "use Qwen/Qwen3-8B-AWQ."),
        ("qwen3:0.6b", "use Qwen/Qwen3-0.6B."),
        ("qwen3:30b-a3b", ANY_MODEL),
        ("gemma3", ANY_MODEL),
        ("user/model:tag", ANY_MODEL),
        ("hf.co/owner/name:Q4_K_M", ANY_MODEL),
        ("https://huggingface.co/owner/name", "a hub id has no host"),
    ] {
        assert_advises(name, &[name, "no such folder", substitute]);
    }
}

#[test]
fn a_mistyped_path_is_only_told_that_it_does_not_exist() {
    for path in ["my-model", "qwen2-awq", "./llama3.2", "../llama3.2:1b", "/no/qwen3:8b", r"C:\models\qwen3", "C:qwen3"]
    {
        let stderr = halfbyte("run", path).args(["Hi"]).outcome().stderr;
        assert!(stderr.contains("no such folder") && !stderr.contains("GGUF"), "{stderr}");
    }
}
