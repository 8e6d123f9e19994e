//! The text side of a model: messages become an engine's requests, and its events become answers.

mod answer;
mod options;

pub use answer::Answer;
pub use options::GenerateOptions;

use std::sync::Arc;

use crate::checkpoint::{Checkpoint, Documents};
use crate::engine::{Request, Sampling};
use crate::load::Summary;
use crate::sampling::TokenMask;
use crate::text::{Chat, ChatTemplate, TextStream, Tokenizer};
use crate::{Error, Result, TokenId};

/// All that stands between a caller's text and a model's engine.
pub struct Prompter {
    tokenizer: Arc<Tokenizer>,
    /// A template that is broken only matters to those who chat.
    template: Result<Option<ChatTemplate>>,
    sampling: Sampling,
    end_tokens: Vec<TokenId>,
    /// Present if the head has rows that no token has.
    real_tokens: Option<TokenMask>,
}

impl Prompter {
    /// `documents` are the folder's [`crate::text::FILES`].
    pub fn new(documents: &Documents, checkpoint: &Checkpoint) -> Result<Self> {
        let (tokenizer, defaults) = (Tokenizer::new(documents)?, &checkpoint.generation);
        let padded_head = tokenizer.vocabulary() < checkpoint.config.vocabulary;
        Ok(Self {
            template: ChatTemplate::new(documents),
            sampling: defaults.sampling,
            end_tokens: defaults.end_tokens.iter().copied().chain(tokenizer.end_token()).collect(),
            real_tokens: padded_head.then(|| (0..tokenizer.vocabulary() as u32).map(TokenId).collect()),
            tokenizer: Arc::new(tokenizer),
        })
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Whether the model has a chat template.
    pub fn can_chat(&self) -> bool {
        !matches!(self.template, Ok(None))
    }

    /// The tokens that end an answer.
    pub fn end_tokens(&self) -> &[TokenId] {
        &self.end_tokens
    }

    /// A conversation in the model's chat format, ready for the assistant's turn.
    pub fn chat_prompt(&self, chat: &Chat) -> Result<Vec<TokenId>> {
        self.tokenizer.encode(&self.render(chat)?)
    }

    /// The same, as text.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        let template = self.template.as_ref().map_err(Error::clone)?.as_ref().ok_or_else(|| {
            Error::Request("the model has no chat template; use its instruct version, or continue raw text".into())
        })?;
        template.render(chat)
    }

    /// A request for the engine that `model` describes, and the answer that its events go to.
    pub fn start(&self, prompt: Vec<TokenId>, options: &GenerateOptions, model: &Summary) -> Result<(Request, Answer)> {
        let request = Request {
            prompt,
            max_tokens: options.max_tokens.unwrap_or(usize::MAX),
            sampling: options.sampling(self.sampling),
            end_tokens: if options.ignore_eos { Vec::new() } else { self.end_tokens.clone() },
            allowed: self.real_tokens.clone(),
            ..Request::default()
        };
        request.check(model.context, model.vocabulary).map_err(Error::Request)?;
        let text = TextStream::new(Arc::clone(&self.tokenizer), &options.stop);
        Ok((request, Answer::new(text.showing(options.show_special_tokens, options.show_stop_string))))
    }
}
