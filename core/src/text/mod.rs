//! Text in and out: tokenizers, chat templates and streamed decoding.

mod newlines;
mod offsets;
mod settings;
mod stop;
mod stream;
mod template;
mod tokenizer;

pub use newlines::with_plain_newlines;
pub use offsets::TextOffsets;
pub use stream::TextStream;
pub use template::{Chat, ChatTemplate};
pub use tokenizer::Tokenizer;

/// Every file that this module may read. The caller loads those that a folder has.
pub const FILES: &[&str] = &[
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "merges.txt",
    "qwen.tiktoken",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
];
