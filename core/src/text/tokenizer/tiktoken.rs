//! Qwen 1's `qwen.tiktoken`: each line is a token's bytes in base 64, and its rank. The special tokens are in its code.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Vocab};

use super::decoder::{Decoder, byte_of_character};
use super::encoder::Encoder;
use super::parts::Parts;
use super::{bpe, vocab_merges};
use crate::Result;
use crate::checkpoint::{Document, Documents};

const EXTRA_TOKENS: usize = 205;
/// Qwen-VL answers with these, so they are shown.
const GROUNDING: [&str; 6] = ["<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>"];
const IMAGE: [&str; 3] = ["<img>", "</img>", "<imgpad>"];

pub(super) fn read(file: &Document, documents: &Documents) -> Result<Parts> {
    let damaged = |cause: String| file.error(format!("is damaged: {cause}; download it again"));
    let mut alphabet = ['\0'; 256];
    for character in '\0'..'\u{200}' {
        if let Some(byte) = byte_of_character(character) {
            alphabet[usize::from(byte)] = character;
        }
    }
    let mut ranked = Vec::new();
    for (line, number) in file.text().lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty()) {
        let parsed = line
            .split_once(' ')
            .and_then(|(token, rank)| Some((BASE64_STANDARD.decode(token).ok()?, rank.parse::<u32>().ok()?)));
        let (bytes, rank) = parsed.ok_or_else(|| damaged(format!("line {number} is not a token and a rank")))?;
        ranked.push((String::from_iter(bytes.into_iter().map(|byte| alphabet[usize::from(byte)])), rank));
    }
    ranked.sort_by_key(|(_, rank)| *rank);
    let vocab = Vocab::from_iter(ranked.iter().cloned());
    let has_every_byte = alphabet.iter().all(|character| vocab.contains_key(&character.to_string()));
    let has_no_repeats = vocab.len() == ranked.len();
    let has_every_rank = ranked.iter().map(|(_, rank)| *rank as usize).eq(0..ranked.len());
    if !(has_every_byte && has_no_repeats && has_every_rank) {
        return Err(damaged("tokens or ranks are missing or repeated".into()));
    }

    let merges = bpe::implied_merges(ranked.iter().map(|(token, _)| token.as_str()), |token| vocab.contains_key(token))
        .map_err(damaged)?;
    let (model, highest_id) = bpe::build(BPE::builder().ignore_merges(true), vocab, merges).map_err(damaged)?;
    let mut encoder = Encoder::new(model);
    let config: Value = documents.get("config.json").map(Document::json).transpose()?.unwrap_or_default();
    vocab_merges::split_as_qwen2(&mut encoder)
        .and_then(|()| encoder.add_tokens(added_tokens(config["visual"].is_object())))
        .map_err(|cause| damaged(cause.to_string()))?;
    Ok(Parts { encoder, post_processor: None, decoder: Decoder::byte_level(), highest_id })
}

/// The tokens that follow the last rank, in the order of their ids.
fn added_tokens(has_vision: bool) -> Vec<AddedToken> {
    let token = |text: &str, special: bool| AddedToken::from(text, special).normalized(false);
    let mut tokens = Vec::from(["<|endoftext|>", "<|im_start|>", "<|im_end|>"].map(|text| token(text, true)));
    tokens.extend((0..EXTRA_TOKENS).map(|extra| token(&format!("<|extra_{extra}|>"), true)));
    if has_vision {
        tokens.extend(GROUNDING.map(|tag| token(tag, false)));
        tokens.extend(IMAGE.map(|tag| token(tag, true)));
    }
    tokens
}
