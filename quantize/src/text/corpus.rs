//! Cuts a source's tokens into calibration windows and held-out ones.

use halfbyte_core::chat::Prompter;
use halfbyte_core::random::Random;
use halfbyte_core::{Error, Result, TokenId};
use serde::{Deserialize, Serialize};

use super::limits::{HELD_OUT_LENGTH, HELD_OUT_WINDOWS, SPREAD_TOKENS, max_file_bytes, needed_tokens};
use super::pool::Pool;
use super::{file, generated, hub};
use crate::job::Job;
use crate::settings::{Calibration, Listener, Progress, context};
use crate::text_source::TextSource;

#[derive(Serialize, Deserialize)]
pub struct Corpus {
    pub calibration: Vec<Vec<TokenId>>,
    pub held_out: Vec<Vec<TokenId>>,
    /// Where the held-out text is from, in words.
    pub held_out_from: String,
}

impl Corpus {
    pub fn gather(job: &Job, listener: Listener) -> Result<Self> {
        let config = job.config();
        let calibration = job.settings.scheme.calibration();
        let mut random = Random::new(job.settings.seed);
        let held_out_length = HELD_OUT_LENGTH.min(context(config)).max(2);
        let prompter = match job.folder.prompter() {
            Err(error) if calibration.is_none() => {
                listener(Progress::Notice(&format!("{error}. The report will be on random tokens")));
                let tokens = (0..held_out_length).map(|_| TokenId(random.below(config.vocabulary) as u32)).collect();
                return Ok(Self::held_out_only(tokens, "random tokens"));
            }
            prompter => prompter?,
        };
        let mut passage = prompter.tokenizer().encode_raw_prompt(include_str!("passage.txt"))?;
        passage.truncate(held_out_length);
        let mut corpus = Self::held_out_only(passage, "a built-in passage");
        let Some(calibration) = calibration else { return Ok(corpus) };

        let Calibration { samples, length, .. } = *calibration;
        let tokens = read_tokens(job, &prompter, calibration, listener)?;
        let bos = prompter.tokenizer().encode_raw_prompt("")?;
        let Some(spare) = tokens.len().checked_sub(samples * length) else {
            return Err(too_few_tokens(calibration, tokens.len()));
        };
        let held_out_windows = (spare / held_out_length).min(HELD_OUT_WINDOWS);
        let (sampled, held_out) = tokens.split_at(tokens.len() - held_out_windows * held_out_length);
        // A model that expects BOS needs it at the start of every window.
        let window = |tokens: &[TokenId]| bos.iter().chain(tokens).copied().take(tokens.len()).collect();
        // Each sample starts at random within a stride of its own, so that none overlap.
        let stride = sampled.len() / samples;
        for sample in 0..samples {
            let start = sample * stride + random.below(stride - length + 1);
            corpus.calibration.push(window(&sampled[start..start + length]));
        }
        if !held_out.is_empty() {
            corpus.held_out = held_out.chunks(held_out_length).map(window).collect();
            corpus.held_out_from = format!("more of {}", calibration.source);
        }
        Ok(corpus)
    }

    fn held_out_only(window: Vec<TokenId>, from: &str) -> Self {
        Self { calibration: Vec::new(), held_out: vec![window], held_out_from: from.into() }
    }
}

fn read_tokens(job: &Job, prompter: &Prompter, calibration: &Calibration, listener: Listener) -> Result<Vec<TokenId>> {
    let mut pool = Pool { prompter, tokens: Vec::new(), wanted: needed_tokens(calibration) };
    match &calibration.source {
        TextSource::Model => {
            return generated::generate(job, prompter, calibration.samples * calibration.length, listener);
        }
        TextSource::File(path) => {
            pool.wanted = pool.wanted.max(SPREAD_TOKENS);
            file::read(path, max_file_bytes(calibration), &mut pool)?;
        }
        TextSource::Hub(dataset) => hub::read(dataset, max_file_bytes(calibration), &mut pool)?,
    }
    Ok(pool.tokens)
}

fn too_few_tokens(Calibration { source, samples, length }: &Calibration, found: usize) -> Error {
    let name = if let TextSource::File(path) = source { path.display().to_string() } else { source.to_string() };
    let problem = format!(
        "has {found} tokens, but {samples} samples of {length} need {}; give more text, or lower --calib-samples or \
         --calib-seqlen",
        samples * length
    );
    Error::file(name, problem)
}
