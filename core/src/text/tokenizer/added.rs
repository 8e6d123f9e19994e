//! Adds the tokens that only the settings list.

use tokenizers::AddedToken;

use super::encoder::Encoder;
use crate::text::settings::Settings;

/// As in transformers, a new token takes the next free id, whatever number the settings give it, and a token with a
/// role is special even where its entry says otherwise.
pub(super) fn register(encoder: &mut Encoder, settings: &Settings) -> tokenizers::Result<()> {
    let vocabulary = encoder.get_added_vocabulary();
    let known = |text: &str| vocabulary.get_added_tokens_decoder().get(vocabulary.get_vocab().get(text)?);
    let named = || settings.roles.iter().map(|(_, token)| token);
    let is_special = |text: &str| named().chain(&settings.additional).any(|token| token.content == text);

    let changed = settings.added.iter().filter(|&token| known(&token.content) != Some(token));
    let mut tokens: Vec<AddedToken> =
        changed.map(|token| token.clone().special(token.special || is_special(&token.content))).collect();
    let unnamed = settings.additional.iter().filter(|token| known(&token.content).is_none());
    for token in named().chain(unnamed) {
        let current = known(&token.content);
        let is_already_special = current.is_some_and(|token| token.special);
        let is_listed = tokens.iter().any(|listed| listed.content == token.content);
        if !is_already_special && !is_listed {
            tokens.push(current.unwrap_or(token).clone().special(true));
        }
    }
    // Even an empty list would rebuild the matcher.
    if !tokens.is_empty() {
        encoder.add_tokens(tokens)?;
    }
    Ok(())
}
