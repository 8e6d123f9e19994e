//! Runs a request's sequences, each in a task, and merges what they say. Dropping that cancels them all.
//!
//! A task never waits for the client, so one that reads slowly holds no pages for longer.

use std::sync::Arc;
use std::time::Instant;

use halfbyte::internal::{CancelOnDrop, RequestHandle, stopped};
use halfbyte_core::TokenId;
use halfbyte_core::chat::{Answer, Delta, Finish};
use halfbyte_core::engine::{Event, Logprobs, Request};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::backlog::Backlog;
use crate::error::{ApiResult, FieldNames};
use crate::grammar::Guide;
use crate::record::Record;
use crate::threads;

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
    /// All but the log-probabilities, which stand apart so that pieces of text can be joined.
    pub deltas: Vec<Delta>,
    /// New tokens, a prompt's too, if their log-probabilities were asked for.
    pub scored: Vec<(TokenId, Logprobs)>,
}

impl SequenceOutput {
    pub fn new(index: usize, mut deltas: Vec<Delta>) -> Self {
        let mut scored = Vec::new();
        deltas.retain_mut(|delta| {
            let Delta::Logprobs(tokens) = delta else { return true };
            scored = std::mem::take(tokens);
            false
        });
        Self { index, deltas, scored }
    }

    pub fn append(&mut self, later: Self) {
        later.deltas.into_iter().for_each(|delta| delta.append_to(&mut self.deltas));
        self.scored.extend(later.scored);
    }

    /// How the sequence ended, if this is its last output.
    pub fn finish(&self) -> Option<&Finish> {
        if let Some(Delta::Done(finish)) = self.deltas.last() { Some(finish) } else { None }
    }
}

/// OpenAI's word for how a sequence ended.
pub fn finish_name(finish: &Finish) -> &'static str {
    match finish {
        Finish::Length => "length",
        Finish::ToolCalls => "tool_calls",
        _ => "stop",
    }
}

pub struct Choices {
    outputs: UnboundedReceiver<ApiResult<SequenceOutput>>,
    unfinished: usize,
    pub backlog: Arc<Backlog>,
    _tasks: JoinSet<()>,
}

impl Choices {
    /// `guides` has one for each job, or none.
    pub fn start(record: &Arc<Record>, jobs: Vec<Job>, guides: Vec<Guide>, names: FieldNames) -> Self {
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
            job.request.guided = guide.is_some();
            let prefilling = (!job.repeats_prompt).then(|| watch::Sender::new(()));
            if let Some(prefilling) = &prefilling {
                prefill_done = prefilling.subscribe();
            }
            let mut prefill_done = prefill_done.clone();
            let mut task = Task {
                record: Arc::clone(record),
                index,
                names,
                prefilling,
                outputs: sender.clone(),
                backlog: Arc::clone(&backlog),
                finish_reason: "abort",
            };
            tasks.spawn(async move {
                // A repeat waits for the first sequence's prefill, to find the prompt in the prefix cache.
                if job.repeats_prompt {
                    prefill_done.changed().await.ok();
                }
                if let Err(error) = task.run(job, guide).await {
                    task.finish_reason = "error";
                    task.outputs.send(Err(error)).ok();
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
        self.unfinished -= usize::from(output.finish().is_some());
        Ok(Some(output))
    }
}

struct Task {
    record: Arc<Record>,
    index: usize,
    names: FieldNames,
    /// Held by the first sequence of a prompt until its prefill is done.
    prefilling: Option<watch::Sender<()>>,
    outputs: UnboundedSender<ApiResult<SequenceOutput>>,
    backlog: Arc<Backlog>,
    /// What the sequence is counted as, if the task ends now.
    finish_reason: &'static str,
}

impl Drop for Task {
    fn drop(&mut self) {
        self.record.state.metrics.finished.get_or_create(&[("reason", self.finish_reason)]).inc();
    }
}

impl Task {
    async fn run(&mut self, Job { request, mut answer, .. }: Job, mut guide: Option<Guide>) -> ApiResult<()> {
        let state = Arc::clone(&self.record.state);
        let prompt_tokens = request.prompt.len();
        let mut last_token_at = None;
        let (listener, mut events) = unbounded_channel();
        let handle = CancelOnDrop(state.model.engine().submit(request, move |event| drop(listener.send(event)))?);
        guide = send_mask(guide, None, &handle.0).await?;

        while answer.finish_reason.is_none() {
            let event = events.recv().await.flatten().ok_or_else(stopped)?;
            if let Event::Logprobs(logprobs) = &event {
                self.backlog.add(logprobs)?;
            }
            let token = if let Event::Token(token) = event { Some(token) } else { None };
            let earlier_reasoning_tokens = answer.reasoning_tokens();
            let take = move || (answer.take(event), answer);
            let deltas;
            // Under a grammar, any token may end JSON that is then checked against its schema, which can take long.
            (deltas, answer) = if guide.is_some() { threads::run(take).await? } else { take() };
            let deltas = deltas.map_err(|problem| self.names.refuse(problem))?;
            if token.is_none() && answer.finish_reason.is_none() {
                continue;
            }
            match last_token_at.replace(Instant::now()) {
                None => self.count_prompt(&handle.0, prompt_tokens, answer.cached_tokens),
                Some(last) if token.is_some() => state.metrics.next_token.observe(last.elapsed().as_secs_f64()),
                Some(_) => {}
            }
            if token.is_some() {
                let mut stats = self.record.stats();
                stats.output_tokens += 1;
                stats.reasoning_tokens += answer.reasoning_tokens() - earlier_reasoning_tokens;
                state.metrics.output_tokens.inc();
            }
            let output = SequenceOutput::new(self.index, deltas);
            self.finish_reason = output.finish().map_or(self.finish_reason, finish_name);
            self.outputs.send(Ok(output)).ok();
            if answer.finish_reason.is_none() {
                guide = send_mask(guide, token, &handle.0).await?;
            }
        }
        Ok(())
    }

    /// Counts a prompt once, as OpenAI does, however many choices it has.
    fn count_prompt(&mut self, sequence: &RequestHandle, tokens: usize, cached: usize) {
        self.record.count_first_result(sequence);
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
