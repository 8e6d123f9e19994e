//! The part of the `tokenizers` crate's pipeline that is used.

use tokenizers::models::bpe::BPE;
use tokenizers::{DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl};

/// The pipeline as far as the model. Its last two stages stay empty: `PostProcessor` and `Decoder` do their work.
pub(super) type Encoder =
    TokenizerImpl<BPE, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;
