//! What `run` and `chat` ask of an answer.

use std::io::stdin;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::Args;
use halfbyte::{ChatRequest, Model};
use halfbyte_core::image::check_count;
use halfbyte_core::text::with_plain_newlines;

use super::{SamplingFlags, read_schema};
use crate::answering::Answerer;
use crate::console;
use crate::input::{self, MAX_TEXT_BYTES, Picture, STDIN};

#[derive(Args)]
#[command(next_help_heading = "Answering")]
pub struct AnswerFlags {
    /// Continue the text as it is, with no chat template
    #[arg(long)]
    raw: bool,
    /// A system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Text to put before the prompt; - is standard input; repeatable
    #[arg(long, value_name = "FILE")]
    pub file: Vec<PathBuf>,
    /// An image for a vision model; repeatable
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    image: Vec<PathBuf>,
    /// Answer in JSON that meets this schema: a file, or the JSON itself
    #[arg(long, value_name = "SCHEMA", conflicts_with = "ignore_eos")]
    json_schema: Option<String>,
    /// Answer without thinking first
    #[arg(long, conflicts_with = "raw")]
    no_thinking: bool,
    /// The most tokens in the answer [default: to the end of the context]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    #[command(flatten)]
    sampling: SamplingFlags,
    /// End the answer before this text; repeatable
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Go on past the model's end tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Report tokens a second after each answer
    #[arg(long)]
    stats: bool,
    /// Show no progress or notices
    #[arg(long, short)]
    quiet: bool,
}

impl AnswerFlags {
    /// Applies `--quiet`, so it comes before all else.
    pub fn set_style(&self) {
        if self.quiet {
            console::set_style(console::Style::Quiet);
        }
    }

    /// All of a request but its messages.
    pub fn request(&self) -> Result<ChatRequest> {
        let mut request = ChatRequest::default();
        request.options = self.sampling.options()?;
        request.options.max_tokens = self.max_tokens;
        request.options.stop.clone_from(&self.stop);
        request.options.ignore_eos = self.ignore_eos;
        request.thinking = self.no_thinking.then_some(false);
        request.schema = self.json_schema.as_deref().map(read_schema).transpose()?;
        request.verbatim = request.schema.is_none();
        Ok(request)
    }

    pub fn pictures(&self) -> Result<Vec<Picture>> {
        check_count(self.image.len())?;
        self.image.iter().map(|path| Picture::read(path)).collect()
    }

    /// Whether a `--file` is standard input.
    pub fn takes_stdin(&self) -> bool {
        self.file.iter().any(|path| is_stdin(path))
    }

    /// The texts of the files, as one.
    pub fn read_files(&self) -> Result<String> {
        let mut all = String::new();
        for path in &self.file {
            let name = if is_stdin(path) { STDIN.into() } else { path.display().to_string() };
            let text = match is_stdin(path) {
                true => input::read_text(&name, stdin())?,
                false => input::read_text(&name, input::open(path)?)?,
            };
            ensure!(!text.contains('\0'), "{name}: has NUL bytes, so it is not text; save it as UTF-8");
            let text = self.as_prompt(text);
            if text.is_empty() {
                console::notice(format_args!("{name} is empty, and adds nothing to the prompt"));
            }
            all = self.join(&all, &text);
            let fits = all.len() as u64 <= MAX_TEXT_BYTES;
            ensure!(fits, "{name}: takes the files over the limit of {MAX_TEXT_BYTES} bytes; give fewer");
        }
        Ok(all)
    }

    /// Raw text is exact. A message's line ends are only how it was saved or piped.
    pub fn as_prompt(&self, text: String) -> String {
        if self.raw { text } else { with_plain_newlines(&text).trim_end_matches('\n').to_owned() }
    }

    /// Two parts of a prompt, which in a message are paragraphs.
    pub fn join(&self, first: &str, second: &str) -> String {
        let is_seamless = self.raw || first.is_empty() || second.is_empty();
        [first, second].join(if is_seamless { "" } else { "\n\n" })
    }

    /// Holds the flags against what the model can do.
    pub fn answerer(&self, model: Model, mut request: ChatRequest) -> Result<Answerer> {
        if let Some(path) = self.image.first() {
            input::check_vision(&model, path)?;
        }
        model.summary().check_generates()?;
        if !self.raw && !model.can_chat() {
            if self.system.is_some() {
                bail!("the model has no chat template, so --system has no place to go; put it in the prompt");
            }
            console::notice("the model has no chat template, so it continues the raw text");
        }
        if self.no_thinking {
            check_thinking_switch(&model);
        }
        request.options.adapter = model.summary().adapters.first().cloned();
        Ok(Answerer { is_templated: !self.raw && model.can_chat(), model, request, shows_stats: self.stats })
    }
}

/// Says so if `--no-thinking` cannot work.
pub fn check_thinking_switch(model: &Model) {
    if !model.prompter().has_thinking_switch() {
        console::notice("--no-thinking changes nothing: the model's chat template has no such switch");
    }
}

fn is_stdin(path: &Path) -> bool {
    path == "-" || path == "/dev/stdin"
}
