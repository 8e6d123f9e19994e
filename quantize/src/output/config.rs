//! The new `config.json`: the source's, with how the weights are quantized.

use std::collections::BTreeSet;

use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Tensor, read_documents};
use pollster::block_on;
use serde_json::{Map, Value, json};

use super::tensors::SavedTensor;
use crate::job::Job;
use crate::report::Version;
use crate::settings::Layout;
use crate::workdir::CONFIG;

const USUAL_HEAD: &str = "lm_head";

/// `dense_tensors` are the tensors outside the layers.
pub fn quantized_config(job: &Job, dense_tensors: &[&Tensor]) -> Result<Value> {
    let documents = block_on(read_documents(job.folder.source(), &[CONFIG]))?;
    let document = documents.get(CONFIG).ok_or_else(|| documents.error("has lost its config.json"))?;
    let mut config = Value::Object(document.json()?);
    let mut dense = dense_modules(job, dense_tensors)?;
    if job.version != Version::FIRST {
        dense.extend(moved_modules(job, &dense)?);
    }
    let quantization = match (job.layout(), job.settings.scheme.group()) {
        (Layout::AwqGemm, group) => awq(group, &dense),
        (_, group) => compressed_tensors(group, &dense),
    };
    for pointer in ["", "/llm_config"] {
        let Some(fields) = config.pointer_mut(pointer).and_then(Value::as_object_mut) else { continue };
        fields.insert("quantization_config".into(), quantization.clone());
        if job.folder.checkpoint.config.tied && !job.config().tied {
            fields.insert("tie_word_embeddings".into(), false.into());
        }
        // AWQ's kernels elsewhere take f16, but Gemma's activations overflow it.
        if job.layout() == Layout::AwqGemm && !job.config().has_post_norms {
            declare_f16(fields);
        }
    }
    Ok(config)
}

/// The linear modules that other runtimes must be told are not quantized.
fn dense_modules(job: &Job, outside_layers: &[&Tensor]) -> Result<Vec<String>> {
    let mut dense_tensors = outside_layers.to_vec();
    for layer in 0..job.config().layers.len() {
        let dense = SavedTensor::of_layer(job, layer)?.into_iter().filter(|tensor| !tensor.is_quantized);
        dense_tensors.extend(dense.map(|tensor| tensor.origin));
    }
    let embedding = &job.embedding()?.parts[0].name;
    let matrices = dense_tensors.iter().filter(|tensor| tensor.shape.len() == 2 && tensor.name != *embedding);
    let modules =
        matrices.filter_map(|tensor| tensor.name.strip_suffix(".weight")).filter(|&module| module != USUAL_HEAD);
    Ok([USUAL_HEAD].into_iter().chain(modules).map(String::from).collect())
}

/// transformers 5 moves a tower that was saved at the top under `model.`, and then looks for it in the list by that name.
fn moved_modules(job: &Job, dense: &[String]) -> Result<BTreeSet<String>> {
    let embedding = &job.embedding()?.parts[0].name;
    let roots = dense.iter().filter_map(|module| Some(module.split_once('.')?.0));
    let towers = roots.filter(|root| *root != "model" && !embedding.starts_with(root));
    let pattern = |root| match job.layout() {
        Layout::AwqGemm => format!("model.{root}"),
        Layout::PackedInt4 | Layout::Int8 => format!(r"re:model\.{root}\..*"),
    };
    Ok(towers.map(pattern).collect())
}

/// Sets `torch_dtype`, and corrects the other spellings of it that the config has.
fn declare_f16(fields: &mut Map<String, Value>) {
    fields.insert("torch_dtype".into(), "float16".into());
    let spellings =
        [("dtype", json!("float16")), ("fp16", json!(true)), ("bf16", json!(false)), ("fp32", json!(false))];
    for (name, value) in spellings {
        fields.entry(name).and_modify(|old| *old = value);
    }
}

fn awq(group: Option<usize>, dense: &[String]) -> Value {
    json!({
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": group,
        "zero_point": true,
        "modules_to_not_convert": (dense != [USUAL_HEAD]).then_some(dense),
    })
}

/// int4 in groups, or else int8.
fn compressed_tensors(group: Option<usize>, dense: &[String]) -> Value {
    let mut weights =
        json!({ "num_bits": 8, "type": "int", "symmetric": true, "strategy": "channel", "dynamic": false });
    if let Some(group) = group {
        weights["num_bits"] = 4.into();
        weights["strategy"] = "group".into();
        weights["group_size"] = group.into();
    }
    json!({
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": { "group_0": { "targets": ["Linear"], "weights": weights, "input_activations": null, "output_activations": null } },
        "ignore": dense,
    })
}
