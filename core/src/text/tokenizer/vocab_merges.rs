//! Builds a tokenizer from `vocab.json` and `merges.txt`. The rest of the pipeline follows from the class's name.

use std::collections::HashSet;

use tokenizers::SplitDelimiterBehavior;
use tokenizers::models::bpe::{BPE, Merges};
use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};

use super::bpe;
use super::decoder::Decoder;
use super::encoder::Encoder;
use super::parts::Parts;
use crate::Result;
use crate::checkpoint::{Document, Documents};
use crate::text::settings::{Class, Settings};

/// How Qwen 2 divides text before merging.
const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub(super) fn read(documents: &Documents, settings: &Settings) -> Result<Parts> {
    let (vocab, merges) = files(documents, &settings.class)?;
    let (model, highest_id) = bpe::build(BPE::builder(), vocab.json()?, read_merges(merges, &settings.class)?)
        .map_err(|cause| {
            vocab.error(format!("is damaged or does not belong with merges.txt: {cause}; download both again"))
        })?;
    let mut encoder = Encoder::new(model);

    if settings.class == Class::Qwen2 {
        split_as_qwen2(&mut encoder).map_err(|cause| documents.error(cause))?;
    } else {
        encoder.with_pre_tokenizer(Some(ByteLevel::default().add_prefix_space(settings.add_prefix_space)));
    }
    Ok(Parts { encoder, post_processor: None, decoder: Decoder::byte_level(), highest_id })
}

fn files<'a>(documents: &'a Documents, class: &Class) -> Result<(&'a Document, &'a Document)> {
    let problem = match (class, documents.get("vocab.json").zip(documents.get("merges.txt"))) {
        (Class::Gpt2 | Class::Qwen2, Some(files)) => return Ok(files),
        (Class::Llama, _) => "its `LlamaTokenizer` has no tokenizer.model either".to_owned(),
        (Class::InternLm2, _) => "its `InternLM2Tokenizer` has no tokenizer.model either".to_owned(),
        (Class::Qwen1, _) => "its `QWenTokenizer` has no qwen.tiktoken either".to_owned(),
        (Class::Other(name), _) => format!("its `{name}` cannot be built from other files"),
        (Class::Unstated, Some(_)) => "no `tokenizer_class` in tokenizer_config.json says how to use vocab.json".into(),
        (_, None) => "it lacks vocab.json or merges.txt too".to_owned(),
    };
    Err(documents.error(format!("has no tokenizer.json, and {problem}; copy tokenizer.json from the original model")))
}

fn read_merges(file: &Document, class: &Class) -> Result<Merges> {
    let mut text = file.text();
    let mut has_header = text.starts_with("#version:");
    // GPT2Tokenizer drops the first line whatever it holds, and a last line that has no line end.
    if *class == Class::Gpt2 {
        has_header = true;
        text = &text[..text.rfind('\n').unwrap_or(0)];
    }
    // A repeated merge keeps its first rank in transformers, but would take its last in the crate.
    let mut seen = HashSet::new();
    let mut merges = Merges::new();
    for (line, number) in text.lines().map(str::trim).zip(1usize..).skip(has_header.into()) {
        if line.is_empty() || !seen.insert(line) {
            continue;
        }
        let malformed = || file.error(format!("line {number} is not two tokens; download it again"));
        merges.push(bpe::merge(line).ok_or_else(malformed)?);
    }
    Ok(merges)
}

pub(super) fn split_as_qwen2(encoder: &mut Encoder) -> tokenizers::Result<()> {
    let words = Split::new(SplitPattern::Regex(QWEN2_WORDS.into()), SplitDelimiterBehavior::Isolated, false)?;
    let bytes = ByteLevel::default().add_prefix_space(false).use_regex(false);
    encoder.with_normalizer(Some(NFC))?.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), bytes.into()])));
    Ok(())
}
