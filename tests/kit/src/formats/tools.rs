//! What each tool writes: its tensors, its settings, and where it puts those.

use safetensors::Dtype::{I8, I16, I32};
use serde_json::{Value, json};

use super::{Layer, Scheme};
use crate::Tensor;

/// One tool's way to save a model.
pub struct Tool {
    /// The tool, and its version or option where that matters.
    pub name: &'static str,
    /// Whether it has a scheme.
    pub allows: fn(Scheme) -> bool,
    /// A layer's tensors, by suffix.
    pub pack: fn(&Layer) -> Vec<(&'static str, Tensor)>,
    /// Its settings.
    pub settings: fn(Scheme) -> Value,
    /// Each file that holds them, and the field there, or `""` for the whole file.
    pub places: &'static [(&'static str, &'static str)],
}

impl Tool {
    /// One of [`TOOLS`].
    pub fn named(name: &str) -> &'static Self {
        TOOLS.iter().find(|tool| tool.name == name).unwrap()
    }
}

const CONFIG: (&str, &str) = ("config.json", "quantization_config");
const GPTQ_PLACES: &[(&str, &str)] = &[CONFIG, ("quantize_config.json", "")];
const AUTO_ROUND_PLACES: &[(&str, &str)] = &[CONFIG, ("quantization_config.json", "")];

const AUTO_AWQ: Tool = Tool {
    name: "AutoAWQ",
    allows: |scheme| scheme.bits == 4 && !scheme.has_act_order && has_even_groups(scheme),
    pack: Layer::awq_gemm,
    settings: |scheme| awq(scheme, json!({"version": "gemm"})),
    places: &[CONFIG],
};
const AUTO_GPTQ: Tool = Tool {
    name: "AutoGPTQ",
    allows: |_| true,
    pack: |layer| layer.gptq(I32, 1, false),
    settings: |scheme| gptq(scheme, json!({"static_groups": false, "is_marlin_format": false})),
    places: GPTQ_PLACES,
};
const AUTO_ROUND: Tool = Tool {
    name: "auto-round",
    allows: |scheme| !scheme.has_act_order,
    pack: |layer| layer.gptq(I32, 0, false),
    settings: |scheme| auto_round(scheme, json!({"packing_format": "auto_round"})),
    places: AUTO_ROUND_PLACES,
};
const LLM_COMPRESSOR: Tool = Tool {
    name: "llm-compressor",
    allows: has_even_groups,
    pack: |layer| layer.compressed(true, true),
    settings: |scheme| compressed(scheme, "pack-quantized"),
    places: &[CONFIG],
};

/// Every supported layout, under every label.
pub static TOOLS: [Tool; 19] = [
    AUTO_AWQ,
    Tool {
        name: "AutoAWQ 0.1",
        settings: |Scheme { group, is_symmetric, .. }| json!({"zero_point": !is_symmetric, "q_group_size": group, "w_bit": 4, "version": "GEMM"}),
        places: &[("quant_config.json", "")],
        ..AUTO_AWQ
    },
    Tool {
        name: "AutoAWQ, gemv",
        pack: Layer::awq_gemv,
        settings: |scheme| awq(scheme, json!({"version": "gemv"})),
        ..AUTO_AWQ
    },
    Tool {
        name: "GPTQModel, awq",
        settings: |scheme| awq(scheme, json!({"method": "awq", "format": "gemm", "checkpoint_format": "gemm"})),
        places: GPTQ_PLACES,
        ..AUTO_AWQ
    },
    AUTO_GPTQ,
    Tool {
        name: "AutoGPTQ 0.2",
        settings: |scheme| gptq(scheme, json!({"quant_method": null, "damp_percent": 0.01})),
        places: &[("quantize_config.json", "")],
        ..AUTO_GPTQ
    },
    Tool {
        name: "GPTQModel",
        pack: |layer| layer.gptq(I32, 1, true),
        settings: |scheme| gptqmodel(scheme, "gptq"),
        ..AUTO_GPTQ
    },
    Tool {
        name: "GPTQModel, gptq_v2",
        pack: |layer| layer.gptq(I32, 0, false),
        settings: |scheme| gptqmodel(scheme, "gptq_v2"),
        ..AUTO_GPTQ
    },
    Tool {
        name: "GPTQModel, int16",
        pack: |layer| layer.gptq(I16, 1, true),
        settings: |scheme| with(gptqmodel(scheme, "gptq"), json!({"pack_dtype": "int16"})),
        ..AUTO_GPTQ
    },
    Tool {
        name: "GPTQModel, int8",
        pack: |layer| layer.gptq(I8, 1, true),
        settings: |scheme| with(gptqmodel(scheme, "gptq"), json!({"pack_dtype": "int8"})),
        ..AUTO_GPTQ
    },
    Tool {
        name: "transformers 5, gptq_v2",
        pack: |layer| layer.gptq(I32, 0, false),
        settings: |scheme| {
            gptq(scheme, json!({"format": "gptq_v2", "checkpoint_format": "gptq_v2", "backend": "auto"}))
        },
        places: &[CONFIG],
        ..AUTO_GPTQ
    },
    AUTO_ROUND,
    Tool {
        name: "auto-round, auto_gptq",
        pack: |layer| layer.gptq(I32, 1, false).into_iter().filter(|(suffix, _)| *suffix != "g_idx").collect(),
        settings: |scheme| auto_round(scheme, json!({"packing_format": "auto_round:auto_gptq"})),
        ..AUTO_ROUND
    },
    Tool {
        name: "auto-round, auto_awq",
        settings: |scheme| auto_round(scheme, json!({"packing_format": "auto_round:auto_awq"})),
        places: AUTO_ROUND_PLACES,
        ..AUTO_AWQ
    },
    Tool {
        name: "auto-round 0.4",
        settings: |scheme| {
            auto_round(scheme, json!({"quant_method": "intel/auto-round", "backend": "auto_round:exllamav2"}))
        },
        ..AUTO_ROUND
    },
    LLM_COMPRESSOR,
    Tool { name: "compressed-tensors 0.9", pack: |layer| layer.compressed(true, false), ..LLM_COMPRESSOR },
    Tool {
        name: "compressed-tensors 0.5",
        pack: |layer| layer.compressed(true, false),
        places: &[("config.json", "compression_config")],
        ..LLM_COMPRESSOR
    },
    Tool {
        name: "llm-compressor, int-quantized",
        pack: |layer| layer.compressed(false, false),
        settings: |scheme| compressed(scheme, "int-quantized"),
        ..LLM_COMPRESSOR
    },
];

fn has_even_groups(scheme: Scheme) -> bool {
    128 % scheme.group == 0
}

fn with(mut settings: Value, more: Value) -> Value {
    settings.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    settings
}

fn awq(Scheme { group, is_symmetric, .. }: Scheme, more: Value) -> Value {
    with(json!({"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": !is_symmetric}), more)
}

fn gptq(Scheme { bits, group, is_symmetric, has_act_order }: Scheme, more: Value) -> Value {
    with(
        json!({"quant_method": "gptq", "bits": bits, "group_size": group, "sym": is_symmetric, "desc_act": has_act_order}),
        more,
    )
}

fn gptqmodel(scheme: Scheme, format: &str) -> Value {
    gptq(scheme, json!({"checkpoint_format": format, "lm_head": false, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}))
}

fn auto_round(Scheme { bits, group, is_symmetric, .. }: Scheme, more: Value) -> Value {
    with(
        json!({"quant_method": "auto-round", "bits": bits, "group_size": group, "sym": is_symmetric, "data_type": "int"}),
        more,
    )
}

fn compressed(Scheme { bits, group, is_symmetric, has_act_order }: Scheme, format: &str) -> Value {
    let weights = json!({
        "num_bits": bits, "type": "int", "symmetric": is_symmetric, "actorder": has_act_order.then_some("group"),
        "strategy": if group < 0 { "channel" } else { "group" }, "group_size": (group > 0).then_some(group),
    });
    json!({
        "quant_method": "compressed-tensors", "format": format, "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    })
}
