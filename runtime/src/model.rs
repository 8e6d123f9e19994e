//! A loaded model: text in, text out.

use std::path::Path;
use std::sync::Arc;

use halfbyte_core::chat::{Content, GenerateOptions, Prompter};
use halfbyte_core::image::check_count;
use halfbyte_core::load::{Compiled, Summary, Workload};
use halfbyte_core::text::{Chat, Message};
use halfbyte_core::{Result, engine};

use crate::devices::check_built_in;
use crate::engine_thread::{EngineThread, stopped};
use crate::folder::{Fetch, Folder};
use crate::generation::Generation;
use crate::loader::compile;
use crate::options::LoadOptions;
use crate::report::Report;

/// A model that is ready to answer. Threads may share one: answers that overlap are batched.
pub struct Model {
    engine: Arc<EngineThread>,
    summary: Summary,
    prompter: Prompter,
}

/// Tokenized input for the [`Model`] that made it.
#[derive(Clone, Debug)]
pub struct Prompt {
    ids: Vec<u32>,
    whole: engine::Prompt,
    /// Whether the answer continues its text, and is not a turn of a chat.
    is_raw: bool,
}

impl Prompt {
    /// The tokens that the model will read. Each row of an image counts as one.
    pub fn token_ids(&self) -> &[u32] {
        &self.ids
    }

    fn new(whole: engine::Prompt, is_raw: bool) -> Self {
        Self { ids: whole.tokens.iter().map(|token| token.0).collect(), whole, is_raw }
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
        check_built_in(options)?;
        let folder = Folder::open(model.as_ref(), Fetch::Everything, &mut report)?;
        Self::from_folder(&folder, options, Workload::default(), report)
    }

    #[doc(hidden)]
    pub fn from_folder(
        folder: &Folder,
        options: &LoadOptions,
        workload: Workload,
        mut report: impl FnMut(Report<'_>),
    ) -> Result<Self> {
        let for_engine = folder.clone();
        let options = options.clone();
        let (engine, loaded) =
            EngineThread::spawn(move || compile(&for_engine, &options, workload).map(Compiled::into_engine))?;
        // A large vocabulary takes about as long to read as a small model's weights, so the two overlap.
        let prompter = match folder.prompter() {
            Ok(prompter) => prompter,
            Err(error) => {
                engine.detach();
                return Err(error);
            }
        };
        let summary = loaded.recv().map_err(|_| stopped())??;
        for notice in &summary.notices {
            report(Report::Notice(notice));
        }
        Ok(Self { engine: Arc::new(engine), summary, prompter })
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
        self.prompter.can_chat() && !self.can_embed()
    }

    /// Whether messages may have images.
    pub fn can_see(&self) -> bool {
        self.prompter.pictures().is_ok()
    }

    #[doc(hidden)]
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    #[doc(hidden)]
    pub fn prompter(&self) -> &Prompter {
        &self.prompter
    }

    #[doc(hidden)]
    pub fn engine(&self) -> &EngineThread {
        &self.engine
    }

    /// A conversation in the model's chat format, ready for the assistant's turn.
    pub fn chat_prompt(&self, messages: &[Message]) -> Result<Prompt> {
        encode_chat(&self.prompter, messages).map(|whole| Prompt::new(whole, false))
    }

    /// Text to continue, with no chat format. The answer goes on from its last character, so it may start with a space.
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt> {
        self.prompter.tokenizer().encode_raw_prompt(text).map(|tokens| Prompt::new(tokens.into(), true))
    }

    /// Starts an answer. A prompt that does not fit the context, or an option out of range, is refused here.
    pub fn generate(&self, prompt: &Prompt, options: &GenerateOptions) -> Result<Generation> {
        let (request, mut answer) = self.prompter.start(prompt.whole.clone(), options, &self.summary)?;
        if prompt.is_raw {
            answer.continue_from(&request.prompt);
        }
        Generation::start(&self.engine, request, answer)
    }
}

/// [`Model::chat_prompt`], for a caller that drives an engine itself.
pub fn encode_chat(prompter: &Prompter, messages: &[Message]) -> Result<engine::Prompt> {
    let images = Vec::from_iter(messages.iter().flat_map(|message| &message.images));
    check_count(images.len())?;
    let tiles =
        images.into_iter().map(|image| Ok(prompter.pictures()?.tiling.cut(image, None))).collect::<Result<_>>()?;
    let messages = Vec::from_iter(messages.iter().map(|Message { role, content, images, .. }| {
        let parts = Vec::from_iter(images.iter().map(|_| Content::Image).chain([Content::Text(content)]));
        serde_json::json!({ "role": role, "content": prompter.content(&parts) })
    }));
    let now = chrono::Local::now().naive_local();
    let text = prompter.render(&Chat { messages: &messages, tools: None, variables: None, now })?;
    prompter.encode(&text, tiles)
}
