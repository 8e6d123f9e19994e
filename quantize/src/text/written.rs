//! Text that the model writes itself, rounded plainly to 4 bits so that it fits and is quick.

use halfbyte::Quantize;
use halfbyte::internal::{Workload, compile};
use halfbyte_core::chat::Prompter;
use halfbyte_core::engine::{Event, Request, RequestId};
use halfbyte_core::gpu::MAX_SHORTLIST;
use halfbyte_core::random::{Random, draw};
use halfbyte_core::sampling::SamplingParams;
use halfbyte_core::text::Chat;
use halfbyte_core::{Result, TokenId};
use pollster::block_on;
use serde_json::json;

use crate::conversion::Job;
use crate::runner::STEP_ROWS;
use crate::settings::{Listener, Progress, context};

/// Pieces that are written at once.
pub const BATCH: usize = 16;
/// The tokens in each. Longer ones would take more memory and time, and small models ramble in them.
pub const PIECE: usize = 256;

/// Every other piece is a chat, both sides of it. The rest go on from a random token.
pub(super) fn write(job: &Job, prompter: &Prompter, tokens: usize, listener: Listener) -> Result<Vec<TokenId>> {
    let (config, mut options) = (&job.folder.checkpoint.config, job.settings.load.clone());
    let length = PIECE.min(context(config));
    (options.quantize, options.session_len) = (Some(Quantize::Int4), length.try_into().ok());
    let workload = Workload {
        kv_tokens: Some(BATCH * PIECE),
        rows: Some(STEP_ROWS),
        output_rows: Some(BATCH),
        ..Workload::default()
    };
    let (mut engine, _) = compile(job.folder, &options, workload)?.into_engine();

    let (vocabulary, mut random) =
        (prompter.tokenizer().vocabulary().min(config.vocabulary), Random::new(job.settings.seed));
    let (users_turn, real_tokens) = (
        users_turn(prompter).filter(|opening| opening.len() < length / 2),
        (0..vocabulary as u32).map(TokenId).collect(),
    );
    let (mut pieces, mut done, real_tokens) = (Vec::new(), 0, Some(real_tokens));
    for index in 0..tokens.div_ceil(length) as u64 {
        // Vocabularies list their common tokens first.
        let any_word = vec![TokenId(random.below(vocabulary.div_ceil(4)) as u32)];
        let prompt = users_turn.clone().filter(|_| index % 2 == 1).unwrap_or(any_word);
        let sampling = SamplingParams {
            temperature: 1.0,
            top_k: MAX_SHORTLIST,
            seed: draw(job.settings.seed, index),
            ..SamplingParams::default()
        };
        done += prompt.len();
        pieces.push(prompt.clone());
        engine.add(
            RequestId(index),
            Request { prompt, max_tokens: length, sampling, allowed: real_tokens.clone(), ..Request::default() },
        )?;
    }
    while engine.stats().requests > 0 {
        for (RequestId(index), event) in block_on(engine.step())? {
            match event {
                Event::Token(token) => pieces[index as usize].push(token),
                Event::Failed(error) => return Err(error),
                _ => continue,
            }
            done += 1;
        }
        listener(Progress::Step { task: "writing text", done, total: pieces.len() * length });
    }
    Ok(pieces.concat().into_iter().take(tokens).collect())
}

/// A chat as far as the user's first word.
fn users_turn(prompter: &Prompter) -> Option<Vec<TokenId>> {
    const MARK: &str = "\u{FFFC}";
    let messages = &[json!({ "role": "user", "content": MARK })];
    let text = prompter.render(&Chat { messages, tools: None, variables: None, now: Default::default() }).ok()?;
    prompter.tokenizer().encode(text.split_once(MARK)?.0).ok().filter(|tokens| !tokens.is_empty())
}
