//! Finds the family that a config names.

use super::config::Config;
use super::{
    gemma3, granite_moe, internlm2, internvl, llama, mistral, phi3, qwen_vl, qwen2, qwen2_vl, qwen3, qwen3_5,
    qwen3_moe, smolvlm,
};
use crate::checkpoint::Fields;
use crate::{Error, Result};

/// How many supported architectures an error puts first.
const NEAREST: usize = 3;

struct Family {
    model_type: &'static str,
    class: &'static str,
    parse: fn(&Fields) -> Result<Config>,
}

const FAMILIES: [Family; 21] = [
    Family { model_type: "llama", class: "LlamaForCausalLM", parse: llama::parse },
    Family { model_type: "mistral", class: "MistralForCausalLM", parse: mistral::parse },
    // Qwen-VL goes by the same names.
    Family { model_type: "qwen", class: "QWenLMHeadModel", parse: qwen_vl::parse },
    Family { model_type: "qwen2", class: "Qwen2ForCausalLM", parse: qwen2::parse },
    Family { model_type: "qwen3", class: "Qwen3ForCausalLM", parse: qwen3::parse },
    Family { model_type: "qwen3_moe", class: "Qwen3MoeForCausalLM", parse: qwen3_moe::parse },
    Family { model_type: "qwen3_5", class: "Qwen3_5ForConditionalGeneration", parse: qwen3_5::parse },
    Family { model_type: "qwen3_5_text", class: "Qwen3_5ForCausalLM", parse: qwen3_5::parse },
    Family { model_type: "qwen3_5_moe", class: "Qwen3_5MoeForConditionalGeneration", parse: qwen3_5::parse_moe },
    Family { model_type: "qwen3_5_moe_text", class: "Qwen3_5MoeForCausalLM", parse: qwen3_5::parse_moe },
    Family { model_type: "gemma3", class: "Gemma3ForConditionalGeneration", parse: gemma3::parse },
    Family { model_type: "gemma3_text", class: "Gemma3ForCausalLM", parse: gemma3::parse },
    Family { model_type: "granitemoe", class: "GraniteMoeForCausalLM", parse: granite_moe::parse },
    Family { model_type: "phi3", class: "Phi3ForCausalLM", parse: phi3::parse },
    Family { model_type: "internlm2", class: "InternLM2ForCausalLM", parse: internlm2::parse },
    Family { model_type: "internvl_chat", class: "InternVLChatModel", parse: |fields| internvl::parse(fields, parse) },
    Family { model_type: "internvl", class: "InternVLForConditionalGeneration", parse: parse_internvl_hf },
    Family { model_type: "qwen2_vl", class: "Qwen2VLForConditionalGeneration", parse: qwen2_vl::parse },
    Family { model_type: "qwen2_5_vl", class: "Qwen2_5_VLForConditionalGeneration", parse: qwen2_vl::parse_windowed },
    Family { model_type: "qwen3_vl", class: "Qwen3VLForConditionalGeneration", parse: qwen2_vl::parse_deepstack },
    Family { model_type: "idefics3", class: "Idefics3ForConditionalGeneration", parse: smolvlm::parse },
];

pub fn parse(fields: &Fields) -> Result<Config> {
    // The class outranks `model_type`: a classifier shares its type with the language model but has another head.
    let class = fields.optional::<Vec<String>>("architectures")?.and_then(|classes| classes.into_iter().next());
    let name = class.or(fields.optional("model_type")?).ok_or_else(|| fields.missing("architectures"))?;
    let is_named = |family: &&Family| {
        // sentence-transformers saves the class that has no head.
        let base_class = family.class.replace("ForCausalLM", "Model");
        [family.model_type, family.class, &base_class].iter().any(|own| own.eq_ignore_ascii_case(&name))
    };
    let family = FAMILIES.iter().find(is_named).ok_or_else(|| unsupported(fields, &name))?;
    Ok(Config { architecture: family.class, ..(family.parse)(fields)? })
}

fn parse_internvl_hf(fields: &Fields) -> Result<Config> {
    internvl::parse_hf(fields, parse)
}

fn unsupported(fields: &Fields, name: &str) -> Error {
    // Most classes end alike, which says nothing of how near they are.
    let stem = |class: &str| class.split("For").next().unwrap_or_default().to_lowercase();
    let mut classes = FAMILIES.map(|family| family.class);
    classes.sort_by_cached_key(|class| (-1e6 * strsim::jaro_winkler(&stem(class), &stem(name))) as i32);
    let (nearest, others) = classes.split_at(NEAREST);
    let supported = format!("{}, which are the nearest, and {}", nearest.join(", "), others.join(", "));
    fields.unsupported(format_args!("architecture `{name}`"), &supported)
}
