//! `/v1/completions`.

use halfbyte_core::TokenId;
use halfbyte_core::engine::Logprobs;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fields::Fields;
use super::generate::Endpoint;
use super::options::{Delivery, HARMLESS, MAX_SEQUENCES, MAX_TOP_LOGPROBS, Options};
use super::tools::Demands;
use super::vocabulary::spell;
use crate::choices::{Job, Piece};
use crate::error::{ApiError, ApiResult};
use crate::format::Thinking;
use crate::served::Served;

/// OpenAI's default.
const USUAL_MAX_TOKENS: usize = 16;
/// Each entry of a top list takes about 100 bytes until the answer is sent.
const MAX_PROMPT_ENTRIES: usize = 4 << 20;

#[derive(Deserialize)]
#[serde(untagged)]
enum Prompt {
    Text(String),
    Tokens(Vec<TokenId>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, a list of token ids, or a list of either")]
enum Prompts {
    One(Prompt),
    Many(Vec<Prompt>),
}

pub struct Completions {
    lines: Vec<Line>,
    with_logprobs: bool,
    /// For each prompt: how many sequences run, and how many of them are returned.
    best_of: usize,
    n: usize,
}

/// One sequence's progress.
#[derive(Clone, Default)]
struct Line {
    /// The prompt's text and its tokens, until they have been sent.
    echo: Option<(String, Vec<TokenId>)>,
    /// In characters.
    offset: usize,
}

impl Endpoint for Completions {
    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;

    fn prepare(served: &Served, mut fields: Fields) -> ApiResult<(Self, Vec<Job>, Delivery)> {
        let mut options = Options::take(served, &mut fields)?;
        options.generate.max_tokens.get_or_insert(USUAL_MAX_TOKENS);
        let (n, top_logprobs) = (options.n, fields.within("logprobs", 0..=MAX_TOP_LOGPROBS)?);
        options.n = fields.within("best_of", n..=MAX_SEQUENCES)?.unwrap_or(n);
        if options.n > n && options.delivery != Delivery::Whole {
            return Err(fields.invalid("best_of", "cannot be streamed"));
        }
        let echo = fields.flag("echo")?;
        options.top_logprobs = top_logprobs.or((options.n > n).then_some(0));
        options.scores_prompt = echo && top_logprobs.is_some();
        options.grammar = Demands::take_format(&mut fields)?.grammar(served, Thinking::Off)?;
        let prompts = prompts(&mut fields, options.n)?;
        fields.only("suffix", &json!(""))?;
        fields.finish(HARMLESS)?;

        let (mut jobs, mut lines, mut entries) = (Vec::new(), Vec::new(), 0);
        for prompt in prompts {
            let (text, tokens) = prompt.read(served)?;
            entries +=
                if options.scores_prompt { options.n * tokens.len() * (2 + top_logprobs.unwrap_or(0)) } else { 0 };
            if entries > MAX_PROMPT_ENTRIES {
                return Err(ApiError::invalid(
                    "logprobs",
                    format_args!("would list over {MAX_PROMPT_ENTRIES} entries"),
                ));
            }
            jobs.extend(options.jobs(served, "prompt", &tokens.clone().into())?);
            lines.extend(vec![Line { echo: echo.then_some((text, tokens)), offset: 0 }; options.n]);
        }
        Ok((Self { lines, with_logprobs: top_logprobs.is_some(), best_of: options.n, n }, jobs, options.delivery))
    }

    fn render(served: &Served, mut fields: Fields) -> ApiResult<Value> {
        prompts(&mut fields, 1)?.into_iter().map(|prompt| Ok(json!({ "token_ids": prompt.read(served)?.1 }))).collect()
    }

    fn deltas(&mut self, served: &Served, piece: Piece) -> Vec<Value> {
        let (index, echoes) = (piece.index, self.lines[piece.index].echo.is_some());
        let says_something =
            echoes || !piece.text.is_empty() || !piece.scored.is_empty() || piece.finish_reason.is_some();
        Vec::from_iter(says_something.then(|| self.choice(served, piece, index)))
    }

    fn choices(mut self, served: &Served, mut wholes: Vec<Piece>) -> Vec<Value> {
        if self.best_of > self.n {
            let merit = |whole: &Piece| {
                let echo = self.lines[whole.index].echo.as_ref().filter(|_| self.with_logprobs);
                let answer = &whole.scored[echo.map_or(0, |(_, tokens)| tokens.len() - 1)..];
                answer.iter().map(|(_, odds)| odds.actual).sum::<f32>() / answer.len().max(1) as f32
            };
            wholes.chunks_mut(self.best_of).for_each(|rivals| rivals.sort_by(|a, b| merit(b).total_cmp(&merit(a))));
        }
        let (best_of, n) = (self.best_of, self.n);
        let kept = wholes.into_iter().enumerate().filter(|(place, _)| place % best_of < n);
        kept.enumerate().map(|(index, (_, whole))| self.choice(served, whole, index)).collect()
    }
}

/// Each is to run `n` times.
fn prompts(fields: &mut Fields, n: usize) -> ApiResult<Vec<Prompt>> {
    let prompts = match fields.require("prompt")? {
        Prompts::One(prompt) => vec![prompt],
        Prompts::Many(prompts) => prompts,
    };
    if prompts.len() * n > MAX_SEQUENCES {
        return Err(fields.invalid("prompt", format_args!("times `n` may ask for at most {MAX_SEQUENCES} sequences")));
    }
    Ok(prompts)
}

impl Prompt {
    fn read(self, served: &Served) -> ApiResult<(String, Vec<TokenId>)> {
        match self {
            Self::Text(text) => {
                served.check_length("prompt", &text)?;
                let tokens = served.tokenizer().encode_raw_prompt(&text)?;
                Ok((text, tokens))
            }
            // One that is too long is refused next, so it need not be spelled out.
            Self::Tokens(tokens) if tokens.len() > served.model.session_len() => Ok((String::new(), tokens)),
            Self::Tokens(tokens) => Ok((served.tokenizer().decode(&tokens)?, tokens)),
        }
    }
}

impl Completions {
    fn choice(&mut self, served: &Served, piece: Piece, index: usize) -> Value {
        let line = &mut self.lines[piece.index];
        let (prompt, tokens) = line.echo.take().unwrap_or_default();
        // Nothing comes before the first token, so it has no odds.
        let scored = tokens.first().map(|&first| (first, None)).into_iter();
        let scored = scored.chain(piece.scored.iter().map(|(token, odds)| (*token, Some(odds))));
        let logprobs = self.with_logprobs.then(|| logprobs(served, scored, &mut line.offset));
        json!({ "index": index, "text": prompt + &piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason })
    }
}

fn logprobs<'a>(
    served: &Served,
    scored: impl Iterator<Item = (TokenId, Option<&'a Logprobs>)>,
    offset: &mut usize,
) -> Value {
    let (mut texts, mut actuals, mut tops, mut offsets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (token, odds) in scored {
        let (text, bytes) = spell(served, token);
        offsets.push(*offset);
        // Every character has one byte that is not a continuation.
        *offset += bytes.iter().filter(|&&byte| byte & 0xC0 != 0x80).count();
        texts.push(text);
        actuals.push(odds.map(|odds| odds.actual));
        // As OpenAI's does, the list always has the actual token.
        let listed = odds.map(|odds| odds.top.iter().copied().chain([(token, odds.actual)]));
        tops.push(
            listed.map(|all| Map::from_iter(all.map(|(token, logprob)| (spell(served, token).0, logprob.into())))),
        );
    }
    json!({ "tokens": texts, "token_logprobs": actuals, "top_logprobs": tops, "text_offset": offsets })
}
