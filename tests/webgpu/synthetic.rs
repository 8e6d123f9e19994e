//! Models of any shape, with random weights that are the same on every backend.

use halfbyte::LoadOptions;
use halfbyte::internal::{Compiled, Fetch, Folder, Weights, Workload, compile_on};
use halfbyte_core::backend::Backend;
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn qwen2(layers: usize, [hidden, intermediate, vocabulary]: [usize; 3], [heads, kv_heads]: [usize; 2]) -> Value {
    json!({
        "model_type": "qwen2", "hidden_size": hidden, "intermediate_size": intermediate, "vocab_size": vocabulary,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": layers,
        "tie_word_embeddings": true, "max_position_embeddings": 32768, "torch_dtype": "float16",
        "quantization_config": { "quant_method": "awq", "group_size": 128 },
    })
}

fn folder(config: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

pub fn load(backend: impl Backend + 'static, config: &Value, workload: Workload) -> Compiled {
    try_load(backend, config, &LoadOptions::default(), workload).unwrap()
}

pub fn try_load(
    backend: impl Backend + 'static,
    config: &Value,
    options: &LoadOptions,
    workload: Workload,
) -> halfbyte::Result<Compiled> {
    let folder = Folder::open(folder(config).path(), Fetch::Settings, &mut |_| {}).unwrap();
    let workload = Workload { weights: Weights::Random, ..workload };
    compile_on(|| Ok((Box::new(backend), Vec::new())), &folder, options, workload)
}
