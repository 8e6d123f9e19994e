//! SentencePiece's `tokenizer.model`, if it is BPE. Field numbers and defaults are those of
//! `sentencepiece_model.proto`.

use std::collections::HashSet;

use prost::Message;
use serde_json::json;
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizers::{Prepend, Replace, Sequence};

use super::bpe;
use super::decoder::Decoder;
use super::encoder::Encoder;
use super::parts::Parts;
use crate::checkpoint::refuse_lfs_pointer;
use crate::text::settings::Settings;
use crate::{Error, Result};

const SPACE: &str = "▁";
const MODEL_TYPE_BPE: i32 = 2;
// The kinds of pieces.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    kind: Option<i32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3")]
    model_type: i32,
    #[prost(bool, tag = "24")]
    treat_whitespace_as_suffix: bool,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    remove_extra_whitespaces: Option<bool>,
}

pub(super) fn read(path: &str, bytes: &[u8], settings: &Settings) -> Result<Parts> {
    refuse_lfs_pointer(path, bytes)?;
    let damaged = |cause: String| Error::file(path, format!("is damaged: {cause}; download it again"));
    let Model { mut pieces, trainer, normalizer } = Model::decode(bytes).map_err(|cause| damaged(cause.to_string()))?;
    let rewrites_text = !normalizer.precompiled_charsmap.is_empty() || normalizer.remove_extra_whitespaces();
    if trainer.model_type != MODEL_TYPE_BPE || trainer.treat_whitespace_as_suffix || rewrites_text {
        return Err(Error::file(
            path,
            "is cut short, or is not BPE on unchanged text; copy it or tokenizer.json from the original model",
        ));
    }
    // InternLM2's chat tokens take the ids of placeholders.
    for (&id, text) in &settings.text_by_id {
        if let Some(piece) = pieces.get_mut(id as usize) {
            piece.text.clone_from(text);
        }
    }
    let vocab = Vocab::from_iter(pieces.iter().map(|piece| piece.text.clone()).zip(0..));
    if vocab.len() != pieces.len() {
        return Err(damaged("two pieces have the same text".into()));
    }

    let of_kind = |kind| pieces.iter().filter(move |piece| piece.kind() == kind);
    let mut ranked = Vec::from_iter(of_kind(NORMAL));
    ranked.sort_by(|one, other| other.score.total_cmp(&one.score));
    let normal = HashSet::<&str>::from_iter(ranked.iter().map(|piece| piece.text.as_str()));
    let merges = bpe::implied_merges(ranked.iter().map(|piece| piece.text.as_str()), |text| normal.contains(text))
        .map_err(damaged)?;
    let unknown = of_kind(UNKNOWN).next().ok_or_else(|| damaged("it has no piece for unknown text".into()))?;
    let options = BPE::builder().unk_token(unknown.text.clone()).fuse_unk(true).byte_fallback(trainer.byte_fallback);
    let (model, highest_id) = bpe::build(options, vocab, merges).map_err(damaged)?;

    let added = [CONTROL, USER_DEFINED].into_iter().flat_map(of_kind);
    let added = added
        .map(|piece| AddedToken::from(&piece.text, piece.kind() == CONTROL).normalized(piece.text.contains(SPACE)));
    let mut encoder = Encoder::new(model);
    let is_prefixed = normalizer.add_dummy_prefix();
    mark_spaces(&mut encoder, is_prefixed)
        .and_then(|()| encoder.add_tokens(Vec::from_iter(added)))
        .map_err(|cause| damaged(cause.to_string()))?;
    let steps = [
        json!({ "type": "Replace", "pattern": { "String": SPACE }, "content": " " }),
        json!({ "type": "ByteFallback" }),
        json!({ "type": "Fuse" }),
        json!({ "type": "Strip", "content": " ", "start": u8::from(is_prefixed), "stop": 0 }),
    ];
    Ok(Parts { encoder, post_processor: None, decoder: Decoder::new(&steps.each_ref()).map_err(damaged)?, highest_id })
}

fn mark_spaces(encoder: &mut Encoder, is_prefixed: bool) -> tokenizers::Result<()> {
    let prefix = is_prefixed.then(|| Prepend::new(SPACE.into()).into());
    let steps = prefix.into_iter().chain([Replace::new(" ", SPACE)?.into()]);
    encoder.with_normalizer(Some(Sequence::new(steps.collect()))).map(drop)
}
