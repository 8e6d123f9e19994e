//! SentencePiece's `tokenizer.model`. The input is the whole file.

use halfbyte_core::Result;

use crate::{checkpoints, tokenizer};

/// The key of a piece: field 1, with a length.
const PIECE: u8 = 0x0A;

pub fn run(input: &[u8]) -> Result<usize> {
    let tokenizer = tokenizer::open("InternLM2Tokenizer", "tokenizer.model", input)?;
    tokenizer::on_new_thread(|| tokenizer::use_every_token(&tokenizer))
}

/// The checkpoint's model, with its first pieces and a sample of the others.
pub fn seeds() -> Vec<Vec<u8>> {
    let file = checkpoints::read("internlm2-awq/tokenizer.model");
    let mut pieces = Vec::new();
    let mut rest = &file[..];
    // A length below 128 takes one byte.
    while let [PIECE, length @ ..128, ..] = rest {
        pieces.extend(rest.split_off(..2 + usize::from(*length)));
    }
    let sample = |step: usize| {
        let kept = pieces[..3].iter().chain(pieces[3..].iter().rev().step_by(step));
        kept.chain([&rest]).copied().flatten().copied().collect()
    };
    [5, 23, 101].map(sample).into()
}
