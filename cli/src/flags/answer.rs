//! What `run` and `chat` ask of an answer.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use halfbyte::{GenerateOptions, Image, Model};
use halfbyte_core::image::check_count;

use super::SamplingFlags;
use crate::{console, input};

#[derive(Args)]
#[command(next_help_heading = "Answering")]
pub struct AnswerFlags {
    /// Continue the text as it is, with no chat template
    #[arg(long)]
    pub raw: bool,
    /// A system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// An image for a vision model; repeatable
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    image: Vec<PathBuf>,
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
    /// Write only the answer, and errors
    #[arg(long, short)]
    quiet: bool,
}

impl AnswerFlags {
    pub fn options(&self) -> Result<GenerateOptions> {
        if self.quiet {
            console::set_style(console::Style::Quiet);
        }
        let mut options = self.sampling.options()?;
        options.max_tokens = self.max_tokens;
        options.stop.clone_from(&self.stop);
        options.ignore_eos = self.ignore_eos;
        Ok(options)
    }

    pub fn images(&self) -> Result<Vec<Image>> {
        check_count(self.image.len())?;
        self.image.iter().map(|path| input::read_image(path)).collect()
    }

    /// Refuses images for a model that cannot take them.
    pub fn check_vision(&self, model: &Model) -> Result<()> {
        self.image.first().map_or(Ok(()), |path| input::check_vision(model, path))
    }

    /// Whether prompts go through the chat template. A base model has none, which the user is told.
    pub fn uses_template(&self, model: &Model) -> Result<bool> {
        model.summary().check_generates()?;
        if !self.raw && !model.can_chat() {
            if self.system.is_some() {
                bail!("the model has no chat template, so --system has no place to go; put it in the prompt");
            }
            console::notice("the model has no chat template, so it continues the raw text");
        }
        Ok(!self.raw && model.can_chat())
    }
}
