//! Finds the family that a config names.

use super::config::Config;
use super::{internlm2, internvl, llama, mistral, qwen_vl, qwen2, qwen3};
use crate::Result;
use crate::checkpoint::Fields;

struct Family {
    model_type: &'static str,
    class: &'static str,
    parse: fn(&Fields) -> Result<Config>,
}

const FAMILIES: [Family; 7] = [
    Family { model_type: "llama", class: "LlamaForCausalLM", parse: llama::parse },
    Family { model_type: "mistral", class: "MistralForCausalLM", parse: mistral::parse },
    // Qwen-VL goes by the same names.
    Family { model_type: "qwen", class: "QWenLMHeadModel", parse: qwen_vl::parse },
    Family { model_type: "qwen2", class: "Qwen2ForCausalLM", parse: qwen2::parse },
    Family { model_type: "qwen3", class: "Qwen3ForCausalLM", parse: qwen3::parse },
    Family { model_type: "internlm2", class: "InternLM2ForCausalLM", parse: internlm2::parse },
    Family { model_type: "internvl_chat", class: "InternVLChatModel", parse: |fields| internvl::parse(fields, parse) },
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
    let family = FAMILIES.iter().find(is_named).ok_or_else(|| {
        fields.unsupported(format_args!("architecture `{name}`"), &FAMILIES.map(|family| family.class).join(", "))
    })?;
    Ok(Config { architecture: family.class, ..(family.parse)(fields)? })
}
