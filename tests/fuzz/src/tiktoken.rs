//! `qwen.tiktoken`. Almost any change to a whole file breaks its ranks or loses a byte's token, so the input's first
//! byte says how much of the file the rest is.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use halfbyte_core::Result;

use crate::checkpoints;
use crate::tokenizer::{self, TEXT};

/// The lines that follow those of the 256 bytes.
const LATER_LINES: u8 = 0;
/// Those lines' tokens, not encoded, with a NUL between them.
pub const LATER_TOKENS: u8 = 1;
const WHOLE_FILE: u8 = 2;

pub fn run(input: &[u8]) -> Result<usize> {
    let file = match input {
        [LATER_LINES, rest @ ..] => [lines(Vec::new()).as_bytes(), rest].concat(),
        [LATER_TOKENS, rest @ ..] => lines(rest.split(|&byte| byte == 0).collect()).into(),
        [_, rest @ ..] | rest => rest.into(),
    };
    let tokenizer = tokenizer::open("QWenTokenizer", "qwen.tiktoken", &file)?;
    tokenizer::on_new_thread(|| {
        // Every byte has a token, so no vocabulary may change a text.
        let plain = TEXT.replace("<|im_end|>", "");
        assert_eq!(tokenizer.decode(&tokenizer.encode(&plain)?)?, plain);
        tokenizer::use_every_token(&tokenizer)
    })
}

pub fn seeds() -> Vec<Vec<u8>> {
    let file = String::from_utf8(checkpoints::read("qwen1-bf16/qwen.tiktoken")).unwrap();
    let first = Vec::from_iter(file.lines().take(256 + 24));
    let later = &first[256..];
    let tokens = later.iter().map(|line| BASE64_STANDARD.decode(line.split_once(' ').unwrap().0).unwrap());
    vec![
        [&[LATER_LINES], later.join("\n").as_bytes()].concat(),
        [vec![LATER_TOKENS], Vec::from_iter(tokens).join(&0)].concat(),
        [&[WHOLE_FILE], first.join("\n").as_bytes()].concat(),
    ]
}

/// A file of the 256 bytes, and then the `later` tokens.
fn lines(later: Vec<&[u8]>) -> String {
    let bytes = Vec::from_iter(0..=u8::MAX);
    let tokens = bytes.chunks(1).chain(later);
    tokens.enumerate().map(|(rank, token)| format!("{} {rank}\n", BASE64_STANDARD.encode(token))).collect()
}
