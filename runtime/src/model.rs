//! A loaded model: text in, text out.

use std::path::Path;
use std::sync::Arc;

use halfbyte_core::engine::{Request, Sampling};
use halfbyte_core::sampling::TokenMask;
use halfbyte_core::text::{Chat, ChatTemplate, TextStream, Tokenizer};
use halfbyte_core::{Error, Result, TokenId};

use crate::engine_thread::{EngineThread, stopped};
use crate::folder::{Fetch, Folder};
use crate::loader::{Compiled, Summary, Workload, compile};
use crate::{GenerateOptions, Generation, LoadOptions, Message, Report};

/// A model that is ready to answer. Threads may share one: answers that overlap are batched.
pub struct Model {
    engine: Arc<EngineThread>,
    summary: Summary,
    tokenizer: Arc<Tokenizer>,
    template: Result<Option<ChatTemplate>>,
    sampling: Sampling,
    end_tokens: Vec<TokenId>,
    /// Present if the head has rows that no token has.
    real_tokens: Option<TokenMask>,
}

/// Tokenized input for the [`Model`] that made it.
#[derive(Clone, Debug)]
pub struct Prompt(Vec<u32>);

impl Prompt {
    /// The tokens that the model will read.
    pub fn token_ids(&self) -> &[u32] {
        &self.0
    }

    fn new(tokens: Vec<TokenId>) -> Self {
        Self(tokens.into_iter().map(|token| token.0).collect())
    }
}

impl Model {
    /// Loads a Hugging Face folder, or downloads `owner/name[@revision]` into the standard hub cache and loads that.
    pub fn load(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        Self::load_reporting(model, options, |_| {})
    }

    /// Like [`Self::load`], and tells `report` of downloads and of choices made on the user's behalf.
    pub fn load_reporting(
        model: impl AsRef<Path>,
        options: &LoadOptions,
        mut report: impl FnMut(Report<'_>),
    ) -> Result<Self> {
        let folder = Folder::open(model.as_ref(), Fetch::Everything, &mut report)?;
        let (for_engine, options) = (folder.clone(), options.clone());
        let (engine, loaded) = EngineThread::spawn(move || {
            compile(&for_engine, &options, Workload::default()).map(Compiled::into_engine)
        })?;
        // A large vocabulary takes about as long to read as a small model's weights, so the two overlap.
        let (tokenizer, template) = match folder.text() {
            Ok(text) => text,
            Err(error) => {
                engine.detach();
                return Err(error);
            }
        };
        let summary = loaded.recv().map_err(|_| stopped())??;
        summary.notices.iter().for_each(|notice| report(Report::Notice(notice)));

        let defaults = folder.checkpoint.generation;
        let padded_head = tokenizer.vocabulary() < summary.vocabulary;
        Ok(Self {
            engine: Arc::new(engine),
            summary,
            template,
            sampling: defaults.sampling,
            end_tokens: defaults.end_tokens.into_iter().chain(tokenizer.end_token()).collect(),
            real_tokens: padded_head.then(|| (0..tokenizer.vocabulary() as u32).map(TokenId).collect()),
            tokenizer: Arc::new(tokenizer),
        })
    }

    /// The name of the backend that runs the model.
    pub fn backend(&self) -> &str {
        self.summary.backend
    }

    /// The kernels that run the model, in words.
    pub fn kernels(&self) -> &[String] {
        &self.summary.kernels
    }

    /// The most tokens in a prompt and its answer.
    pub fn session_len(&self) -> usize {
        self.summary.context
    }

    /// Whether the model has a chat template. A base model has none, and only continues text.
    pub fn can_chat(&self) -> bool {
        !matches!(self.template, Ok(None))
    }

    #[doc(hidden)]
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// A conversation in the model's chat format, ready for the assistant's turn.
    pub fn chat_prompt(&self, messages: &[Message]) -> Result<Prompt> {
        let template = self.template.as_ref().map_err(Error::clone)?.as_ref().ok_or_else(|| {
            Error::Request("the model has no chat template; use its instruct version, or continue raw text".into())
        })?;
        let messages: Vec<_> = messages.iter().map(|message| serde_json::json!(message)).collect();
        let now = chrono::Local::now().naive_local();
        let text = template.render(&Chat { messages: &messages, tools: None, variables: None, now })?;
        self.tokenizer.encode(&text).map(Prompt::new)
    }

    /// Text to continue, with no chat format.
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt> {
        self.tokenizer.encode_raw_prompt(text).map(Prompt::new)
    }

    /// Starts an answer. A prompt that does not fit the context, or an option out of range, is refused here.
    pub fn generate(&self, prompt: &Prompt, options: &GenerateOptions) -> Result<Generation> {
        let request = Request {
            prompt: prompt.0.iter().copied().map(TokenId).collect(),
            max_tokens: options.max_tokens.unwrap_or(usize::MAX),
            sampling: options.sampling(self.sampling),
            end_tokens: if options.ignore_eos { Vec::new() } else { self.end_tokens.clone() },
            allowed: self.real_tokens.clone(),
            logits_from: None,
        };
        request.check(self.summary.context, self.summary.vocabulary).map_err(Error::Request)?;
        Generation::start(&self.engine, request, TextStream::new(Arc::clone(&self.tokenizer), &options.stop))
    }
}
