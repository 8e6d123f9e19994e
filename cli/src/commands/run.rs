//! `halfbyte run`: one prompt, one streamed answer.

use std::io::{IsTerminal, stdin};

use anyhow::Result;
use halfbyte::{FinishReason, Message};
use halfbyte_core::text::with_plain_newlines;
use serde_json::json;

use crate::flags::{AnswerFlags, LoadFlags, Usage};
use crate::{console, input};

#[derive(clap::Args)]
pub struct Run {
    /// Print one JSON object at the end instead of streaming
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadFlags,
    /// What to answer [default: standard input]
    #[arg(help_heading = None)]
    prompt: Option<String>,
    #[command(flatten)]
    answer: AnswerFlags,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let options = self.answer.options()?;
        let images = self.answer.images()?;
        let text = self.prompt_text()?;
        let model = self.load.load()?;
        self.answer.check_vision(&model)?;
        let prompt = if self.answer.uses_template(&model)? {
            let system = self.answer.system.iter().map(Message::system);
            let question = images.into_iter().fold(Message::user(text), Message::with_image);
            model.chat_prompt(&Vec::from_iter(system.chain([question])))?
        } else {
            model.raw_prompt(&text)?
        };

        let mut answer = model.generate_or_explain(&prompt, &options).map_err(console::explain)?;
        if self.json {
            let text = answer.by_ref().collect::<Result<String, _>>()?;
            return console::emit_json(&json!({
                "text": text,
                "prompt_ids": prompt.token_ids(),
                "output_ids": answer.token_ids(),
                "finish_reason": answer.finish_reason(),
                "backend": model.backend(),
                "kernels": model.kernels(),
            }));
        }
        for piece in answer.by_ref() {
            console::emit(piece?)?;
        }
        console::emit("\n")?;
        let reached_max_tokens = options.max_tokens == Some(answer.token_ids().len());
        if answer.finish_reason() == Some(FinishReason::Length) && !reached_max_tokens {
            console::notice(format_args!(
                "the answer was cut at the end of the context, {} tokens",
                model.session_len()
            ));
        }
        Ok(())
    }

    fn prompt_text(&self) -> Result<String> {
        if let Some(prompt) = &self.prompt {
            return Ok(prompt.clone());
        }
        if stdin().is_terminal() {
            console::log("Type the prompt, then Ctrl-D.");
        }
        let text = input::read_text("standard input", stdin())?;
        if text.is_empty() {
            return Err(Usage("the prompt is empty; give it after MODEL or on standard input".into()).into());
        }
        // Raw text is exact. A message's line ends are only how it was saved or piped.
        Ok(if self.answer.raw { text } else { with_plain_newlines(&text).trim_end_matches('\n').to_owned() })
    }
}
