//! The new `config.json`: the old one, and how the weights are now stored.

use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Tensor, read_documents};
use pollster::block_on;
use serde_json::{Map, Value, json};

use super::workdir::CONFIG;
use crate::conversion::Job;
use crate::settings::Scheme;

const USUAL_HEAD: &str = "lm_head";

/// `rest` are the tensors outside the layers, which stay dense.
pub fn config(job: &Job, rest: &[&Tensor]) -> Result<Value> {
    let documents = block_on(read_documents(job.folder.source(), &[CONFIG]))?;
    let mut config = Value::Object(
        documents.get(CONFIG).ok_or_else(|| documents.error("has lost its config.json"))?.json::<Map<_, _>>()?,
    );
    let embedding = &job.embedding()?.parts[0].name;
    let matrices = rest.iter().filter(|tensor| tensor.shape.len() == 2 && tensor.name != *embedding);
    let modules =
        matrices.filter_map(|tensor| tensor.name.strip_suffix(".weight")).filter(|&module| module != USUAL_HEAD);
    let dense = Vec::from_iter([USUAL_HEAD].into_iter().chain(modules));

    let (quantization, is_f16) = match job.settings.scheme {
        Scheme::Awq { group, .. } => (awq(group, &dense), true),
        Scheme::Int8 => (int8(&dense), false),
    };
    for place in ["", "/llm_config"] {
        let Some(fields) = config.pointer_mut(place).and_then(Value::as_object_mut) else { continue };
        fields.insert("quantization_config".into(), quantization.clone());
        if is_f16 {
            fields.insert("torch_dtype".into(), "float16".into());
            for (name, value) in
                [("dtype", json!("float16")), ("fp16", json!(true)), ("bf16", json!(false)), ("fp32", json!(false))]
            {
                fields.entry(name).and_modify(|old| *old = value);
            }
        }
    }
    Ok(config)
}

fn awq(group: Option<usize>, dense: &[&str]) -> Value {
    json!({
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": group,
        "zero_point": true,
        "modules_to_not_convert": (dense != [USUAL_HEAD]).then_some(dense),
    })
}

fn int8(dense: &[&str]) -> Value {
    let weights = json!({ "num_bits": 8, "type": "int", "symmetric": true, "strategy": "channel", "dynamic": false });
    json!({
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": { "group_0": { "targets": ["Linear"], "weights": weights, "input_activations": null, "output_activations": null } },
        "ignore": dense,
    })
}
