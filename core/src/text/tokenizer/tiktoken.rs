//! Qwen 1's `qwen.tiktoken`: each line is a token's bytes in base 64, and its rank. The special tokens are in its code.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Vocab};

use super::decoder::byte_of_character;
use super::{Decoder, Encoder, Parts, bpe, vocab_merges};
use crate::Result;
use crate::checkpoint::{Document, Documents};

const EXTRAS: usize = 205;
/// Qwen-VL answers with these, so they are shown.
const GROUNDING: [&str; 6] = ["<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>"];
const IMAGE: [&str; 3] = ["<img>", "</img>", "<imgpad>"];

pub(super) fn read(file: &Document, documents: &Documents) -> Result<Parts> {
    let damaged = |cause: String| file.error(format!("is damaged: {cause}; download it again"));
    let mut alphabet = ['\0'; 256];
    ('\0'..'\u{200}').for_each(|character| {
        byte_of_character(character).into_iter().for_each(|byte| alphabet[usize::from(byte)] = character)
    });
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
    if !has_every_byte
        || vocab.len() != ranked.len()
        || !ranked.iter().map(|(_, rank)| *rank as usize).eq(0..ranked.len())
    {
        return Err(damaged("tokens or ranks are missing or repeated".into()));
    }

    let merges = bpe::implied_merges(ranked.iter().map(|(token, _)| token.as_str()), |token| vocab.contains_key(token));
    let (model, highest_id) = bpe::build(BPE::builder().ignore_merges(true), vocab, merges).map_err(damaged)?;
    let mut encoder = Encoder::new(model);
    let config: Value = documents.get("config.json").map(Document::json).transpose()?.unwrap_or_default();
    vocab_merges::split_as_qwen2(&mut encoder)
        .and_then(|()| encoder.add_tokens(added_tokens(config["visual"].is_object())))
        .map_err(|cause| damaged(cause.to_string()))?;
    Ok(Parts { encoder, frame: None, decoder: Decoder::byte_level(), highest_id })
}

/// In the order of their ids, which follow the last rank.
fn added_tokens(sees: bool) -> Vec<AddedToken> {
    let named = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"].map(String::from);
    let special = named.into_iter().chain((0..EXTRAS).map(|extra| format!("<|extra_{extra}|>")));
    let visual = GROUNDING.into_iter().chain(IMAGE).filter(|_| sees).map(|tag| (tag.to_owned(), IMAGE.contains(&tag)));
    special
        .map(|text| (text, true))
        .chain(visual)
        .map(|(text, special)| AddedToken::from(text, special).normalized(false))
        .collect()
}
