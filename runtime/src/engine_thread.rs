//! The thread that owns an engine. It steps while there is work and sleeps while there is none.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use halfbyte_core::engine::{Engine, Event, Request, RequestId};
use halfbyte_core::load::Summary;
use halfbyte_core::{Error, Result};

/// A request's events. `None` says that it was cancelled.
pub type Events = Receiver<Option<Event>>;

pub enum Command {
    Add(RequestId, Request, Sender<Option<Event>>),
    Cancel(RequestId),
    Stop,
}

pub struct EngineThread {
    commands: Sender<Command>,
    next_id: AtomicU64,
    thread: Option<JoinHandle<()>>,
}

pub fn stopped() -> Error {
    Error::Backend("the engine has stopped after an earlier failure; load the model again".into())
}

impl EngineThread {
    /// Runs `load` on the new thread, since a backend need not be `Send`. The receiver gets its outcome.
    pub fn spawn(
        load: impl FnOnce() -> Result<(Engine, Summary)> + Send + 'static,
    ) -> Result<(Self, Receiver<Result<Summary>>)> {
        let ((commands, inbox), (announce, loaded)) = (channel(), channel());
        let thread = thread::Builder::new().name("halfbyte-engine".into()).spawn(move || match load() {
            Ok((engine, summary)) => {
                announce.send(Ok(summary)).ok();
                serve(engine, &inbox);
            }
            Err(error) => drop(announce.send(Err(error))),
        });
        let thread = thread.map_err(|cause| Error::Backend(format!("cannot start the engine's thread: {cause}")))?;
        Ok((Self { commands, next_id: AtomicU64::new(0), thread: Some(thread) }, loaded))
    }

    pub fn submit(&self, request: Request) -> Result<(RequestId, Events, Sender<Command>)> {
        let (id, (listener, events)) = (RequestId(self.next_id.fetch_add(1, Ordering::Relaxed)), channel());
        self.commands.send(Command::Add(id, request, listener)).map_err(|_| stopped())?;
        Ok((id, events, self.commands.clone()))
    }

    /// Lets the thread end by itself, where waiting for it would delay an error.
    pub fn detach(mut self) {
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

fn serve(mut engine: Engine, inbox: &Receiver<Command>) {
    let mut listeners = HashMap::new();
    // A listener that has gone away has sent its own `Cancel`, so failed sends need no handling.
    loop {
        let command =
            if listeners.is_empty() { Some(inbox.recv().unwrap_or(Command::Stop)) } else { inbox.try_recv().ok() };
        match command {
            Some(Command::Add(id, request, listener)) => match engine.add(id, request) {
                Ok(()) => drop(listeners.insert(id, listener)),
                Err(error) => drop(listener.send(Some(Event::Failed(error)))),
            },
            Some(Command::Cancel(id)) => {
                engine.cancel(id);
                listeners.remove(&id).map(|listener| listener.send(None));
            }
            Some(Command::Stop) => return,
            None => match pollster::block_on(engine.step()) {
                Ok(events) => {
                    for (id, event) in events {
                        let last = matches!(event, Event::Finished(_) | Event::Failed(_));
                        listeners.get(&id).map(|listener| listener.send(Some(event)));
                        if last {
                            listeners.remove(&id);
                        }
                    }
                }
                Err(error) => {
                    return listeners
                        .values()
                        .for_each(|listener| drop(listener.send(Some(Event::Failed(error.clone())))));
                }
            },
        }
    }
}
