//! The thread that owns an engine. It steps while there is work and sleeps while there is none.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use halfbyte_core::engine::{Engine, EngineStats, Event, Request, RequestId};
use halfbyte_core::load::Summary;
use halfbyte_core::sampling::TokenMask;
use halfbyte_core::{Error, Result};

/// How long a step waits for a guided request's mask. Most take less, and would otherwise miss every other step.
const MASK_PATIENCE: Duration = Duration::from_micros(500);

struct Listener {
    /// Takes a request's events on the engine's thread, so it must not block. `None` says that it was cancelled.
    hear: Box<dyn Fn(Option<Event>) + Send>,
    started: Arc<OnceLock<Instant>>,
}

enum Command {
    Add(RequestId, Box<Request>, Listener),
    Guide(RequestId, TokenMask),
    Cancel(RequestId),
    Stop,
}

/// How an engine is doing.
#[derive(Clone, Debug, Default)]
pub struct Status {
    /// As of the last step.
    pub stats: EngineStats,
    /// When the step in progress began.
    pub stepping_since: Option<Instant>,
    /// What ended it.
    pub failure: Option<Error>,
}

#[derive(Clone, Default)]
struct SharedStatus(Arc<Mutex<Status>>);

impl SharedStatus {
    fn get(&self) -> MutexGuard<'_, Status> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Steers one request from any thread. Once that is over, it does nothing.
#[derive(Clone, Debug)]
pub struct RequestHandle {
    id: RequestId,
    commands: Sender<Command>,
    started: Arc<OnceLock<Instant>>,
}

impl RequestHandle {
    /// When the request's first step began. It is known before the first event.
    pub fn started(&self) -> Option<Instant> {
        self.started.get().copied()
    }

    /// See [`Engine::guide`].
    pub fn guide(&self, allowed: TokenMask) {
        self.commands.send(Command::Guide(self.id, allowed)).ok();
    }

    /// Ends the request. Its steps in flight give it no more events.
    pub fn cancel(&self) {
        self.commands.send(Command::Cancel(self.id)).ok();
    }
}

/// Cancels its request when it is dropped.
pub struct CancelOnDrop(pub RequestHandle);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// An engine that any thread can use.
pub struct EngineThread {
    commands: Sender<Command>,
    next_id: AtomicU64,
    status: SharedStatus,
    thread: Option<JoinHandle<()>>,
}

/// The error of a request whose listener was dropped unheard.
pub fn stopped() -> Error {
    Error::Backend("the engine has stopped after an earlier failure; load the model again".into())
}

impl EngineThread {
    /// Runs `load` on the new thread, since a backend need not be `Send`. The receiver gets its outcome.
    pub(crate) fn spawn(
        load: impl FnOnce() -> Result<(Engine, Summary)> + Send + 'static,
    ) -> Result<(Self, Receiver<Result<Summary>>)> {
        let (commands, inbox) = channel();
        let (announce, loaded) = channel();
        let status = SharedStatus::default();
        let shared = status.clone();
        let thread = thread::Builder::new().name("halfbyte-engine".into()).spawn(move || match load() {
            Ok((engine, summary)) => {
                announce.send(Ok(summary)).ok();
                let mut listeners = HashMap::new();
                let outcome = catch_unwind(AssertUnwindSafe(|| serve(engine, &inbox, &mut listeners, &shared)));
                if let Err(error) =
                    outcome.unwrap_or_else(|_| Err(Error::Backend("the engine has a bug, and stopped".into())))
                {
                    shared.get().failure = Some(error.clone());
                    for listener in listeners.values() {
                        (listener.hear)(Some(Event::Failed(error.clone())));
                    }
                }
            }
            Err(error) => drop(announce.send(Err(error))),
        });
        let thread = thread.map_err(|cause| Error::Backend(format!("cannot start the engine's thread: {cause}")))?;
        Ok((Self { commands, next_id: AtomicU64::new(0), status, thread: Some(thread) }, loaded))
    }

    /// Queues a request. `listener` must not block.
    pub fn submit(&self, request: Request, listener: impl Fn(Option<Event>) + Send + 'static) -> Result<RequestHandle> {
        let id = RequestId(self.next_id.fetch_add(1, Ordering::Relaxed));
        let started = Arc::default();
        let listener = Listener { hear: Box::new(listener), started: Arc::clone(&started) };
        self.commands.send(Command::Add(id, Box::new(request), listener)).map_err(|_| stopped())?;
        Ok(RequestHandle { id, commands: self.commands.clone(), started })
    }

    /// How it is doing. This answers even while a step hangs.
    pub fn status(&self) -> Status {
        self.status.get().clone()
    }

    /// Lets the thread end by itself, where waiting for it would delay an error.
    pub(crate) fn detach(mut self) {
        self.thread = None;
    }
}

impl Drop for EngineThread {
    fn drop(&mut self) {
        self.commands.send(Command::Stop).ok();
        if let Some(thread) = self.thread.take() {
            thread.join().ok();
        }
    }
}

fn serve(
    mut engine: Engine,
    inbox: &Receiver<Command>,
    listeners: &mut HashMap<RequestId, Listener>,
    status: &SharedStatus,
) -> Result<()> {
    loop {
        let mut first = engine.is_idle().then(|| inbox.recv().unwrap_or(Command::Stop));
        let deadline = Instant::now() + MASK_PATIENCE;
        let patience = |engine: &Engine| match engine.stats().awaiting_masks {
            0 => Duration::ZERO,
            _ => deadline.saturating_duration_since(Instant::now()),
        };
        while let Some(command) = first.take().or_else(|| inbox.recv_timeout(patience(&engine)).ok()) {
            match command {
                Command::Add(id, request, listener) => match engine.add(id, *request) {
                    Ok(()) => drop(listeners.insert(id, listener)),
                    Err(error) => (listener.hear)(Some(Event::Failed(error))),
                },
                Command::Guide(id, allowed) => engine.guide(id, allowed),
                Command::Cancel(id) => {
                    if let Some(listener) = listeners.remove(&id) {
                        engine.cancel(id);
                        (listener.hear)(None);
                    }
                }
                Command::Stop => return Ok(()),
            }
        }

        let step_began = Instant::now();
        *status.get() = Status { stats: engine.stats(), stepping_since: Some(step_began), failure: None };
        let events = pollster::block_on(engine.step())?;
        *status.get() = Status { stats: engine.stats(), stepping_since: None, failure: None };
        for listener in engine.started().iter().filter_map(|id| listeners.get(id)) {
            listener.started.set(step_began).ok();
        }
        for (id, event) in events {
            let last = matches!(event, Event::Finished(_) | Event::Failed(_));
            if let Some(listener) = listeners.get(&id) {
                (listener.hear)(Some(event));
            }
            if last {
                listeners.remove(&id);
            }
        }
    }
}
