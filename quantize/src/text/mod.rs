//! The tokens that a conversion is fitted to, and those that it is judged on.

pub mod file;
mod hub;
mod parquet;
mod records;
pub mod written;

use std::path::PathBuf;

use halfbyte_core::chat::Prompter;
use halfbyte_core::random::Random;
use halfbyte_core::{Error, Result, TokenId};
use serde::{Deserialize, Serialize};

use crate::conversion::Job;
use crate::settings::{Calibration, Listener, Progress, context};

pub const HELD_OUT_LENGTH: usize = 512;
pub const HELD_OUT_WINDOWS: usize = 4;
/// Windows are spread over at least this much of a file's start, if it is that long.
const SPREAD_TOKENS: usize = 1 << 18;
/// No real text has more bytes than this for each token, with its JSON.
const BYTES_PER_TOKEN: u64 = 32;

/// Where calibration text comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum TextSource {
    /// The model writes it.
    Model,
    /// Plain text, or JSON records.
    File(PathBuf),
    /// A data set on the hub.
    Hub(&'static hub::Dataset),
}

impl TextSource {
    /// A file that exists, or else a data set by lmdeploy's name for it.
    pub fn find(name: PathBuf) -> Result<Self> {
        if name.is_dir() && hub::named(&name).is_none() {
            return Err(Error::file(name.display(), "is a folder; give one text or JSONL file"));
        }
        match hub::named(&name) {
            _ if name.is_file() => Ok(Self::File(name)),
            Some(dataset) => Ok(Self::Hub(dataset)),
            None => {
                Err(Error::file(name.display(), format!("no such file, and not one of the data sets {}", hub::names())))
            }
        }
    }
}

impl std::fmt::Display for TextSource {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Model => out.write_str("the model's own text"),
            Self::File(path) => path.file_name().unwrap_or_default().display().fmt(out),
            Self::Hub(dataset) => out.write_str(dataset.name),
        }
    }
}

pub fn needed_tokens(calibration: &Calibration) -> usize {
    calibration.samples * calibration.length + HELD_OUT_WINDOWS * HELD_OUT_LENGTH
}

/// How much of a file is looked at.
pub fn most_file_bytes(calibration: &Calibration) -> u64 {
    BYTES_PER_TOKEN * needed_tokens(calibration).max(SPREAD_TOKENS) as u64
}

/// The memory that gathering takes.
pub fn most_bytes(calibration: &Calibration) -> u64 {
    let pages_of_parquet = if matches!(calibration.source, TextSource::Hub(_)) { 128 << 20 } else { 0 };
    3 * most_file_bytes(calibration) + pages_of_parquet
}

#[derive(Serialize, Deserialize)]
pub struct Corpus {
    pub calibration: Vec<Vec<TokenId>>,
    pub held_out: Vec<Vec<TokenId>>,
    pub held_out_from: String,
}

impl Corpus {
    pub fn gather(job: &Job, listener: Listener) -> Result<Self> {
        let (config, mut random) = (&job.folder.checkpoint.config, Random::new(job.settings.seed));
        let held_out_length = HELD_OUT_LENGTH.min(context(config)).max(2);
        let (prompter, calibration) = match (job.folder.prompter(), job.settings.scheme.calibration()) {
            (Err(error), None) => {
                listener(Progress::Notice(&format!("{error}. The report will be on random tokens")));
                let tokens = (0..held_out_length).map(|_| TokenId(random.below(config.vocabulary) as u32)).collect();
                return Ok(Self {
                    calibration: Vec::new(),
                    held_out: vec![tokens],
                    held_out_from: "random tokens".into(),
                });
            }
            (prompter, calibration) => (prompter?, calibration),
        };
        let mut passage = prompter.tokenizer().encode_raw_prompt(include_str!("passage.txt"))?;
        passage.truncate(held_out_length);
        let mut corpus =
            Self { calibration: Vec::new(), held_out: vec![passage], held_out_from: "a built-in passage".into() };
        let Some(calibration @ &Calibration { ref source, samples, length }) = calibration else { return Ok(corpus) };

        let mut pool = Pool { prompter: &prompter, tokens: Vec::new(), wanted: needed_tokens(calibration) };
        match source {
            TextSource::Model => pool.tokens = written::write(job, &prompter, samples * length, listener)?,
            TextSource::File(path) => {
                pool.wanted = pool.wanted.max(SPREAD_TOKENS);
                file::read(path, most_file_bytes(calibration), &mut pool)?;
            }
            TextSource::Hub(dataset) => hub::read(dataset, most_file_bytes(calibration), &mut pool)?,
        }
        let (tokens, opening) = (pool.tokens, prompter.tokenizer().encode_raw_prompt("")?);
        let Some(spare) = tokens.len().checked_sub(samples * length) else {
            let place =
                if let TextSource::File(path) = source { path.display().to_string() } else { source.to_string() };
            return Err(Error::file(
                place,
                format!(
                    "has {} tokens, but {samples} samples of {length} need {}; give more text, or lower --calib-samples or --calib-seqlen",
                    tokens.len(),
                    samples * length
                ),
            ));
        };
        let (fitted, held_out) =
            tokens.split_at(tokens.len() - (spare / held_out_length).min(HELD_OUT_WINDOWS) * held_out_length);
        // A model that expects BOS needs it at the start of every window.
        let window = |tokens: &[TokenId]| opening.iter().chain(tokens).copied().take(tokens.len()).collect();
        let stretch = fitted.len() / samples;
        let starts = (0..samples).map(|sample| sample * stretch + random.below(stretch - length + 1));
        corpus.calibration = starts.map(|start| window(&fitted[start..start + length])).collect();
        if !held_out.is_empty() {
            corpus.held_out = held_out.chunks(held_out_length).map(window).collect();
            corpus.held_out_from = format!("more of {source}");
        }
        Ok(corpus)
    }
}

/// Tokens, one document after another, until there are enough.
struct Pool<'a> {
    prompter: &'a Prompter,
    tokens: Vec<TokenId>,
    wanted: usize,
}

impl Pool<'_> {
    /// Tokenizing takes about a hundred times a text's size, so it goes in pieces.
    const PIECE_BYTES: usize = 32 << 10;

    fn is_full(&self) -> bool {
        self.tokens.len() >= self.wanted
    }

    fn add(&mut self, mut text: &str) -> Result<()> {
        while !text.is_empty() && !self.is_full() {
            let most = text.floor_char_boundary(Self::PIECE_BYTES);
            let end = text[..most].rfind(' ').filter(|&space| space > 0 && most < text.len()).unwrap_or(most);
            self.tokens.extend(self.prompter.tokenizer().encode(&text[..end])?);
            text = &text[end..];
        }
        Ok(())
    }
}
