//! The byte-pair model.
//!
//! It gives the ids of the crate's `BPE`. That one takes over 100 bytes for each character of a word, and keeps a cache
//! of up to 80 MB on every thread.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ahash::AHashMap;
use tokenizers::models::bpe::{BPE, BpeBuilder, BpeTrainer, Merges, Vocab};
use tokenizers::{Model, Token};

use super::merging::{Merge, MergeTable, Merger};
use crate::TokenId;

/// Far above any real vocabulary, and low enough that no count of tokens overflows.
const ID_LIMIT: u32 = 1 << 24;

pub(super) struct Bpe {
    vocab: Vocab,
    pieces: AHashMap<u32, String>,
    merges: MergeTable,
    /// With byte fallback, the token of each byte.
    byte_tokens: [Option<u32>; 256],
    /// The crate's model with no vocabulary.
    options: BPE,
}

/// Returns the model and its highest id, or what is wrong with the lists.
pub(super) fn build(options: BpeBuilder, vocab: Vocab, merges: Merges) -> Result<(Bpe, u32), String> {
    let highest_id = *vocab.values().max().ok_or("the vocabulary is empty")?;
    if highest_id >= ID_LIMIT {
        return Err(format!("token id {highest_id} is not below {ID_LIMIT}"));
    }
    let mut table = MergeTable::with_capacity(merges.len());
    let mut joined = String::new();
    for ((left, right), rank) in merges.into_iter().zip(0..) {
        joined.clone_from(&left);
        joined.push_str(&right);
        let [Some(&first), Some(&second), Some(&id)] = [&left, &right, &joined].map(|piece| vocab.get(piece)) else {
            return Err(format!("merging `{left}` and `{right}` needs a token that the vocabulary lacks"));
        };
        table.insert((first, second), Merge { rank, id });
    }
    let options = options.build().map_err(|cause| cause.to_string())?;
    let byte_token = |byte| vocab.get(&format!("<0x{byte:02X}>")).copied().filter(|_| options.byte_fallback);
    let byte_tokens = std::array::from_fn(byte_token);
    let pieces = vocab.iter().map(|(piece, &id)| (id, piece.clone())).collect();
    Ok((Bpe { vocab, pieces, merges: table, byte_tokens, options }, highest_id))
}

impl Bpe {
    /// Appends the ids of one word.
    pub fn encode(&self, word: &str, merger: &mut Merger, ids: &mut Vec<TokenId>) -> tokenizers::Result<()> {
        if self.options.ignore_merges
            && let Some(&id) = self.vocab.get(word)
        {
            ids.push(TokenId(id));
            return Ok(());
        }
        while !self.try_encode(word, merger, ids)? {
            merger.widen();
        }
        Ok(())
    }

    /// Returns false, and leaves `ids` as they were, if the merger's window is too narrow for the word.
    fn try_encode(&self, word: &str, merger: &mut Merger, ids: &mut Vec<TokenId>) -> tokenizers::Result<bool> {
        let mut merging = merger.start(&self.merges, ids);
        // As upstream, an unknown token waits for the next known character, and byte tokens may pass it.
        let mut unknown = None;
        for character in word.split_inclusive(|_| true) {
            let bytes = character.bytes().map(|byte| self.byte_tokens[usize::from(byte)]);
            if let Some(&id) = self.vocab.get(character) {
                merging.extend(unknown.take().into_iter().chain([id]));
            } else if bytes.clone().all(|token| token.is_some()) {
                merging.extend(bytes.flatten());
            } else if let Some(name) = &self.options.unk_token {
                let id = self.vocab.get(name).ok_or_else(|| format!("its vocabulary lacks `{name}`"))?;
                merging.extend(unknown.replace(*id).filter(|_| !self.options.fuse_unk));
            }
        }
        merging.extend(unknown);
        Ok(merging.finish())
    }
}

/// The crate numbers added tokens through this trait, and runs its own pipeline on it.
impl Model for Bpe {
    type Trainer = BpeTrainer;

    /// Only the ids of the tokens are filled in.
    fn tokenize(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let mut ids = Vec::new();
        self.encode(word, &mut Merger::default(), &mut ids)?;
        Ok(ids.into_iter().map(|id| Token::new(id.0, String::new(), (0, 0))).collect())
    }

    fn token_to_id(&self, piece: &str) -> Option<u32> {
        self.vocab.get(piece).copied()
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.pieces.get(&id).cloned()
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        self.vocab.clone().into_iter().collect()
    }

    fn get_vocab_size(&self) -> usize {
        self.vocab.len()
    }

    fn save(&self, _: &Path, _: Option<&str>) -> tokenizers::Result<Vec<PathBuf>> {
        Err("halfbyte's core writes no files".into())
    }

    fn get_trainer(&self) -> BpeTrainer {
        BpeTrainer::default()
    }
}

/// Splits a merge written as `left right`.
pub(super) fn merge(line: &str) -> Option<(String, String)> {
    let (left, right) = line.split_once(' ').filter(|(_, right)| !right.contains(' '))?;
    Some((left.to_owned(), right.to_owned()))
}

/// The merges of a vocabulary that lists none: every way to make each of the `ranked` tokens from two others.
pub(super) fn implied_merges<'a>(
    ranked: impl Iterator<Item = &'a str> + Clone,
    is_token: impl Fn(&str) -> bool,
) -> Result<Merges, String> {
    // Trying every cut costs the square of a token's length. Real tokens stay far below this.
    const MAX_TOKEN_BYTES: usize = 1024;
    // The bytes of all cuts are hashed, and may all be kept. A million tokens of 16 bytes would fit.
    const MAX_CUT_BYTES: u64 = 1 << 28;
    let tokens = ranked.filter(|token| token.len() <= MAX_TOKEN_BYTES);
    let cut_bytes: u64 = tokens.clone().map(|token| (token.chars().count() * token.len()) as u64).sum();
    if cut_bytes > MAX_CUT_BYTES {
        return Err("it has far more long tokens than any real vocabulary".into());
    }
    let cuts = tokens.flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    let merges = cuts.filter(|(left, right)| is_token(left) && is_token(right));
    Ok(merges.map(|(left, right)| (left.into(), right.into())).collect())
}
