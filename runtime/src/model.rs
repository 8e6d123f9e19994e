//! A loaded model: text in, text out.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread;

use halfbyte_core::chat::{
    Answer, ChatRequest, GenerateOptions, Grammar, GrammarCompiler, Matcher, Message, Problem, Prompter,
};
use halfbyte_core::image::Tile;
use halfbyte_core::load::{Compiled, Summary, Workload};
use halfbyte_core::{Error, Result, engine};

use crate::devices::check_built_in;
use crate::engine_thread::{EngineThread, stopped};
use crate::folder::{Fetch, Folder};
use crate::generation::Generation;
use crate::loader::{compile, download_drafter};
use crate::options::LoadOptions;
use crate::reply::{Reply, public_error};
use crate::report::Report;

/// Compiling a schema recurses along its references. This is more than a trial allows, and only what is touched of it
/// takes memory.
const GRAMMAR_STACK_BYTES: usize = 400 << 20;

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
    /// The chat as its template wrote it. `None` if the answer continues raw text.
    chat: Option<String>,
}

impl Prompt {
    /// The tokens that the model will read. Each row of an image counts as one.
    pub fn token_ids(&self) -> &[u32] {
        &self.ids
    }

    /// `chat` is the text of `whole`, if a template wrote it.
    #[doc(hidden)]
    pub fn new(whole: engine::Prompt, chat: Option<String>) -> Self {
        Self { ids: whole.tokens.iter().map(|token| token.0).collect(), whole, chat }
    }
}

/// An answer that has passed every check but its grammar's, and has not begun.
pub struct Prepared {
    /// What the engine will get.
    pub sequence: engine::Request,
    answer: Answer,
    /// What the answer is held to.
    pub grammar: Option<Grammar>,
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
        let options = download_drafter(options, None, Fetch::Everything, &mut report)?;
        Self::from_folder(&folder, &options, Workload::default(), report)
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
        let mut prompter = match folder.prompter() {
            Ok(prompter) => prompter,
            Err(error) => {
                engine.detach();
                return Err(error);
            }
        };
        let summary = loaded.recv().map_err(|_| stopped())??;
        prompter.follow(&summary);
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
        self.request_prompt(&ChatRequest::new(messages.to_vec())).map_err(public_error)
    }

    /// Text to continue, with no chat format. The answer goes on from its last character, so it may start with a space.
    pub fn raw_prompt(&self, text: &str) -> Result<Prompt> {
        self.prompter.tokenizer().encode_raw_prompt(text).map(|tokens| Prompt::new(tokens.into(), None))
    }

    /// Starts an answer. A prompt that does not fit the context, or an option out of range, is refused here.
    pub fn generate(&self, prompt: &Prompt, options: &GenerateOptions) -> Result<Generation> {
        let mut request = ChatRequest::default();
        request.options = options.clone();
        request.verbatim = true;
        self.reply(prompt.clone(), &request).map(Generation).map_err(public_error)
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
        self.request_prompt(request).and_then(|prompt| self.reply(prompt, request)).map_err(public_error)
    }

    /// The first half of [`Self::chat`], for a front end that measures its prompts and words its own errors.
    #[doc(hidden)]
    pub fn request_prompt(&self, request: &ChatRequest) -> Result<Prompt, Problem> {
        self.marked_prompt(request, self.prompter.tiles(&request.messages)?)
    }

    /// [`Self::request_prompt`], for messages whose text has a mark for each image. See [`Prompter::content`].
    #[doc(hidden)]
    pub fn marked_prompt(&self, request: &ChatRequest, tiles: Vec<Vec<Tile>>) -> Result<Prompt, Problem> {
        render(&self.prompter, request, tiles)
    }

    /// The second half, which takes a raw prompt too.
    #[doc(hidden)]
    pub fn reply(&self, prompt: Prompt, request: &ChatRequest) -> Result<Reply, Problem> {
        self.start(self.prepare(prompt, request)?, || {})
    }

    /// All of [`Self::reply`] that the engine has no part in.
    #[doc(hidden)]
    pub fn prepare(&self, prompt: Prompt, request: &ChatRequest) -> Result<Prepared, Problem> {
        let (plan, grammar) = self.prompter.plan_reply(request, prompt.chat.as_deref())?;
        let (sequence, mut answer) = self.prompter.start(prompt.whole, &request.options, &self.summary)?;
        if prompt.chat.is_none() {
            answer.continue_from(&sequence.prompt);
        }
        answer.follow(&plan);
        Ok(Prepared { sequence, answer, grammar })
    }

    /// The engine's thread calls `wake` for each event that [`Reply::advance`] can then take, so it must not block.
    #[doc(hidden)]
    pub fn start(&self, prepared: Prepared, wake: impl Fn() + Send + 'static) -> Result<Reply, Problem> {
        let Prepared { sequence, answer, grammar } = prepared;
        let matcher = grammar.map(|grammar| compile_grammar(self.grammar_compiler()?, &grammar)).transpose()?;
        Ok(Reply::start(&self.engine, sequence, answer, matcher, wake)?)
    }

    fn grammar_compiler(&self) -> Result<&GrammarCompiler, Problem> {
        self.grammar_compiler.get_or_init(|| self.prompter.grammar_compiler()).as_ref().map_err(Problem::clone)
    }
}

/// Refuses a grammar that would compile for no model.
pub fn check_grammar(grammar: &Grammar) -> Result<(), Problem> {
    let compiler = GrammarCompiler::over_bytes().map_err(|fault| grammar.refuse(fault))?;
    compile_grammar(&compiler, grammar).map(drop)
}

fn compile_grammar(compiler: &GrammarCompiler, grammar: &Grammar) -> Result<Matcher, Problem> {
    thread::scope(|scope| {
        let builder = thread::Builder::new().stack_size(GRAMMAR_STACK_BYTES);
        let compiling = builder.spawn_scoped(scope, || compiler.compile(&grammar.lark));
        let compiling = compiling.map_err(|cause| Error::Backend(format!("cannot start a thread: {cause}")))?;
        let outcome = compiling.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        outcome.map_err(|fault| grammar.refuse(fault))
    })
}

/// [`Model::chat_prompt`], for a caller that drives an engine itself.
pub fn encode_chat(prompter: &Prompter, messages: &[Message]) -> Result<engine::Prompt> {
    let prompt = render(prompter, &ChatRequest::new(messages.to_vec()), prompter.tiles(messages)?);
    prompt.map(|prompt| prompt.whole).map_err(public_error)
}

fn render(prompter: &Prompter, request: &ChatRequest, tiles: Vec<Vec<Tile>>) -> Result<Prompt, Problem> {
    let text = prompter.render(request, chrono::Local::now().naive_local())?;
    Ok(Prompt::new(prompter.encode(&text, tiles)?, Some(text)))
}
