//! Several backends as one: a thread for each rank, which all get every step. The host joins their logits and samples.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use halfbyte_core::backend::{Executor, Profile, ProgramId, Registry, StepTimeout, Ticket};
use halfbyte_core::communicator::Communicator;
use halfbyte_core::load::{Compiled, Summary};
use halfbyte_core::models::Shard;
use halfbyte_core::step::{Output, OutputRow, RowOutput, Step};
use halfbyte_core::{Error, Pending, Result, ready};

const TIMEOUT_VARIABLE: &str = "HALFBYTE_TP_TIMEOUT";
/// How long the ranks get to close after a failure. One that has stalled is left behind.
const CLOSING_TIME: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce(&mut dyn Executor) + Send>;
type Answer<T> = (usize, Result<T>);

struct Rank {
    shard: Shard,
    program: ProgramId,
    jobs: Sender<Job>,
}

struct Ranks {
    ranks: Vec<Rank>,
    threads: Vec<JoinHandle<()>>,
    /// Only to fail the group, and to ask whether it has.
    group: Communicator,
    timeout: StepTimeout,
    outputs: Registry<Output>,
    /// Whether each rank's first tap is its part of the logits.
    has_head: bool,
}

/// Runs `load` for each shard on a thread of its own, since a backend need not be `Send`.
pub fn start(
    shards: Vec<Shard>,
    step_timeout: Option<Duration>,
    load: impl Fn(&Shard, Communicator) -> Result<Compiled> + Send + Sync + 'static,
) -> Result<Compiled> {
    let communicators = Communicator::group(shards.len());
    let timeout = StepTimeout::from_environment(TIMEOUT_VARIABLE)?;
    let mut all = Ranks {
        ranks: Vec::new(),
        threads: Vec::new(),
        group: communicators[0].clone(),
        timeout: step_timeout.map_or(timeout, |given| timeout.given(given)),
        outputs: Registry::default(),
        has_head: true,
    };
    let load = Arc::new(load);
    let (announce, loaded) = channel();
    for (shard, communicator) in shards.into_iter().zip(communicators) {
        let rank = shard.rank;
        let (jobs, inbox) = channel::<Job>();
        all.ranks.push(Rank { shard: shard.clone(), program: ProgramId(0), jobs });
        let load = Arc::clone(&load);
        let announce = announce.clone();
        let work = move || match guarded(&communicator, || load(&shard, communicator.clone())) {
            Ok(Compiled { mut backend, program, vision_encoder, pooler, drafter, summary }) => {
                announce.send((rank, Ok((program, vision_encoder, pooler, drafter, summary)))).ok();
                for job in inbox {
                    job(&mut *backend);
                }
            }
            Err(error) => drop(announce.send((rank, Err(error)))),
        };
        let cannot_start = |cause| Error::Backend(format!("cannot start a thread for rank {rank}: {cause}"));
        let thread = thread::Builder::new().name(format!("halfbyte-rank-{rank}")).spawn(work);
        all.threads.push(thread.map_err(|cause| all.group.fail(cannot_start(cause)))?);
    }

    let mut loaded = all.collect(&loaded, all.ranks.len(), Duration::MAX)?;
    for (rank, (program, ..)) in all.ranks.iter_mut().zip(&loaded) {
        rank.program = program.id;
    }
    let (program, vision_encoder, pooler, drafter, first) = loaded.remove(0);
    all.has_head = first.has_head;
    let mut summary = loaded.into_iter().map(|(.., summary)| summary).fold(first, join_summaries);
    summary.device = format!("{} ranks: {}", all.ranks.len(), summary.device);
    Ok(Compiled { backend: Box::new(all), program, vision_encoder, pooler, drafter, summary })
}

/// An error or a panic in `work` fails the group, so that no other rank waits for this one.
fn guarded<T>(communicator: &Communicator, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let bug = |_| Err(Error::Backend(format!("rank {} has a bug, and stopped", communicator.rank)));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(bug).map_err(|error| communicator.fail(error))
}

fn join_summaries(mut all: Summary, one: Summary) -> Summary {
    if !all.device.contains(&one.device) {
        all.device = format!("{} + {}", one.device.split(';').next().unwrap_or_default(), all.device);
    }
    for (known, own) in [(&mut all.kernels, one.kernels), (&mut all.notices, one.notices)] {
        known.extend(Vec::from_iter(own.into_iter().filter(|each| !known.contains(each))));
    }
    all.resident_bytes += one.resident_bytes;
    all.bytes_per_token += one.bytes_per_token;
    all.kv_budget_bytes += one.kv_budget_bytes;
    all.kv_bytes_per_token += one.kv_bytes_per_token;
    all.slot_bytes += one.slot_bytes;
    all
}

impl Ranks {
    /// The answers of the first `count` ranks in order, or the first failure without waiting for the rest.
    fn collect<T>(&self, answers: &Receiver<Answer<T>>, count: usize, timeout: Duration) -> Result<Vec<T>> {
        let start = Instant::now();
        let mut found = Vec::from_iter((0..count).map(|_| None));
        while let Some(missing) = found.iter().position(Option::is_none) {
            let (rank, answer) = answers.recv_timeout(timeout.saturating_sub(start.elapsed())).map_err(|cause| {
                self.group.fail(Error::Backend(match cause {
                    RecvTimeoutError::Disconnected => format!("rank {missing} has stopped; load the model again"),
                    RecvTimeoutError::Timeout => format!(
                        "the ranks did not finish a step in {} s; check the devices, or raise {}",
                        timeout.as_secs_f64(),
                        self.timeout.setting
                    ),
                }))
            })?;
            found[rank] = Some(answer?);
        }
        Ok(found.into_iter().flatten().collect())
    }

    /// Gives each task to the rank of its index, and waits for all.
    fn ask<T: Send + 'static>(
        &self,
        tasks: Vec<impl FnOnce(&mut dyn Executor) -> Result<T> + Send + 'static>,
    ) -> Result<Vec<T>> {
        self.group.check()?;
        let (reply, answers) = channel();
        let count = tasks.len();
        for (rank, task) in tasks.into_iter().enumerate() {
            let reply = reply.clone();
            let mut communicator = self.group.clone();
            communicator.rank = rank;
            let blame = move |error| Error::Backend(format!("rank {rank}: {error}"));
            let job = move |backend: &mut dyn Executor| {
                reply.send((rank, guarded(&communicator, || task(backend).map_err(blame)))).ok();
            };
            self.ranks[rank].jobs.send(Box::new(job)).ok();
        }
        drop(reply);
        self.collect(&answers, count, self.timeout.limit)
    }

    fn run(&self, program: ProgramId, step: &Step) -> Result<Output> {
        let task = |program, step: Step| {
            move |backend: &mut dyn Executor| {
                let ticket = backend.submit(program, &step)?;
                pollster::block_on(backend.read(ticket))
            }
        };
        // Any other program is the vision tower or a drafter, which only the first rank has.
        if program != self.ranks[0].program {
            return Ok(self.ask(vec![task(program, step.clone())])?.remove(0));
        }
        let tasks = self.ranks.iter().map(|Rank { shard, program, .. }| {
            let own = Step {
                tokens: step.tokens.iter().map(|&token| shard.row_of(token)).collect(),
                pending_inputs: step.pending_inputs.clone(),
                spans: step.spans.clone(),
                // A rank only needs to know which rows to compute logits for.
                output_rows: step.output_rows.iter().map(|output_row| OutputRow::greedy(output_row.row)).collect(),
                feeds: step.feeds.clone(),
                stage: step.stage.clone(),
            };
            task(*program, own)
        });
        let mut outputs = self.ask(tasks.collect())?;
        if !self.has_head {
            return Ok(outputs.swap_remove(0));
        }
        let row_outputs = step.output_rows.iter().enumerate().map(|(index, output_row)| {
            let parts = self.ranks.iter().zip(&outputs).map(|(rank, Output { taps, .. })| {
                &taps[0][index * (taps[0].len() / step.output_rows.len())..][..rank.shard.tokens.len()]
            });
            let mut logits = Vec::from_iter(parts).concat();
            let copy = output_row.wants_logits.then(|| logits.clone());
            RowOutput { token: output_row.sampling.sample(&mut logits), logits: copy }
        });
        let row_outputs = row_outputs.collect();
        // An embedding model's tap follows the last all-reduce, so every rank has the whole rows.
        Ok(Output { row_outputs, taps: outputs[0].taps.split_off(1) })
    }
}

impl Executor for Ranks {
    fn submit(&mut self, program: ProgramId, step: &Step) -> Result<Ticket> {
        let output = self.run(program, step)?;
        Ok(Ticket(self.outputs.insert(output)))
    }

    fn read(&mut self, ticket: Ticket) -> Pending<'_, Output> {
        ready(self.outputs.remove(ticket.0))
    }

    /// All ranks are timed, so that they stay in step, and the first one's times are returned.
    fn profile(&mut self, on: bool) -> Profile {
        let tasks = self.ranks.iter().map(|_| move |backend: &mut dyn Executor| Ok(backend.profile(on)));
        self.ask(tasks.collect()).map(|mut all| all.remove(0)).unwrap_or_default()
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.ranks.clear();
        let start = Instant::now();
        while !self.threads.iter().all(JoinHandle::is_finished)
            && (self.group.check().is_ok() || start.elapsed() < CLOSING_TIME)
        {
            thread::sleep(Duration::from_millis(1));
        }
        for thread in self.threads.drain(..).filter(JoinHandle::is_finished) {
            thread.join().ok();
        }
    }
}
