//! Runs a request's sequences, each in a task, and merges what they say. Dropping that cancels them all.
//!
//! A task never waits for the client, so one that reads slowly holds no pages for longer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use halfbyte::internal::{RequestHandle, stopped};
use halfbyte_core::TokenId;
use halfbyte_core::chat::Answer;
use halfbyte_core::engine::{Event, FinishReason, Logprobs, Request};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::backlog::Backlog;
use crate::error::ApiResult;
use crate::grammar::Guide;
use crate::record::Record;

/// One sequence, checked and ready.
pub struct Job {
    pub request: Request,
    pub answer: Answer,
    /// Whether it has the prompt of the job before it.
    pub repeats_prompt: bool,
}

/// The new output of one sequence. The outputs of one index come in order.
pub struct SequenceOutput {
    pub index: usize,
    pub text: String,
    /// New tokens, a prompt's too, if their log-probabilities were asked for.
    pub scored: Vec<(TokenId, Logprobs)>,
    pub finish_reason: Option<FinishReason>,
}

pub struct Choices {
    outputs: UnboundedReceiver<ApiResult<SequenceOutput>>,
    unfinished: usize,
    pub backlog: Arc<Backlog>,
    _tasks: JoinSet<()>,
}

impl Choices {
    /// `guides` has one for each job, or none.
    pub fn start(record: &Arc<Record>, jobs: Vec<Job>, guides: Vec<Guide>) -> Self {
        let (sender, outputs) = unbounded_channel();
        let mut tasks = JoinSet::new();
        let unfinished = jobs.len();
        let mut prefill_done = watch::channel(()).1;
        let backlog = Arc::new(Backlog::default());
        let group = (jobs.len() > 1).then(|| record.state.new_group());
        let mut guides = guides.into_iter();
        for (index, mut job) in jobs.into_iter().enumerate() {
            job.request.group = group;
            let guide = guides.next();
            let prefilling = (!job.repeats_prompt).then(|| watch::Sender::new(()));
            if let Some(prefilling) = &prefilling {
                prefill_done = prefilling.subscribe();
            }
            let mut prefill_done = prefill_done.clone();
            let sender = sender.clone();
            let task = Task {
                record: Arc::clone(record),
                index,
                prefilling,
                outputs: sender.clone(),
                backlog: Arc::clone(&backlog),
            };
            tasks.spawn(async move {
                // A repeat waits for the first sequence's prefill, to find the prompt in the prefix cache.
                if job.repeats_prompt {
                    prefill_done.changed().await.ok();
                }
                if let Err(error) = task.run(job, guide).await {
                    sender.send(Err(error)).ok();
                }
            });
        }
        Self { outputs, unfinished, backlog, _tasks: tasks }
    }

    /// `None` once every sequence has finished.
    pub async fn next(&mut self) -> ApiResult<Option<SequenceOutput>> {
        if self.unfinished == 0 {
            return Ok(None);
        }
        let output = self.outputs.recv().await.ok_or_else(stopped)??;
        self.unfinished -= usize::from(output.finish_reason.is_some());
        Ok(Some(output))
    }
}

struct Task {
    record: Arc<Record>,
    index: usize,
    /// Held by the first sequence of a prompt until its prefill is done.
    prefilling: Option<watch::Sender<()>>,
    outputs: UnboundedSender<ApiResult<SequenceOutput>>,
    backlog: Arc<Backlog>,
}

pub struct CancelOnDrop(pub RequestHandle);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Task {
    async fn run(mut self, Job { request, mut answer, .. }: Job, mut guide: Option<Guide>) -> ApiResult<()> {
        let state = Arc::clone(&self.record.state);
        let prompt_tokens = request.prompt.len();
        // A position's logprobs are those of the token after it.
        let mut unscored =
            VecDeque::from_iter(request.logits_from.iter().flat_map(|from| &request.prompt[from + 1..]).copied());
        let mut scored = Vec::new();
        let mut next_logprobs = None;
        let mut last_token_at = None;
        let (listener, mut events) = unbounded_channel();
        let handle = CancelOnDrop(state.model.engine().submit(request, move |event| drop(listener.send(event)))?);
        guide = send_mask(guide, None, &handle.0).await?;

        while answer.finish_reason.is_none() {
            let event = events.recv().await.flatten().ok_or_else(stopped)?;
            if let Event::Logprobs(logprobs) = event {
                self.backlog.add(&logprobs)?;
                match unscored.pop_front() {
                    Some(token) => scored.push((token, logprobs)),
                    None => next_logprobs = Some(logprobs),
                }
                continue;
            }
            let token = if let Event::Token(token) = event { Some(token) } else { None };
            let text = answer.take(event)?;
            if token.is_none() && answer.finish_reason.is_none() {
                continue;
            }
            match last_token_at.replace(Instant::now()) {
                None => self.count_prompt(prompt_tokens, answer.cached_tokens),
                Some(last) if token.is_some() => state.metrics.next_token.observe(last.elapsed().as_secs_f64()),
                Some(_) => {}
            }
            if token.is_some() {
                self.record.stats().output_tokens += 1;
                state.metrics.output_tokens.inc();
                scored.extend(token.zip(next_logprobs.take()));
            }
            scored.shrink_to_fit();
            let finish_reason = answer.finish_reason;
            let output = SequenceOutput { index: self.index, text, scored: std::mem::take(&mut scored), finish_reason };
            self.outputs.send(Ok(output)).ok();
            if finish_reason.is_none() {
                guide = send_mask(guide, token, &handle.0).await?;
            }
        }
        Ok(())
    }

    /// Counts a prompt once, as OpenAI does, however many choices it has.
    fn count_prompt(&mut self, tokens: usize, cached: usize) {
        self.record.count_first_result();
        if self.prefilling.take().is_some() {
            self.record.count_prompt(tokens, cached);
        }
    }
}

/// Moves a grammar past `token` and sends the engine its next mask.
async fn send_mask(guide: Option<Guide>, token: Option<TokenId>, handle: &RequestHandle) -> ApiResult<Option<Guide>> {
    let Some(guide) = guide else { return Ok(None) };
    let handle = handle.clone();
    guide.advance(token, move |mask| handle.guide(mask)).await.map(Some)
}
