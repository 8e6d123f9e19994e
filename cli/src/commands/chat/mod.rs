//! `halfbyte chat`: a conversation in the terminal.

mod command;
mod conversation;
mod lines;
mod saved;

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use halfbyte::internal::Workload;
use halfbyte::{Canceller, Error, Message};

use crate::answering::Answerer;
use crate::console;
use crate::flags::{AnswerFlags, ModelFlags};
use crate::foreign::{ForChat, ForeignFlags};
use crate::input::{self, Picture};
use command::{Command, Line};
use conversation::{Conversation, Entry};
use lines::Lines;

#[derive(clap::Args)]
pub struct Chat {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    foreign: ForeignFlags<ForChat>,
}

impl Chat {
    pub fn execute(self) -> Result<()> {
        let flags = &self.answer;
        flags.set_style();
        self.foreign.check()?;
        let request = flags.request()?;
        let mut session = Session {
            pictures: flags.pictures()?,
            files: flags.read_files()?,
            answerer: flags.answerer(self.model.load(&self.model.folder()?, Workload::default())?, request)?,
            conversation: Conversation::new(flags.system.clone()),
            running: cancel_on_ctrl_c()?,
            flags,
        };
        if !session.files.is_empty() {
            let question = session.question("");
            session.conversation.fit(&session.answerer, &question).context("--file")?;
        }
        console::log("Ctrl-C stops an answer, /help lists the commands, Ctrl-D or /bye leaves.");
        if session.answerer.model.can_see() {
            console::log("/image FILE shows an image with the next message.");
        }
        session.converse(Lines::new(flags.takes_stdin())?)
    }
}

/// The latest answer.
type Running = Arc<Mutex<Option<Canceller>>>;

/// While a line is being edited, Ctrl-C is a key. At other times it is a signal, and stops the answer.
fn cancel_on_ctrl_c() -> Result<Running> {
    let running = Running::default();
    let for_signal = Arc::clone(&running);
    ctrlc::set_handler(move || {
        if let Some(answer) = &*for_signal.lock().unwrap_or_else(PoisonError::into_inner) {
            answer.cancel();
        }
    })
    .context("cannot catch Ctrl-C")?;
    Ok(running)
}

struct Session<'a> {
    flags: &'a AnswerFlags,
    answerer: Answerer,
    conversation: Conversation,
    /// These two wait for the next message.
    files: String,
    pictures: Vec<Picture>,
    running: Running,
}

impl Session<'_> {
    fn converse(&mut self, mut lines: Lines) -> Result<()> {
        while let Some(line) = lines.next()? {
            match command::parse(&line) {
                Line::Command(Command::Leave, _) => return Ok(()),
                Line::Command(Command::Help, _) => console::tell(command::help()),
                Line::Command(Command::Clear, _) => self.clear(),
                Line::Command(Command::System, "") => {
                    console::tell(self.conversation.system.as_deref().unwrap_or("No system message is set."));
                }
                Line::Command(Command::System, text) => {
                    if let Some(text) = lines.whole(text)? {
                        self.set_system(text).unwrap_or_else(console::error);
                    }
                }
                Line::Command(Command::Image, file) => self.add_image(path(file)).unwrap_or_else(console::error),
                Line::Command(Command::Save, file) => self.save(path(file)).unwrap_or_else(console::error),
                Line::Command(Command::Load, file) => self.load(path(file)).unwrap_or_else(console::error),
                // A script's lines are data, and nobody is there to take a hint.
                Line::Mistake(hint) if lines.is_typed => console::error(hint),
                Line::Mistake(_) | Line::Message => {
                    if let Some(text) = lines.message(&line)?.filter(|text| !text.trim().is_empty()) {
                        self.ask(&text)?;
                    }
                }
            }
        }
        match self.files.is_empty() {
            true => {}
            false if lines.is_typed => console::notice("the text of --file was never sent"),
            // A script with no message, as after `--file -`, leaves the files to be one.
            false => self.ask("")?,
        }
        Ok(())
    }

    fn clear(&mut self) {
        self.conversation = Conversation::new(self.conversation.system.take());
        self.pictures.clear();
    }

    fn add_image(&mut self, path: &Path) -> Result<()> {
        input::check_vision(&self.answerer.model, path)?;
        ensure!(self.answerer.is_templated, "raw text has no place for an image; leave out --raw");
        self.pictures.push(Picture::read(path)?);
        Ok(())
    }

    fn save(&self, path: &Path) -> Result<()> {
        saved::save(path, &self.conversation)?;
        console::log(format_args!("Saved {}.", path.display()));
        Ok(())
    }

    fn load(&mut self, path: &Path) -> Result<()> {
        let loaded = saved::load(path)?;
        loaded.check(&self.answerer).with_context(|| path.display().to_string())?;
        self.conversation = loaded;
        console::log(format_args!("Loaded {}.", path.display()));
        Ok(())
    }

    fn set_system(&mut self, text: String) -> Result<()> {
        ensure!(self.answerer.is_templated, "raw text has no place for a system message; put it in your own");
        self.conversation.system = Some(text).filter(|text| !text.is_empty());
        console::log(if self.conversation.system.is_some() {
            "System message set."
        } else {
            "System message removed."
        });
        Ok(())
    }

    fn question(&self, text: &str) -> Entry {
        Entry::new(Message::user(self.flags.join(&self.files, text)), self.pictures.clone())
    }

    /// A message that is refused leaves the conversation as it was.
    fn ask(&mut self, text: &str) -> Result<()> {
        let question = self.question(text);
        self.pictures.clear();
        let prompt = match self.conversation.fit(&self.answerer, &question) {
            Err(refusal @ Error::Request(_)) => {
                console::error(refusal);
                return Ok(());
            }
            prompt => prompt?,
        };
        let on_start = |answer| *self.running.lock().unwrap_or_else(PoisonError::into_inner) = Some(answer);
        let has_schema = self.answerer.request.schema.is_some();
        match self.answerer.stream(prompt, on_start) {
            Ok(answer) => {
                self.conversation.push(question);
                self.conversation.push(Entry::new(answer.message, Vec::new()));
                self.files.clear();
            }
            // The next answer may well meet the schema.
            Err(fault) if has_schema && matches!(fault.downcast_ref(), Some(Error::Request(_))) => {
                console::error(fault)
            }
            Err(failure) => return Err(failure),
        }
        Ok(())
    }
}

/// Terminals quote a file that is dropped on them.
fn path(argument: &str) -> &Path {
    Path::new(argument.trim_matches(['"', '\'']))
}
