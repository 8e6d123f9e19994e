//! Reads `tokenizer.json` in one pass.
//!
//! The crate's own reader copies the vocabulary and merges through generic trees to learn their shape, and panics on
//! some damaged files. Here both go straight into the builder's types.

use std::fmt;

use serde::Deserialize;
use serde::de::{self, DeserializeOwned, Deserializer, SeqAccess, Visitor};
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper};

use super::bpe;
use super::decoder::Decoder;
use super::encoder::Encoder;
use super::parts::Parts;
use super::post_processor::PostProcessor;
use crate::Result;
use crate::checkpoint::Document;
use crate::text::settings::{self, Settings};

/// Saved truncation and padding are left out, so that a prompt is never cut or padded unasked.
#[derive(Deserialize)]
struct File {
    model: Model,
    #[serde(default)]
    added_tokens: Vec<Value>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(default)]
    decoder: Value,
}

/// Dropout is left out: it is for training, and would make the ids random.
#[derive(Deserialize)]
struct Model {
    #[serde(rename = "type")]
    _kind: Option<Kind>,
    vocab: Vocab,
    merges: Vec<Merge>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

#[derive(Deserialize)]
enum Kind {
    #[serde(rename = "BPE")]
    Bpe,
}

pub(super) fn read(document: &Document, settings: &Settings) -> Result<Parts> {
    let damaged = |cause: String| document.error(format!("is damaged: {cause}; download it again"));
    let mut file: File = match document.json() {
        Ok(file) => file,
        Err(error) => {
            refuse_other_model(document)?;
            return Err(error);
        }
    };
    let model = file.model;
    if [model.continuing_subword_prefix, model.end_of_word_suffix].iter().flatten().any(|mark| !mark.is_empty()) {
        return Err(unsupported(document, "BPE with word prefixes or suffixes"));
    }
    let mut options = BPE::builder()
        .fuse_unk(model.fuse_unk == Some(true))
        .byte_fallback(model.byte_fallback == Some(true))
        .ignore_merges(model.ignore_merges == Some(true));
    if let Some(unknown) = model.unk_token {
        options = options.unk_token(unknown);
    }
    let merges = model.merges.into_iter().map(|merge| merge.0).collect();
    let (model, highest_id) = bpe::build(options, model.vocab, merges).map_err(damaged)?;

    // transformers lets the settings overrule this flag, but only outside a `Sequence`.
    if file.pre_tokenizer["type"] == "ByteLevel" {
        file.pre_tokenizer["add_prefix_space"] = settings.add_prefix_space.into();
    }
    let mut encoder = Encoder::new(model);
    encoder
        .with_normalizer(stage::<NormalizerWrapper>(document, "normalizer", &file.normalizer)?)
        .map_err(|cause| damaged(cause.to_string()))?
        .with_pre_tokenizer(stage::<PreTokenizerWrapper>(document, "pre_tokenizer", &file.pre_tokenizer)?);
    let added = file.added_tokens.iter().map(|entry| settings::token(document, entry, false));
    encoder.add_tokens(added.collect::<Result<Vec<_>>>()?).map_err(|cause| damaged(cause.to_string()))?;

    let post_processor =
        PostProcessor::new(&steps(&file.post_processor), &encoder).map_err(|what| unsupported(document, &what))?;
    let decoder = Decoder::new(&steps(&file.decoder)).map_err(|what| unsupported(document, &what))?;
    Ok(Parts { encoder, post_processor: Some(post_processor), decoder, highest_id })
}

/// Runs only after a failure, to tell another kind of model from a damaged file.
fn refuse_other_model(document: &Document) -> Result<()> {
    match document.json::<Value>()?["model"]["type"].as_str() {
        Some(kind) if kind != "BPE" => Err(unsupported(document, &format!("a `{kind}` model"))),
        _ => Ok(()),
    }
}

fn unsupported(document: &Document, what: &str) -> crate::Error {
    document.error(format!(
        "has {what}, which halfbyte cannot use; if the file is intact, choose a model with a byte-level or \
         SentencePiece-style BPE tokenizer"
    ))
}

fn stage<T: DeserializeOwned>(document: &Document, name: &str, value: &Value) -> Result<Option<T>> {
    // No BPE language model uses these two, and the crate panics on bad values in them.
    let refused = |kind: &&str| matches!(*kind, "Precompiled" | "FixedLength");
    if let Some(kind) = steps(value).iter().filter_map(|step| step["type"].as_str()).find(refused) {
        return Err(unsupported(document, &format!("a `{kind}` {name}")));
    }
    Option::deserialize(value)
        .map_err(|cause| unsupported(document, &format!("a `{name}` that cannot be read ({cause})")))
}

/// The steps of a stage in order, with every `Sequence` opened.
fn steps(stage: &Value) -> Vec<&Value> {
    let lists = ["normalizers", "pretokenizers", "processors", "decoders"];
    let is_sequence = stage["type"] == "Sequence" || stage["type"].is_null();
    match lists.iter().find_map(|&list| stage[list].as_array()) {
        Some(inner) if is_sequence => inner.iter().flat_map(steps).collect(),
        _ if stage.is_null() => Vec::new(),
        _ => vec![stage],
    }
}

/// A merge in either spelling: `["a", "b"]`, or the older `"a b"`.
struct Merge((String, String));

impl<'de> Deserialize<'de> for Merge {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(MergeVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = Merge;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a merge of two tokens")
    }

    fn visit_str<E: de::Error>(self, line: &str) -> Result<Merge, E> {
        bpe::merge(line).map(Merge).ok_or_else(|| E::invalid_value(de::Unexpected::Str(line), &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, pair: A) -> Result<Merge, A::Error> {
        Deserialize::deserialize(de::value::SeqAccessDeserializer::new(pair)).map(Merge)
    }
}
