//! Loads the tiny checkpoints and the fixtures as model folders.

use std::fs;
use std::path::{Path, PathBuf};

use halfbyte_core::TokenId;
use halfbyte_core::checkpoint::Documents;
use halfbyte_core::text::FILES;
use serde_json::Value;

pub const CHECKPOINTS: [&str; 7] =
    ["llama3-bf16", "qwen2-awq", "qwen2-awq-odd", "qwen2-awq-overflow", "qwen2-f16", "qwen2-yarn-f32", "qwen3-awq"];

pub fn checkpoints() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/checkpoints")
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/text/fixtures")
}

fn json(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn checkpoint(name: &str) -> Documents {
    let mut documents = Documents::new(name);
    for file in FILES {
        if let Ok(bytes) = fs::read(checkpoints().join(name).join(file)) {
            documents.insert(file, bytes).unwrap();
        }
    }
    documents
}

/// The `texts` or `chats` that upstream computed for a checkpoint.
pub fn expected(name: &str, list: &str) -> Vec<Value> {
    let mut expected = json(checkpoints().join(format!("expected/{name}.json")));
    serde_json::from_value(expected[list].take()).unwrap()
}

pub fn cases(file: &str) -> Vec<Value> {
    serde_json::from_value(json(fixtures().join(file))).unwrap()
}

pub fn tokenizer_json(base: &str) -> Value {
    json(if base == "pieces" {
        fixtures().join("pieces.json")
    } else {
        checkpoints().join(base).join("tokenizer.json")
    })
}

/// The folder of a case: an optional `base` vocabulary, a `patch` to its `tokenizer.json`, and more `files`.
pub fn folder(case: &Value) -> Documents {
    let mut documents = Documents::new("model");
    match case["base"].as_str() {
        None => {}
        Some("vocab") => {
            for name in ["vocab.json", "merges.txt"] {
                documents.insert(name, fs::read(fixtures().join(name)).unwrap()).unwrap();
            }
        }
        Some(base) => {
            let mut file = tokenizer_json(base);
            for (key, value) in case["patch"].as_object().into_iter().flatten() {
                file[key] = value.clone();
            }
            documents.insert("tokenizer.json", file.to_string().into()).unwrap();
        }
    }
    for (name, content) in case["files"].as_object().into_iter().flatten() {
        assert!(FILES.contains(&name.as_str()), "{name} would never be loaded");
        documents.insert(name, content.as_str().map_or_else(|| content.to_string(), str::to_owned).into()).unwrap();
    }
    documents
}

pub fn ids(list: &Value) -> Vec<TokenId> {
    serde_json::from_value(list.clone()).unwrap()
}
