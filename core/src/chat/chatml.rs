//! The template of a family that keeps its chat format in code.

use crate::Result;
use crate::checkpoint::Document;
use crate::models::ChatMl;

/// The tokens around a turn. Either of them ends an answer.
pub const TURN_TOKENS: [&str; 2] = ["<|im_start|>", "<|im_end|>"];

/// Builds the Jinja template. `adds_bos` says whether the tokenizer puts BOS before a prompt, which upstream leaves to
/// it.
pub fn template(ChatMl { separator, system, .. }: ChatMl, adds_bos: bool) -> Result<Document> {
    let [start, end] = TURN_TOKENS;
    let bos = if adds_bos { "{{ bos_token }}" } else { "" };
    let turn = |role: &str, content: &str| format!("{start}{role}\n{content}{end}{separator}");
    let template = [
        bos,
        "{% if messages[0].role != 'system' %}",
        &turn("system", system),
        "{% endif %}{% for message in messages %}",
        &turn("{{ message.role }}", "{{ message.content }}"),
        "{% endfor %}{% if add_generation_prompt %}",
        start,
        "assistant\n{% endif %}",
    ];
    Document::new("the family's own chat template", template.concat().into_bytes())
}
