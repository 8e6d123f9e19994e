//! Answers a list of prompts on one thread, with enough of them in the engine to fill its batch.

use std::collections::HashMap;
use std::mem::replace;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Sender, channel};

use anyhow::{Context, Result};
use halfbyte::internal::Prepared;
use halfbyte::{ChatRequest, Delta, Finish, Model, Reply};
use halfbyte_core::engine::GroupId;
use pyo3::{FromPyObject, IntoPyObject};

use crate::job::{PATIENCE, Worker};
use crate::json;
use crate::manner::{Manner, explain};
use crate::prompt::Sent;
use crate::trials::Trials;

/// No more prompts start while those in the engine hold this much of images: 400 MB.
const MAX_HELD_PIXELS: usize = 1 << 27;

static NEXT_GROUP: AtomicU64 = AtomicU64::new(0);

/// One call's prompts.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Call {
    prompts: Vec<Sent>,
    /// A [`Manner`] as JSON for each prompt, or one for all.
    manners: Vec<String>,
    /// Whether to post each token, or only whole answers.
    streams: bool,
    /// The hosts that images may be fetched from, if not all.
    hosts: Option<Vec<String>>,
    /// Whether to do without [`Trials`].
    trusts_schemas: bool,
}

/// A token, its logprob, and the likeliest tokens at its position with theirs.
type Scored = (u32, f32, Vec<(u32, f32)>);

/// What one answer has gained since the last update.
#[derive(Default, IntoPyObject)]
struct Update {
    index: usize,
    text: String,
    reasoning: String,
    /// Each one's id, name and arguments.
    tool_calls: Vec<(String, String, String)>,
    token_ids: Vec<u32>,
    logprobs: Vec<Scored>,
    prompt_tokens: usize,
    cached_tokens: usize,
    finish_reason: Option<&'static str>,
}

struct Running {
    reply: Reply,
    pixels: usize,
    /// Whether its thinking is part of its text.
    is_verbatim: bool,
    unposted: Update,
    posted_tokens: usize,
}

struct Batch<'a> {
    model: &'a Model,
    trials: &'a Trials,
    worker: &'a Worker,
    call: Call,
    requests: Vec<ChatRequest>,
    /// A list shares the engine with other callers as one of them.
    group: Option<GroupId>,
    started: usize,
    running: HashMap<usize, Running>,
    /// Gets a prompt's index for each of its events.
    wakes: Sender<usize>,
}

/// Posts an `update` for each answer, or for each token. The first failure ends them all.
pub fn run(model: &Model, trials: &Trials, call: Call, worker: &Worker) -> Result<()> {
    let request = |manner: &String| json::decode::<Manner>(manner)?.into_request(model.prompter().tokenizer());
    let requests = call.manners.iter().map(request).collect::<Result<_>>()?;
    let count = call.prompts.len();
    let group = (count > 1).then(|| GroupId(NEXT_GROUP.fetch_add(1, Ordering::Relaxed)));
    let (wakes, woken) = channel();
    let mut batch = Batch { model, trials, worker, call, requests, group, started: 0, running: HashMap::new(), wakes };

    batch.fill()?;
    // A bad prompt is found now, and not after hours of answers to those before it.
    for index in batch.started..count {
        batch.about(index, |batch| batch.prepare(index))?;
    }
    while !batch.running.is_empty() {
        worker.stop_if_cancelled();
        match woken.recv_timeout(PATIENCE) {
            Ok(index) => batch.about(index, |batch| batch.advance(index))?,
            // An engine that fails drops, unheard, the requests that it has not yet seen.
            Err(_) => model.engine().status().failure.map_or(Ok(()), Err)?,
        }
        batch.fill()?;
    }
    Ok(())
}

impl Batch<'_> {
    /// Does `work`, and says in its error which of several prompts it is about.
    fn about<T>(&mut self, index: usize, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = work(self);
        if self.call.prompts.len() > 1 { outcome.with_context(|| format!("prompt {index}")) } else { outcome }
    }

    /// Starts as many prompts as there is room for.
    fn fill(&mut self) -> Result<()> {
        let window = self.model.summary().limits.sequences_to_queue();
        while self.started < self.call.prompts.len()
            && self.running.len() < window
            && self.running.values().map(|running| running.pixels).sum::<usize>() < MAX_HELD_PIXELS
        {
            let index = self.started;
            self.about(index, |batch| batch.start(index))?;
            self.started += 1;
        }
        Ok(())
    }

    fn prepare(&mut self, index: usize) -> Result<Prepared> {
        self.worker.stop_if_cancelled();
        let request = own_or_shared(&mut self.requests, index);
        let prompt = self.call.prompts[index].encode(self.model, request, self.call.hosts.as_deref(), self.worker)?;
        let prepared = self.model.prepare(prompt, request).map_err(explain)?;
        if let Some(grammar) = prepared.grammar.as_ref().filter(|_| !self.call.trusts_schemas) {
            self.trials.check(grammar, self.worker)?;
        }
        Ok(prepared)
    }

    fn start(&mut self, index: usize) -> Result<()> {
        let mut prepared = self.prepare(index)?;
        prepared.sequence.group = self.group;
        let pixels = prepared.sequence.tiles.iter().map(|(_, tile)| tile.size[0] * tile.size[1]).sum();
        let unposted = Update { index, prompt_tokens: prepared.sequence.prompt.len(), ..Update::default() };
        let wakes = self.wakes.clone();
        let reply = self.model.start(prepared, move || _ = wakes.send(index)).map_err(explain)?;
        let is_verbatim = own_or_shared(&mut self.requests, index).verbatim;
        self.running.insert(index, Running { reply, pixels, is_verbatim, unposted, posted_tokens: 0 });
        Ok(())
    }

    /// Takes one of a prompt's events. Some may still come after a stop string has ended it.
    fn advance(&mut self, index: usize) -> Result<()> {
        let Some(running) = self.running.get_mut(&index) else { return Ok(()) };
        for delta in running.reply.advance()? {
            running.unposted.add(delta, running.is_verbatim);
        }
        let is_over = running.unposted.finish_reason.is_some();
        let has_new_token = running.reply.token_ids().len() > running.posted_tokens;
        if is_over || (self.call.streams && has_new_token) {
            self.worker.post("update", running.take_update());
        }
        if is_over {
            self.running.remove(&index);
        }
        Ok(())
    }
}

fn own_or_shared(requests: &mut [ChatRequest], index: usize) -> &mut ChatRequest {
    &mut requests[if requests.len() == 1 { 0 } else { index }]
}

impl Running {
    fn take_update(&mut self) -> Update {
        let Update { index, prompt_tokens, .. } = self.unposted;
        let update = replace(&mut self.unposted, Update { index, prompt_tokens, ..Update::default() });
        let token_ids = self.reply.token_ids()[self.posted_tokens..].to_vec();
        self.posted_tokens += token_ids.len();
        Update { token_ids, cached_tokens: self.reply.cached_tokens(), ..update }
    }
}

impl Update {
    fn add(&mut self, delta: Delta, is_verbatim: bool) {
        match delta {
            Delta::Text(text) => self.text += &text,
            Delta::Reasoning(text) if is_verbatim => self.text += &text,
            Delta::Reasoning(text) => self.reasoning += &text,
            Delta::Call(call) => self.tool_calls.push((call.id, call.name, call.arguments)),
            Delta::Logprobs(scored) => self.logprobs.extend(scored.into_iter().map(|(token, logprobs)| {
                (
                    token.0,
                    logprobs.actual,
                    logprobs.top.into_iter().map(|(token, logprob)| (token.0, logprob)).collect(),
                )
            })),
            Delta::Done(Finish::Length) => self.finish_reason = Some("length"),
            Delta::Done(Finish::ToolCalls) => self.finish_reason = Some("tool_calls"),
            Delta::Done(_) => self.finish_reason = Some("stop"),
            _ => {}
        }
    }
}
