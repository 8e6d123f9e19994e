//! Text to token ids and back.

mod added;
mod bpe;
mod decoder;
mod encoder;
mod parts;
mod post_processor;
mod sentencepiece;
mod tiktoken;
mod tokenizer_json;
mod vocab_merges;

pub(super) use self::decoder::DecodeState;
use self::decoder::Decoder;
use self::encoder::Encoder;
use self::parts::Parts;
use self::post_processor::PostProcessor;
use super::settings::{Class, Settings};
use crate::checkpoint::Documents;
use crate::{Error, Result, TokenId};

/// A model's tokenizer. It gives the same ids as transformers.
pub struct Tokenizer {
    encoder: Encoder,
    post_processor: PostProcessor,
    decoder: Decoder,
    vocabulary: usize,
    end_token: Option<TokenId>,
}

impl Tokenizer {
    /// Reads `tokenizer.json`, or else the files of the tokenizer's class, and the settings beside them.
    pub fn new(documents: &Documents) -> Result<Self> {
        let settings = Settings::new(documents)?;
        let Parts { mut encoder, post_processor, decoder, highest_id } = read_vocabulary(documents, &settings)?;
        added::register(&mut encoder, &settings).map_err(|cause| {
            documents.error(format!("has added tokens that cannot be used: {cause}; fix tokenizer_config.json"))
        })?;
        let added_ids = encoder.get_added_vocabulary().get_added_tokens_decoder().keys();
        let vocabulary = added_ids.copied().fold(highest_id, u32::max) as usize + 1;
        let post_processor = PostProcessor::choose(post_processor, &encoder, &settings, documents)?;
        let end_token = settings.end_token.and_then(|text| encoder.token_to_id(&text)).map(TokenId);
        Ok(Self { encoder, post_processor, decoder, vocabulary, end_token })
    }

    /// The ids of `text` with nothing added, as a rendered chat needs. Special tokens in the text are recognised.
    pub fn encode(&self, text: &str) -> Result<Vec<TokenId>> {
        match self.encoder.encode_fast(text, false) {
            Ok(encoding) => Ok(encoding.get_ids().iter().copied().map(TokenId).collect()),
            Err(cause) => Err(Error::Request(format!("the model's tokenizer cannot encode this text: {cause}"))),
        }
    }

    /// The ids of a prompt that no template wrote, with what the model expects around it, such as BOS. A text that
    /// starts with BOS does not get another.
    pub fn encode_raw_prompt(&self, text: &str) -> Result<Vec<TokenId>> {
        Ok(self.post_processor.wrap(&self.encode(text)?))
    }

    /// The text of `tokens`, without special tokens and ids that the vocabulary lacks.
    pub fn decode(&self, tokens: &[TokenId]) -> Result<String> {
        let mut decode_state = DecodeState::default();
        let mut text = String::new();
        for &token in tokens {
            self.decode_next(&mut decode_state, token, false, &mut text);
        }
        self.decode_end(&mut decode_state, &mut text);
        Ok(text)
    }

    /// One more than the highest id. A model's head may have more rows.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The tokenizer's `eos_token`. The model's configs may name more tokens that end a turn.
    pub fn end_token(&self) -> Option<TokenId> {
        self.end_token
    }

    /// The id of the token that is spelled exactly so in the vocabulary.
    pub fn token_id(&self, piece: &str) -> Option<TokenId> {
        self.encoder.token_to_id(piece).map(TokenId)
    }

    /// The bytes that a token adds in the middle of a text, and whether it is special. `None` for an unused id.
    pub fn token_bytes(&self, token: TokenId) -> Option<(Vec<u8>, bool)> {
        self.piece(token).map(|(piece, special)| (self.decoder.bytes(piece, false), special))
    }

    fn piece(&self, token: TokenId) -> Option<(String, bool)> {
        let added = self.encoder.get_added_vocabulary();
        let piece = match added.get_added_tokens_decoder().get(&token.0) {
            Some(added_token) => added_token.content.clone(),
            None => self.encoder.id_to_token(token.0)?,
        };
        let special = added.is_special_token(&piece);
        Some((piece, special))
    }

    /// Appends to `text` the characters that `token` completes.
    pub(super) fn decode_next(
        &self,
        decode_state: &mut DecodeState,
        token: TokenId,
        shows_special: bool,
        text: &mut String,
    ) {
        if let Some((piece, _)) = self.piece(token).filter(|(_, special)| shows_special || !special) {
            self.decoder.push(decode_state, piece, text);
        }
    }

    /// Appends to `text` what stands for an unfinished character.
    pub(super) fn decode_end(&self, decode_state: &mut DecodeState, text: &mut String) {
        self.decoder.flush(decode_state, text);
    }
}

/// Reads the best vocabulary file that the folder has for the tokenizer's class.
fn read_vocabulary(documents: &Documents, settings: &Settings) -> Result<Parts> {
    let json = documents.get("tokenizer.json");
    let prefers_sentencepiece = match settings.class {
        // Some of InternLM2's folders have a `tokenizer.json` that lacks the overridden pieces.
        Class::InternLm2 => true,
        Class::Llama => json.is_none(),
        _ => false,
    };
    if prefers_sentencepiece && let Some((path, bytes)) = documents.sentencepiece() {
        sentencepiece::read(&path, bytes, settings)
    } else if let Some(file) = json {
        tokenizer_json::read(file, settings)
    } else if settings.class == Class::Qwen1
        && let Some(file) = documents.get("qwen.tiktoken")
    {
        tiktoken::read(file, documents)
    } else {
        vocab_merges::read(documents, settings)
    }
}
