//! `halfbyte chat`: a conversation in the terminal.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use halfbyte::{Canceller, Error, GenerateOptions, Message, Model, Prompt};
use halfbyte_core::image::MAX_IMAGES;
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};

use crate::flags::{AnswerFlags, LoadFlags};
use crate::{console, input};

const HISTORY_LINES: usize = 1000;

#[derive(clap::Args)]
pub struct Chat {
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    answer: AnswerFlags,
}

impl Chat {
    pub fn execute(self) -> Result<()> {
        let options = self.answer.options()?;
        let mut images = self.answer.images()?;
        let model = self.load.load()?;
        self.answer.check_vision(&model)?;
        let templated = self.answer.uses_template(&model)?;
        let mut conversation =
            Conversation { system: self.answer.system.map(Message::system), turns: Vec::new(), templated };

        // While a line is being edited, Ctrl-C is a key. At other times it is a signal, and comes here.
        let running: Arc<Mutex<Option<Canceller>>> = Arc::default();
        let for_signal = Arc::clone(&running);
        ctrlc::set_handler(move || {
            if let Some(answer) = &*for_signal.lock().unwrap_or_else(PoisonError::into_inner) {
                answer.cancel();
            }
        })
        .context("cannot catch Ctrl-C")?;

        let mut lines = Lines::new()?;
        console::log("Ctrl-C stops an answer, /clear starts over, Ctrl-D or /exit leaves.");
        if model.can_see() {
            console::log("/image FILE shows an image with the next message.");
        }
        while let Some(line) = lines.next()? {
            if let Some(path) = line.trim().strip_prefix("/image ") {
                // Terminals quote a file that is dropped on them.
                let path = Path::new(path.trim().trim_matches(['"', '\'']));
                match input::check_vision(&model, path).and_then(|()| input::read_image(path)) {
                    Ok(image) => images.push(image),
                    Err(refusal) => console::error(refusal),
                }
                continue;
            }
            let question = images.iter().cloned().fold(Message::user(&line), Message::with_image);
            match line.trim() {
                "" => continue,
                "/exit" => break,
                "/clear" => conversation.turns.clear(),
                _ => match conversation.fit(&model, &question, &options) {
                    Ok(prompt) => {
                        let mut answer = model.generate(&prompt, &options)?;
                        *running.lock().unwrap_or_else(PoisonError::into_inner) = Some(answer.canceller());
                        let mut text = String::new();
                        for piece in answer.by_ref() {
                            let piece = piece?;
                            console::emit(&piece)?;
                            text += &piece;
                        }
                        console::emit("\n")?;
                        conversation.turns.push([question, Message::assistant(text)]);
                    }
                    Err(refusal @ Error::Request(_)) => console::error(refusal),
                    Err(failure) => return Err(failure.into()),
                },
            }
            images.clear();
        }
        Ok(())
    }
}

struct Conversation {
    system: Option<Message>,
    /// Each question with its answer.
    turns: Vec<[Message; 2]>,
    templated: bool,
}

impl Conversation {
    fn prompt(&self, model: &Model, first_turn: usize, question: &Message) -> Result<Prompt, Error> {
        let earlier = self.system.iter().chain(self.turns[first_turn..].iter().flatten()).cloned();
        let messages: Vec<Message> = earlier.chain([question.clone()]).collect();
        match self.templated {
            true => model.chat_prompt(&messages),
            false => model.raw_prompt(&messages.into_iter().map(|message| message.content).collect::<String>()),
        }
    }

    /// The prompt for `question`, after dropping the fewest old turns that leave the answer a quarter of the context.
    fn fit(&mut self, model: &Model, question: &Message, options: &GenerateOptions) -> Result<Prompt, Error> {
        let context = model.session_len();
        let reserve = (context / 4).min(options.max_tokens.unwrap_or(usize::MAX)).max(1);
        let too_long = |&first_turn: &usize| {
            let images: usize =
                self.turns[first_turn..].iter().flatten().chain([question]).map(|message| message.images.len()).sum();
            let overflows = |prompt: Prompt| prompt.token_ids().len() + reserve > context;
            images > MAX_IMAGES || self.prompt(model, first_turn, question).is_ok_and(overflows)
        };
        let dropped = Vec::from_iter(0..self.turns.len()).partition_point(too_long);
        let prompt = self.prompt(model, dropped, question)?;
        let length = prompt.token_ids().len();
        if length >= context {
            let problem = format!("this message makes {length} tokens, but the context holds {context}; shorten it");
            return Err(Error::Request(problem));
        }
        if dropped > 0 {
            self.turns.drain(..dropped);
            console::notice(format_args!("dropped the oldest {dropped} of the turns to fit {context} tokens"));
        }
        Ok(prompt)
    }
}

/// The user's lines, with editing and a history that outlives the program when there is a terminal.
struct Lines {
    editor: DefaultEditor,
    history: Option<PathBuf>,
    prompt: &'static str,
}

impl Lines {
    fn new() -> Result<Self> {
        let interactive = std::io::IsTerminal::is_terminal(&std::io::stdin());
        let mut editor = DefaultEditor::with_config(Config::builder().max_history_size(HISTORY_LINES)?.build())?;
        let history = if interactive { history_file() } else { None };
        if let Some(file) = &history {
            // The file is absent on the first run.
            editor.load_history(file).ok();
        }
        Ok(Self { editor, history, prompt: if interactive { "> " } else { "" } })
    }

    /// `None` at the end of input.
    fn next(&mut self) -> Result<Option<String>> {
        let line = match self.editor.readline(self.prompt) {
            Ok(line) => line.trim_start_matches('\u{FEFF}').to_owned(),
            Err(ReadlineError::Interrupted) => String::new(),
            Err(ReadlineError::Eof) => return Ok(None),
            Err(cause) => return Err(cause).context("standard input: cannot be read as lines of UTF-8"),
        };
        if self.editor.add_history_entry(&line)?
            && let Some(file) = &self.history
        {
            let folder = file.parent().map_or(Ok(()), std::fs::create_dir_all);
            if let Err(cause) = folder.map_err(ReadlineError::from).and_then(|()| self.editor.append_history(file)) {
                console::notice(format_args!("{}: history is not saved: {cause}", file.display()));
                self.history = None;
            }
        }
        Ok(Some(line))
    }
}

fn history_file() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("halfbyte/history"))
}
