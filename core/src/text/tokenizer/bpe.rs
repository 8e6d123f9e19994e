//! Builds the byte-pair model, after the checks that the crate leaves out.

use tokenizers::models::bpe::{BPE, BpeBuilder, Merges, Vocab};

/// Far above any real vocabulary, and low enough that no count of tokens overflows.
const ID_LIMIT: u32 = 1 << 24;

/// Returns the model and its highest id, or what is wrong with the lists.
pub(super) fn build(options: BpeBuilder, vocab: Vocab, merges: Merges) -> Result<(BPE, u32), String> {
    let highest_id = *vocab.values().max().ok_or("the vocabulary is empty")?;
    if highest_id >= ID_LIMIT {
        return Err(format!("token id {highest_id} is not below {ID_LIMIT}"));
    }
    // The builder joins each pair in a buffer as long as the longest token, and panics if it does not fit.
    let longest = vocab.keys().map(String::len).max().unwrap_or(0);
    if let Some((left, right)) = merges.iter().find(|(left, right)| left.len() + right.len() > longest) {
        return Err(format!("merging `{left}` and `{right}` gives a token that the vocabulary lacks"));
    }
    let model = options.vocab_and_merges(vocab, merges).build().map_err(|cause| cause.to_string())?;
    Ok((model, highest_id))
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
