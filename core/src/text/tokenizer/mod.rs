//! Text to token ids and back.

mod added;
mod bpe;
mod decoder;
mod encoder;
mod matcher;
mod merging;
mod normalizer;
mod parts;
mod pattern;
mod pipeline;
mod post_processor;
mod pre_tokenizer;
mod sentencepiece;
mod tiktoken;
mod tokenizer_json;
mod vocab_merges;

pub(super) use self::decoder::DecodeState;
use self::decoder::Decoder;
use self::encoder::Encoder;
use self::parts::Parts;
use self::pipeline::Pipeline;
use self::post_processor::PostProcessor;
use super::settings::{Class, Settings};
use crate::checkpoint::Documents;
use crate::{Error, Result, TokenId};

/// A model's tokenizer. It gives the same ids as transformers.
pub struct Tokenizer {
    encoder: Encoder,
    /// `None` if the encoder has a step that only the crate can run.
    pipeline: Option<Pipeline>,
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
        let pipeline = Pipeline::new(&encoder).map_err(|cause| {
            documents.error(format!("has a tokenizer that cannot be used: {cause}; download tokenizer.json again"))
        })?;
        Ok(Self { encoder, pipeline, post_processor, decoder, vocabulary, end_token })
    }

    /// The ids of `text` with nothing added, as a rendered chat needs. Special tokens in the text are recognised.
    pub fn encode(&self, text: &str) -> Result<Vec<TokenId>> {
        self.encode_until(text, usize::MAX)
    }

    /// Whether `text` has more than `limit` tokens. It is read only as far as the word that shows it.
    pub fn has_more_tokens(&self, text: &str, limit: usize) -> Result<bool> {
        Ok(self.encode_until(text, limit)?.len() > limit)
    }

    /// The ids of `text`, or more than `limit` of its first ones.
    fn encode_until(&self, text: &str, limit: usize) -> Result<Vec<TokenId>> {
        let ids = match &self.pipeline {
            Some(pipeline) => pipeline.encode(self.encoder.get_model(), text, limit),
            None => {
                self.encoder.encode_fast(text, false).map(|all| all.get_ids().iter().copied().map(TokenId).collect())
            }
        };
        ids.map_err(|cause| Error::Request(format!("the model's tokenizer cannot encode this text: {cause}")))
    }

    /// The ids of a prompt that no template wrote, with what the model expects around it, such as BOS. A text that
    /// starts with BOS does not get another.
    pub fn encode_raw_prompt(&self, text: &str) -> Result<Vec<TokenId>> {
        Ok(self.add_special_tokens(self.encode(text)?))
    }

    /// The second half of [`Self::encode_raw_prompt`].
    pub fn add_special_tokens(&self, tokens: Vec<TokenId>) -> Vec<TokenId> {
        self.post_processor.wrap(tokens)
    }

    /// The text of `tokens`, in which special tokens spell themselves.
    pub fn decode_with_special_tokens(&self, tokens: &[TokenId]) -> String {
        let mut decode_state = DecodeState::default();
        let mut text = String::new();
        for &token in tokens {
            self.decode_next(&mut decode_state, token, true, &mut text);
        }
        self.decode_end(&mut decode_state, &mut text);
        text
    }

    /// Whether `tokens` start and end with what [`Self::encode_raw_prompt`] puts around a text.
    pub fn is_whole_prompt(&self, tokens: &[TokenId]) -> bool {
        self.post_processor.is_around(tokens)
    }

    /// The text of `tokens`, without special tokens and ids that the vocabulary lacks.
    pub fn decode(&self, tokens: &[TokenId]) -> Result<String> {
        let mut decode_state = DecodeState::default();
        let mut text = self.decode_all(&mut decode_state, tokens);
        self.decode_end(&mut decode_state, &mut text);
        Ok(text)
    }

    /// The text of a prompt that a completion continues. An unfinished last character is left to the completion.
    pub fn decode_prompt(&self, tokens: &[TokenId]) -> String {
        self.decode_all(&mut DecodeState::default(), tokens)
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

    /// A token as the vocabulary spells it, and whether it is special. `None` for an unused id.
    pub fn piece(&self, token: TokenId) -> Option<(String, bool)> {
        let added = self.encoder.get_added_vocabulary();
        let piece = match added.get_added_tokens_decoder().get(&token.0) {
            Some(added_token) => added_token.content.clone(),
            None => self.encoder.id_to_token(token.0)?,
        };
        let special = added.is_special_token(&piece);
        Some((piece, special))
    }

    fn decode_all(&self, decode_state: &mut DecodeState, tokens: &[TokenId]) -> String {
        let mut text = String::new();
        for &token in tokens {
            self.decode_next(decode_state, token, false, &mut text);
        }
        text
    }

    /// The state that decoding `prompt` ends in. Only its two ends are read, as each of a request's choices needs this.
    pub(super) fn state_after(&self, prompt: &[TokenId]) -> DecodeState {
        const MAX_PENDING_BYTES: usize = 3;
        let mut decode_state = DecodeState::default();
        let mut rest = prompt;
        while !decode_state.is_past_start()
            && let Some(&first) = rest.split_off_first()
        {
            self.decode_all(&mut decode_state, &[first]);
        }
        let has_bytes = |token| self.token_bytes(token).is_some_and(|(bytes, special)| !special && !bytes.is_empty());
        if let Some(tail) = (0..rest.len()).rev().filter(|&at| has_bytes(rest[at])).nth(MAX_PENDING_BYTES - 1) {
            decode_state.skip();
            rest = &rest[tail..];
        }
        self.decode_all(&mut decode_state, rest);
        decode_state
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
