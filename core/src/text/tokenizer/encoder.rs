//! The part of the `tokenizers` crate's pipeline that is used.

use tokenizers::{DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl};

use super::bpe::Bpe;

/// The pipeline as far as the model. Its last two stages stay empty: `PostProcessor` and `Decoder` do their work.
pub(super) type Encoder =
    TokenizerImpl<Bpe, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;
