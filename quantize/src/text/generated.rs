//! Text that the model generates itself, with its weights rounded to 4 bits so that it fits and is quick.

use halfbyte::Quantize;
use halfbyte::internal::{Workload, compile};
use halfbyte_core::chat::{ChatRequest, Message, Prompter};
use halfbyte_core::engine::{Event, Request, RequestId};
use halfbyte_core::random::{Random, draw};
use halfbyte_core::sampling::SamplingParams;
use halfbyte_core::{Result, TokenId};
use pollster::block_on;

use crate::job::Job;
use crate::settings::{Listener, Progress, STEP_ROWS, context};

/// Sequences that are generated at once.
pub const BATCH: usize = 16;
/// The tokens in each sequence. Longer ones would take more memory and time, and small models ramble in them.
pub const SEQUENCE_TOKENS: usize = 256;
/// With no truncation either, so that the text has the rare tokens that real text has.
const TEMPERATURE: f32 = 1.1;
const CHAT_PERIOD: u64 = 4;

/// Generates `tokens` tokens. Every fourth sequence is a chat, both sides of it. The rest go on from a random token.
pub(super) fn generate(job: &Job, prompter: &Prompter, tokens: usize, listener: Listener) -> Result<Vec<TokenId>> {
    let config = job.config();
    let length = SEQUENCE_TOKENS.min(context(config));
    let mut options = job.settings.load.clone();
    options.quantize = Some(Quantize::Int4);
    options.session_len = length.try_into().ok();
    let workload = Workload {
        kv_tokens: Some(BATCH * SEQUENCE_TOKENS),
        rows: Some(STEP_ROWS),
        output_rows: Some(BATCH),
        ..Workload::default()
    };
    let (mut engine, _) = compile(job.folder, &options, workload)?.into_engine();

    let vocabulary = prompter.tokenizer().vocabulary().min(config.vocabulary);
    let real_tokens = Some((0..vocabulary as u32).map(TokenId).collect());
    let chat_prefix = chat_prefix(prompter).filter(|prefix| prefix.len() < length / 2);
    let mut random = Random::new(job.settings.seed);
    let mut sequences = Vec::new();
    let mut done = 0;
    for index in 0..tokens.div_ceil(length) as u64 {
        // Vocabularies list their common tokens first.
        let common_token = TokenId(random.below(vocabulary.div_ceil(4)) as u32);
        let prompt = match &chat_prefix {
            Some(prefix) if index % CHAT_PERIOD == 1 => prefix.clone(),
            _ => vec![common_token],
        };
        let sampling = SamplingParams {
            temperature: TEMPERATURE,
            top_k: 0,
            seed: draw(job.settings.seed, index),
            ..SamplingParams::default()
        };
        done += prompt.len();
        sequences.push(prompt.clone());
        engine.add(
            RequestId(index),
            Request { prompt, max_tokens: length, sampling, allowed: real_tokens.clone(), ..Request::default() },
        )?;
    }
    while engine.stats().requests > 0 {
        for (RequestId(index), event) in block_on(engine.step())? {
            match event {
                Event::Token(token) => sequences[index as usize].push(token),
                Event::Failed(error) => return Err(error),
                _ => continue,
            }
            done += 1;
        }
        listener(Progress::Step { task: "writing text", done, total: sequences.len() * length });
    }
    Ok(sequences.concat().into_iter().take(tokens).collect())
}

/// A rendered chat as far as the user's first word.
fn chat_prefix(prompter: &Prompter) -> Option<Vec<TokenId>> {
    const PLACEHOLDER: &str = "\u{FFFC}";
    let text = prompter.render(&ChatRequest::new(vec![Message::user(PLACEHOLDER)]), Default::default()).ok()?;
    prompter.tokenizer().encode(text.split_once(PLACEHOLDER)?.0).ok().filter(|tokens| !tokens.is_empty())
}
