//! The text layer against results that transformers produced. `fixtures/generate.py` writes them.

mod folders;
mod pipeline;
mod stream;
mod template;
mod template_limits;
mod tokenizer;
