//! Runs a request's sequences, each in a task, and merges what they say. Dropping that cancels them all.
//!
//! A task never waits for the client, so one that reads slowly holds no pages for longer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use halfbyte::internal::{RequestHandle, stopped};
use halfbyte_core::TokenId;
use halfbyte_core::chat::Answer;
use halfbyte_core::engine::{Event, FinishReason, Logprobs, Request};
use halfbyte_core::sampling::TokenMask;
use llguidance::Matcher;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::task::{JoinSet, spawn_blocking};

use crate::error::{ApiError, ApiResult};
use crate::record::Record;

/// One sequence, checked and ready.
pub struct Job {
    pub request: Request,
    pub answer: Answer,
    pub grammar: Option<Matcher>,
    /// Whether it has the prompt of the job before it.
    pub repeats_prompt: bool,
}

/// News of one sequence. Those of one index come in order.
pub struct Piece {
    pub index: usize,
    pub text: String,
    /// New tokens, a prompt's too, if their log-probabilities were asked for.
    pub scored: Vec<(TokenId, Logprobs)>,
    pub finish_reason: Option<FinishReason>,
}

pub struct Choices {
    pieces: UnboundedReceiver<ApiResult<Piece>>,
    unfinished: usize,
    _tasks: JoinSet<()>,
    _seats: OwnedSemaphorePermit,
}

impl Choices {
    pub fn start(record: &Arc<Record>, jobs: Vec<Job>, seats: OwnedSemaphorePermit) -> Self {
        let ((sender, pieces), mut tasks, unfinished) = (unbounded_channel(), JoinSet::new(), jobs.len());
        let mut prompt_read = watch::channel(()).1;
        for (index, job) in jobs.into_iter().enumerate() {
            let reading = (!job.repeats_prompt).then(|| {
                let reading = watch::Sender::new(());
                prompt_read = reading.subscribe();
                reading
            });
            let (mut prompt_read, sender) = (prompt_read.clone(), sender.clone());
            let task = Task { record: Arc::clone(record), index, reading, pieces: sender.clone() };
            tasks.spawn(async move {
                // Until the prompt is in the prefix cache.
                if job.repeats_prompt {
                    prompt_read.changed().await.ok();
                }
                if let Err(error) = task.run(job).await {
                    sender.send(Err(error)).ok();
                }
            });
        }
        Self { pieces, unfinished, _tasks: tasks, _seats: seats }
    }

    /// `None` once every sequence has finished.
    pub async fn next(&mut self) -> ApiResult<Option<Piece>> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let piece = self.pieces.recv().await.ok_or_else(stopped)??;
        self.unfinished -= usize::from(piece.finish_reason.is_some());
        Ok(Some(piece))
    }
}

struct Task {
    record: Arc<Record>,
    index: usize,
    /// Held by the first sequence of a prompt until that has been read.
    reading: Option<watch::Sender<()>>,
    pieces: UnboundedSender<ApiResult<Piece>>,
}

struct CancelOnDrop(RequestHandle);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Task {
    async fn run(mut self, Job { request, mut answer, mut grammar, .. }: Job) -> ApiResult<()> {
        let (served, prompt_tokens) = (Arc::clone(&self.record.served), request.prompt.len());
        // Odds are of the token after their position.
        let mut unscored =
            VecDeque::from_iter(request.logits_from.iter().flat_map(|from| &request.prompt[from + 1..]).copied());
        let (mut scored, mut next_odds, mut last_token) = (Vec::new(), None, None);
        let (listener, mut events) = unbounded_channel();
        let handle = CancelOnDrop(served.model.engine().submit(request, move |event| drop(listener.send(event)))?);
        grammar = guide(grammar, None, &handle.0).await?;

        while answer.finish_reason.is_none() {
            let event = events.recv().await.flatten().ok_or_else(stopped)?;
            if let Event::Logprobs(odds) = event {
                match unscored.pop_front() {
                    Some(token) => scored.push((token, odds)),
                    None => next_odds = Some(odds),
                }
                continue;
            }
            let token = if let Event::Token(token) = event { Some(token) } else { None };
            let text = answer.take(event)?;
            if token.is_none() && answer.finish_reason.is_none() {
                continue;
            }
            match last_token.replace(Instant::now()) {
                None => self.count_prompt(prompt_tokens, answer.cached_tokens),
                Some(last) if token.is_some() => served.metrics.next_token.observe(last.elapsed().as_secs_f64()),
                Some(_) => {}
            }
            if token.is_some() {
                self.record.tally().output_tokens += 1;
                served.metrics.output_tokens.inc();
                scored.extend(token.zip(next_odds.take()));
            }
            let (index, finish_reason) = (self.index, answer.finish_reason);
            self.pieces.send(Ok(Piece { index, text, scored: std::mem::take(&mut scored), finish_reason })).ok();
            if finish_reason.is_none() {
                grammar = guide(grammar, token, &handle.0).await?;
            }
        }
        Ok(())
    }

    /// As OpenAI does, it counts a prompt once however many choices it has.
    fn count_prompt(&mut self, tokens: usize, cached: usize) {
        let (wait, metrics, mut tally) =
            (self.record.arrived.elapsed(), &self.record.served.metrics, self.record.tally());
        if tally.first_token.is_none() {
            tally.first_token = Some(wait);
            metrics.first_token.observe(wait.as_secs_f64());
        }
        if self.reading.take().is_some() {
            (tally.prompt_tokens, tally.cached_tokens) = (tally.prompt_tokens + tokens, tally.cached_tokens + cached);
            metrics.prompt_tokens.inc_by(tokens as u64);
            metrics.cached_tokens.inc_by(cached as u64);
        }
    }
}

/// Moves a grammar past `token` and sends the engine its next mask. That can take milliseconds, so it has a thread.
async fn guide(grammar: Option<Matcher>, token: Option<TokenId>, handle: &RequestHandle) -> ApiResult<Option<Matcher>> {
    let (Some(mut grammar), handle) = (grammar, handle.clone()) else { return Ok(None) };
    let advanced = spawn_blocking(move || {
        token.map_or(Ok(()), |token| grammar.consume_token(token.0))?;
        grammar.compute_mask_or_eos().map(|mask| {
            handle.guide(TokenMask::from_words(mask.as_slice()));
            Some(grammar)
        })
    });
    advanced.await?.map_err(|cause| {
        ApiError::new(
            StatusCode::BAD_REQUEST,
            format_args!("the schema is too complex to enforce ({cause}); simplify it"),
        )
    })
}
