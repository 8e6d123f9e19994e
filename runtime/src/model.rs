//! A loaded model: text in, text out.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread;

use halfbyte_core::chat::{
    ChatRequest, GenerateOptions, Grammar, GrammarCompiler, Matcher, Message, Problem, Prompter,
};
use halfbyte_core::load::{Compiled, Summary, Workload};
use halfbyte_core::{Error, Result, engine};

use crate::devices::check_built_in;
use crate::engine_thread::{EngineThread, stopped};
use crate::folder::{Fetch, Folder};
use crate::generation::Generation;
use crate::loader::compile;
use crate::options::LoadOptions;
use crate::reply::{Reply, public_error};
use crate::report::Report;

/// Compiling a schema recurses along its references. Only what it touches of this takes memory.
const GRAMMAR_STACK_BYTES: usize = 256 << 20;

/// A model that is ready to answer. Threads may share one: answers that overlap are batched.
pub struct Model {
    engine: Arc<EngineThread>,
    summary: Summary,
    prompter: Prompter,
    grammar_compiler: OnceLock<Result<GrammarCompiler, Problem>>,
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
        Ok(Self { engine: Arc::new(engine), summary, prompter, grammar_compiler: OnceLock::new() })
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
        self.prompter.can_chat() && self.summary.has_head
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
    pub fn prompter_mut(&mut self) -> &mut Prompter {
        &mut self.prompter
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
        self.generate_or_explain(prompt, options).map_err(public_error)
    }

    /// [`Self::generate`], for a front end that words its own errors.
    #[doc(hidden)]
    pub fn generate_or_explain(&self, prompt: &Prompt, options: &GenerateOptions) -> Result<Generation, Problem> {
        let (request, mut answer) = self.prompter.start(prompt.whole.clone(), options, &self.summary)?;
        if prompt.is_raw {
            answer.continue_from(&request.prompt);
        }
        Ok(Generation(Reply::start(&self.engine, request, answer, None)?))
    }

    /// Starts the answer to a chat, with its thinking and its tool calls told apart from its text.
    ///
    /// Schemas are compiled in this process, where nothing bounds the cost: take none from strangers.
    ///
    /// ```
    /// use halfbyte::{ChatRequest, LoadOptions, Message, Model, Tool};
    ///
    /// # let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/checkpoints/qwen2-awq");
    /// let model = Model::load(folder, &LoadOptions::default())?;
    /// let schema = serde_json::from_str(r#"{"type": "object", "properties": {"city": {"type": "string"}}}"#)?;
    /// let mut request = ChatRequest::new(vec![Message::user("Weather in Zürich?")]);
    /// request.tools.offered.push(Tool::new("get_weather", "", schema));
    ///
    /// let turn: Message = model.chat(&request)?.collect::<Result<_, _>>()?;
    /// assert_eq!(turn.tool_calls[0].arguments, r#"{"city": "Zürich"}"#);
    /// let result = Message::tool_result(&turn.tool_calls[0].id, "sunny");
    /// request.messages.extend([turn, result]);
    ///
    /// let turn: Message = model.chat(&request)?.collect::<Result<_, _>>()?;
    /// assert_eq!(turn.content, "It is sunny in Zürich.");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn chat(&self, request: &ChatRequest) -> Result<Reply> {
        let start = || {
            let (text, prompt) = render(&self.prompter, request)?;
            let (plan, grammar) = self.prompter.plan_reply(request, Some(&text))?;
            let (sequence, mut answer) = self.prompter.start(prompt, &request.options, &self.summary)?;
            answer.follow(&plan);
            let matcher = grammar.map(|grammar| self.compile(&grammar)).transpose()?;
            Ok(Reply::start(&self.engine, sequence, answer, matcher)?)
        };
        start().map_err(public_error)
    }

    fn compile(&self, grammar: &Grammar) -> Result<Matcher, Problem> {
        let built = self.grammar_compiler.get_or_init(|| self.prompter.grammar_compiler());
        let compiler = built.as_ref().map_err(Problem::clone)?;
        thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(GRAMMAR_STACK_BYTES);
            let compiling = builder.spawn_scoped(scope, || compiler.compile(&grammar.lark));
            let compiling = compiling.map_err(|cause| Error::Backend(format!("cannot start a thread: {cause}")))?;
            let outcome = compiling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            outcome.map_err(|fault| grammar.refuse(fault))
        })
    }
}

/// [`Model::chat_prompt`], for a caller that drives an engine itself.
pub fn encode_chat(prompter: &Prompter, messages: &[Message]) -> Result<engine::Prompt> {
    render(prompter, &ChatRequest::new(messages.to_vec())).map(|(_, prompt)| prompt).map_err(public_error)
}

/// A chat as text and as tokens.
fn render(prompter: &Prompter, request: &ChatRequest) -> Result<(String, engine::Prompt), Problem> {
    let tiles = prompter.tiles(&request.messages)?;
    let text = prompter.render(request, chrono::Local::now().naive_local())?;
    let prompt = prompter.encode(&text, tiles)?;
    Ok((text, prompt))
}
