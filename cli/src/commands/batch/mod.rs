//! `halfbyte batch`: a file of prompts or requests goes through the server's routes, with no socket.

mod fingerprint;
mod input;
mod output;
mod progress;
mod record;
mod request;
mod window;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use halfbyte::internal::Workload;
use halfbyte_server::{Entry, Offline, Settings};

use crate::console::{self, Style};
use crate::flags::ServingFlags;
use crate::foreign::{ForBatch, ForeignFlags};
use fingerprint::Fingerprint;
use input::Input;
use output::Output;
use progress::Progress;
use request::{PromptFlags, Requests};
use window::Window;

/// What the prefix cache keeps of finished lines. A server keeps all that fits, but then memory would grow with the
/// file.
const IDLE_CACHE_TOKENS: usize = 4096;

#[derive(clap::Args)]
pub struct Batch {
    // It comes first, because the parser takes away the values that it gives to the others.
    #[command(flatten)]
    fingerprint: Fingerprint,
    /// OpenAI's batch JSONL, or one prompt to a line; - is standard input
    #[arg(long, short, value_name = "FILE")]
    input: PathBuf,
    /// The results, as JSONL in the same order; an unfinished file is resumed
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Show no progress or notices
    #[arg(long)]
    quiet: bool,
    #[command(flatten)]
    serving: ServingFlags,
    #[command(flatten)]
    prompts: PromptFlags,
    #[command(flatten)]
    foreign: ForeignFlags<ForBatch>,
}

impl Batch {
    pub fn execute(self) -> Result<()> {
        halfbyte_server::limit_arenas();
        if self.quiet {
            console::set_style(Style::Quiet);
        }
        self.foreign.check()?;
        let (settings, defaults) = self.serving.settings()?;
        let input = Input::open(&self.input)?;
        let prompt_fields = self.prompts.fields(&input)?;
        let mut lines = input.lines()?;
        let mut output = Output::resume(&self.output, self.fingerprint, &mut lines)?;
        console::log(format_args!("input:   {input}, {} done already", output.tally.records));

        if output.tally.records < input.count {
            let workload = Workload { idle_cache_tokens: Some(IDLE_CACHE_TOKENS), ..Workload::default() };
            let model = self.serving.load(defaults, workload)?;
            let seed = self.serving.defaults.sampling.seed;
            let for_prompts = self.prompts.template(prompt_fields, &model)?;
            let requests = Requests::new(&settings.name, model.summary().adapters.clone(), for_prompts, seed);
            let batch_size = model.summary().limits.output_rows;
            // No line can name a stored response, and none is to be turned away because the others are many.
            let settings = Settings { stored_bytes: 0, max_sequences: 1 << 20, log: warnings, ..settings };
            let offline = Offline::start(model, settings)?;
            let progress = Progress::new(output.tally.records, input.count);
            Window::new(&offline, requests, progress, batch_size).run(lines, &mut output)?;
        }
        let tally = output.finish()?;
        if let Some(first) = &tally.first_failure {
            let summary = format!("{} of {} lines failed; the first is {first}", tally.failures, tally.records);
            ensure!(tally.failures < tally.records, "{}: {summary}", input.name);
            console::notice(summary);
        }
        console::log(format_args!("wrote {}", self.output.display()));
        Ok(())
    }
}

/// A request's failure is in its record.
fn warnings(entry: Entry<'_>) {
    if let Entry::Warning(line) = entry {
        console::notice(line);
    }
}
