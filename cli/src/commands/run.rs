//! `halfbyte run`: one prompt, one streamed answer.

use std::io::{IsTerminal, stdin};

use anyhow::Result;
use halfbyte::internal::Workload;
use halfbyte::{Finish, FinishReason, Message};
use serde_json::json;

use crate::flags::{AnswerFlags, ModelFlags, Usage};
use crate::foreign::{ForChat, ForeignFlags};
use crate::{console, input};

#[derive(clap::Args)]
pub struct Run {
    /// Print one JSON object at the end instead of streaming
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
    /// What to answer [default: standard input]
    #[arg(help_heading = None)]
    prompt: Option<String>,
    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    foreign: ForeignFlags<ForChat>,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        self.answer.set_style();
        self.foreign.check()?;
        let request = self.answer.request()?;
        let images = self.answer.pictures()?.into_iter().map(|picture| picture.image);
        let files = self.answer.read_files()?;
        // A wrong name is refused before the user types a prompt.
        let folder = self.model.folder()?;
        let question = images.fold(Message::user(self.prompt_text(&files)?), Message::with_image);
        let answerer = self.answer.answerer(self.model.load(&folder, Workload::default())?, request)?;
        let prompt = answerer.prompt(self.answer.system.iter().map(Message::system).chain([question]).collect())?;
        if !self.json {
            return answerer.stream(prompt, drop).map(drop);
        }
        let prompt_ids = prompt.token_ids().to_vec();
        let answer = answerer.collect(prompt)?;
        let is_cut = answer.finish == Some(Finish::Length);
        console::emit_json(&json!({
            "text": answer.message.content,
            "prompt_ids": prompt_ids,
            "output_ids": answer.token_ids,
            "finish_reason": if is_cut { FinishReason::Length } else { FinishReason::Stop },
            "backend": answerer.model.backend(),
            "kernels": answerer.model.kernels(),
        }))
    }

    /// The files, and then the argument or else standard input.
    fn prompt_text(&self, files: &str) -> Result<String> {
        let is_stdin_waiting = !self.answer.takes_stdin() && input::is_stdin_fed();
        if let Some(prompt) = &self.prompt {
            // It may be the input of a script's loop, so it is left as it is.
            if is_stdin_waiting {
                console::notice("standard input is not read when a prompt is given; to include it, add `--file -`");
            }
            return Ok(self.answer.join(files, prompt));
        }
        let mut text = String::new();
        if is_stdin_waiting || self.answer.file.is_empty() {
            if stdin().is_terminal() {
                console::log("Type the prompt, then Ctrl-D.");
            }
            text = input::read_text(input::STDIN, stdin())?;
        }
        if files.is_empty() && text.is_empty() {
            return Err(Usage("the prompt is empty; give it after MODEL or on standard input".into()).into());
        }
        Ok(self.answer.join(files, &self.answer.as_prompt(text)))
    }
}
