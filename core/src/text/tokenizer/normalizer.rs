//! The crate's normalizers, without the 16 bytes of offsets that it keeps for each byte.

use std::borrow::Cow;

use serde::Deserialize;
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{NormalizedString, Normalizer as _, NormalizerWrapper};
use unicode_normalization_alignments::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use super::pattern::Pattern;

/// The bytes that the crate normalizes at a time.
const CHUNK: usize = 4096;

pub(super) enum Normalizer {
    Nfc,
    Nfd,
    Nfkc,
    Nfkd,
    Prepend(String),
    Replace(Pattern, String),
    Strip {
        left: bool,
        right: bool,
    },
    /// One that treats each character on its own, so that the crate can run it on chunks.
    ByCharacter(NormalizerWrapper),
}

impl Normalizer {
    /// Appends the steps of `normalizer`. Returns false if only the crate can run one of them.
    pub fn add(steps: &mut Vec<Self>, normalizer: &NormalizerWrapper) -> tokenizers::Result<bool> {
        use NormalizerWrapper as Crate;
        let step = match normalizer {
            Crate::Sequence(inner) => {
                return inner.as_ref().iter().try_fold(true, |known, step| Ok(known && Self::add(steps, step)?));
            }
            Crate::NFC(_) => Self::Nfc,
            Crate::NFD(_) => Self::Nfd,
            Crate::NFKC(_) => Self::Nfkc,
            Crate::NFKD(_) => Self::Nfkd,
            Crate::Prepend(step) => Self::Prepend(step.prepend.clone()),
            Crate::Replace(step) => {
                // The crate shows the pattern only in JSON.
                let pattern = SplitPattern::deserialize(&serde_json::to_value(step)?["pattern"])?;
                Self::Replace(Pattern::new(&pattern)?, step.content.clone())
            }
            Crate::StripNormalizer(step) => Self::Strip { left: step.strip_left, right: step.strip_right },
            Crate::Lowercase(_) | Crate::Nmt(_) | Crate::StripAccents(_) | Crate::ByteLevel(_) => {
                Self::ByCharacter(normalizer.clone())
            }
            Crate::BertNormalizer(_) | Crate::Precompiled(_) => return Ok(false),
        };
        steps.push(step);
        Ok(true)
    }

    pub fn apply<'a>(&self, text: Cow<'a, str>) -> tokenizers::Result<Cow<'a, str>> {
        let mut new = String::new();
        let character = |(character, _shift): (char, isize)| character;
        match self {
            _ if text.is_empty() => {}
            Self::Nfc if text.is_ascii() || is_nfc_quick(text.chars()) == IsNormalized::Yes => return Ok(text),
            Self::Nfc => new.extend(text.nfc().map(character)),
            Self::Nfd => new.extend(text.nfd().map(character)),
            Self::Nfkc => new.extend(text.nfkc().map(character)),
            Self::Nfkd => new.extend(text.nfkd().map(character)),
            Self::Prepend(prefix) => new.extend([prefix, &*text]),
            Self::Replace(pattern, content) => pattern.scan(&text, &mut |range, is_match| {
                new.push_str(if is_match { content } else { &text[range] });
                Ok(())
            })?,
            Self::Strip { left, right } => {
                let rest = if *left { text.trim_start() } else { &text };
                new.push_str(if *right { rest.trim_end() } else { rest });
            }
            Self::ByCharacter(normalizer) => {
                let mut rest = &*text;
                while !rest.is_empty() {
                    let mut chunk = NormalizedString::from(&rest[..rest.floor_char_boundary(CHUNK)]);
                    rest = &rest[chunk.len()..];
                    normalizer.normalize(&mut chunk)?;
                    new.push_str(chunk.get());
                }
            }
        }
        Ok(new.into())
    }
}
