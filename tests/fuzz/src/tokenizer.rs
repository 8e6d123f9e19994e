//! Opens a tokenizer from one vocabulary file, and uses it.

use halfbyte_core::checkpoint::Documents;
use halfbyte_core::text::Tokenizer;
use halfbyte_core::{Result, TokenId};

pub const TEXT: &str = "Hello,  world!\n\t1234 <s>naïve 你好 🙂<|im_end|> the end ";

/// The tokenizers crate keeps each tokenizer's cache of words until the thread ends, which would fill the heap.
pub fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

pub fn open(class: &str, name: &str, file: &[u8]) -> Result<Tokenizer> {
    let mut documents = Documents::new("model");
    documents.insert("tokenizer_config.json", format!(r#"{{"tokenizer_class": "{class}"}}"#).into())?;
    documents.insert(name, file.into())?;
    Tokenizer::new(&documents)
}

/// Decodes every token, then encodes and decodes [`TEXT`] followed by those tokens' text. Counts its tokens.
pub fn use_every_token(tokenizer: &Tokenizer) -> Result<usize> {
    let every_token = Vec::from_iter((0..=tokenizer.vocabulary() as u32).map(TokenId));
    for &token in &every_token {
        tokenizer.token_bytes(token);
    }
    let tokens = tokenizer.encode_raw_prompt(&format!("{TEXT}{}", tokenizer.decode(&every_token)?))?;
    assert!(tokens.iter().all(|token| token.index() < tokenizer.vocabulary()), "{tokens:?} leave the vocabulary");
    tokenizer.decode(&tokens)?;
    Ok(tokens.len())
}
