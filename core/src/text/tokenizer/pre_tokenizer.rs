//! The crate's pre-tokenizers, as steps that pass on one word at a time.

use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::{PreTokenizerWrapper, SplitDelimiterBehavior as Behavior};
use unicode_categories::UnicodeCategories;

use super::decoder::character_of_byte;
use super::pattern::Pattern;

/// How GPT-2 divides text before merging.
const GPT2_WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const WORDS_AND_SIGNS: &str = r"\w+|[^\w\s]+";

pub(super) enum PreTokenizer {
    Split {
        pattern: Pattern,
        behavior: Behavior,
        invert: bool,
    },
    /// Writes spaces as `mark`, and by `scheme` puts one before a text that starts with none.
    Mark {
        mark: char,
        scheme: PrependScheme,
    },
    /// Writes each byte in GPT-2's alphabet.
    Bytes,
}

impl PreTokenizer {
    /// Appends the steps of `pre_tokenizer`. Returns false if only the crate can run one of them.
    pub fn add(steps: &mut Vec<Self>, pre_tokenizer: &PreTokenizerWrapper) -> tokenizers::Result<bool> {
        use PreTokenizerWrapper as Crate;
        let split = |pattern, behavior| Self::Split { pattern, behavior, invert: false };
        match pre_tokenizer {
            Crate::Sequence(inner) => {
                return inner.as_ref().iter().try_fold(true, |known, step| Ok(known && Self::add(steps, step)?));
            }
            Crate::ByteLevel(step) => {
                if step.add_prefix_space {
                    steps.push(Self::Mark { mark: ' ', scheme: PrependScheme::Always });
                }
                if step.use_regex {
                    steps.push(split(Pattern::regex(GPT2_WORDS)?, Behavior::Isolated));
                }
                steps.push(Self::Bytes);
            }
            Crate::Metaspace(step) => {
                let mark = step.get_replacement();
                steps.push(Self::Mark { mark, scheme: step.prepend_scheme });
                if step.split {
                    steps.push(split(Pattern::Character(mark), Behavior::MergedWithNext));
                }
            }
            Crate::Split(step) => {
                let pattern = Pattern::new(&step.pattern)?;
                steps.push(Self::Split { pattern, behavior: step.behavior, invert: step.invert });
            }
            Crate::Digits(step) => {
                let behavior = if step.individual_digits { Behavior::Isolated } else { Behavior::Contiguous };
                steps.push(split(Pattern::Class(char::is_numeric), behavior));
            }
            Crate::Punctuation(step) => {
                let is_punctuation = |character: char| character.is_ascii_punctuation() || character.is_punctuation();
                steps.push(split(Pattern::Class(is_punctuation), step.behavior));
            }
            Crate::Delimiter(step) => steps.push(split(Pattern::Character(step.delimiter), Behavior::Removed)),
            Crate::WhitespaceSplit(_) => steps.push(split(Pattern::Class(char::is_whitespace), Behavior::Removed)),
            Crate::Whitespace(_) => {
                let pattern = Pattern::regex(WORDS_AND_SIGNS)?;
                steps.push(Self::Split { pattern, behavior: Behavior::Removed, invert: true });
            }
            Crate::BertPreTokenizer(_) | Crate::UnicodeScripts(_) | Crate::FixedLength(_) => return Ok(false),
        }
        Ok(true)
    }
}

/// Gives `take` the words that `steps` make of `text`. `is_first` says whether it starts the whole text.
pub(super) fn words(
    steps: &[PreTokenizer],
    text: &str,
    is_first: bool,
    take: &mut dyn FnMut(&str) -> tokenizers::Result<()>,
) -> tokenizers::Result<()> {
    match steps {
        _ if text.is_empty() => Ok(()),
        [] => take(text),
        [PreTokenizer::Bytes, later @ ..] => {
            words(later, &String::from_iter(text.bytes().map(character_of_byte)), is_first, take)
        }
        [PreTokenizer::Mark { mark, scheme }, later @ ..] => {
            let prepends = *scheme == PrependScheme::Always || (*scheme == PrependScheme::First && is_first);
            let prefix = (prepends && !text.starts_with([' ', *mark])).then_some(*mark);
            let marked = text.chars().map(|character| if character == ' ' { *mark } else { character });
            words(later, &String::from_iter(prefix.into_iter().chain(marked)), is_first, take)
        }
        [PreTokenizer::Split { pattern, behavior, invert }, later @ ..] => {
            let mut pass_on =
                |word: std::ops::Range<usize>| words(later, &text[word.clone()], is_first && word.start == 0, take);
            let mut word = 0..0;
            let mut after_delimiter = false;
            pattern.scan(text, &mut |part, is_match| {
                let is_delimiter = is_match != *invert;
                if !joins(*behavior, after_delimiter, is_delimiter) {
                    pass_on(word.clone())?;
                    word.start = if *behavior == Behavior::Removed && is_delimiter { part.end } else { part.start };
                }
                word.end = part.end;
                after_delimiter = is_delimiter;
                Ok(())
            })?;
            pass_on(word)
        }
    }
}

/// Whether a part of the text belongs to the same word as the part before it.
fn joins(behavior: Behavior, after_delimiter: bool, is_delimiter: bool) -> bool {
    match behavior {
        Behavior::Isolated | Behavior::Removed => false,
        Behavior::Contiguous => is_delimiter == after_delimiter,
        Behavior::MergedWithPrevious => is_delimiter && !after_delimiter,
        Behavior::MergedWithNext => after_delimiter && !is_delimiter,
    }
}
