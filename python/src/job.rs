//! Work on a thread of its own, and the events by which Python follows it.

use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use halfbyte::Error;
use halfbyte_cli::embedded::{self, Output};
use halfbyte_server::STACK_BYTES;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

/// The longest that either side waits for the other before it looks for a reason to stop.
pub const PATIENCE: Duration = Duration::from_millis(100);

/// Becomes a Python object on the thread that takes it, so that a worker does not wait for the GIL.
type Payload = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Event = (&'static str, Payload);
type Events = PyResult<Vec<(&'static str, Py<PyAny>)>>;

#[derive(Default)]
struct Unread {
    events: Vec<Event>,
    /// Called once, at the next event.
    waker: Option<Py<PyAny>>,
}

#[derive(Default)]
struct Mailbox {
    unread: Mutex<Unread>,
    arrival: Condvar,
    cancelled: Arc<AtomicBool>,
}

impl Mailbox {
    fn unread(&self) -> MutexGuard<'_, Unread> {
        self.unread.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Python's side of a job. Its last event is `done`, `failed` or `cancelled`. Dropping it cancels the work.
#[pyclass(frozen, module = "halfbyte._native")]
pub struct Job(Arc<Mailbox>);

impl Job {
    pub fn start<T>(work: impl FnOnce(&Worker) -> Result<T> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Self::start_until(Arc::default(), work)
    }

    /// A job that is also cancelled once `closed` is set.
    pub fn start_until<T>(closed: Arc<AtomicBool>, work: impl FnOnce(&Worker) -> Result<T> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let starter = Worker { mailbox: Arc::default(), closed };
        let worker = starter.clone();
        let run = move || match catch_unwind(AssertUnwindSafe(|| work(&worker))) {
            Ok(Ok(result)) => worker.post("done", result),
            Ok(Err(error)) => worker.post("failed", failure(&error)),
            Err(cause) if cause.is::<Cancelled>() => worker.post("cancelled", ()),
            Err(_) => worker.post("failed", ("backend", "halfbyte has a bug, and has printed where", "")),
        };
        if let Err(cause) = thread::Builder::new().name("halfbyte-job".into()).stack_size(STACK_BYTES).spawn(run) {
            let problem = format!("cannot start a thread: {cause}; give many prompts as one list");
            starter.post("failed", ("memory", problem, ""));
        }
        Self(starter.mailbox)
    }
}

#[pymethods]
impl Job {
    /// The new events. It returns none after a moment, so that Python can handle its signals.
    fn wait(&self, py: Python<'_>) -> Events {
        let events = py.detach(|| {
            let waited =
                self.0.arrival.wait_timeout_while(self.0.unread(), PATIENCE, |unread| unread.events.is_empty());
            take(&mut waited.unwrap_or_else(PoisonError::into_inner).0.events)
        });
        convert(py, events)
    }

    /// The new events. If there are none, another thread calls `waker` at the next.
    fn poll(&self, py: Python<'_>, waker: Py<PyAny>) -> Events {
        let mut unread = self.0.unread();
        let events = take(&mut unread.events);
        let old_waker = std::mem::replace(&mut unread.waker, events.is_empty().then_some(waker));
        // Dropping an object may run Python code, which must not find the lock held.
        drop(unread);
        drop(old_waker);
        convert(py, events)
    }

    fn cancel(&self) {
        self.0.cancelled.store(true, Ordering::Relaxed);
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.cancel();
    }
}

fn convert(py: Python<'_>, events: Vec<Event>) -> Events {
    events.into_iter().map(|(name, payload)| Ok((name, payload(py)?))).collect()
}

/// Which of the package's exceptions to raise, its message, and any path in that.
fn failure(error: &anyhow::Error) -> (&'static str, String, String) {
    let message = format!("{error:#}");
    let kind = match error.downcast_ref() {
        Some(Error::File { path, .. }) => return ("file", message, path.clone()),
        Some(Error::Download(_)) => "download",
        Some(Error::Memory(_)) => "memory",
        Some(Error::Backend(_)) => "backend",
        _ if error.is::<std::io::Error>() => "file",
        _ => "request",
    };
    (kind, message, String::new())
}

/// What a cancelled worker unwinds with.
struct Cancelled;

/// The working thread's side of a job.
#[derive(Clone)]
pub struct Worker {
    mailbox: Arc<Mailbox>,
    closed: Arc<AtomicBool>,
}

impl Worker {
    pub fn post(&self, name: &'static str, payload: impl for<'py> IntoPyObject<'py> + Send + 'static) {
        let mut unread = self.mailbox.unread();
        // Progress that nobody has read yet is outdated by the next.
        unread.events.pop_if(|(last, _)| *last == "progress" && name == "progress");
        unread.events.push((name, Box::new(|py| payload.into_py_any(py))));
        let waker = unread.waker.take();
        drop(unread);
        self.mailbox.arrival.notify_all();
        if let Some(waker) = waker {
            // A waker fails once its event loop has closed, and then nobody waits.
            Python::try_attach(move |py| drop(waker.into_bound(py).call0()));
        }
    }

    pub fn progress(&self, task: &str, done: u64, total: u64) {
        self.stop_if_cancelled();
        self.post("progress", (task.to_owned(), done, total));
    }

    /// The flag that [`Job::cancel`] sets.
    pub fn cancelled(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.mailbox.cancelled)
    }

    /// Unwinds, without the panic hook. So it also ends a download or a conversion from inside its listener, and both
    /// resume as they do after a kill.
    pub fn stop_if_cancelled(&self) {
        if self.mailbox.cancelled.load(Ordering::Relaxed) || self.closed.load(Ordering::Relaxed) {
            resume_unwind(Box::new(Cancelled));
        }
    }

    /// Makes events of what the command line's code would print on this thread.
    pub fn take_console(&self) {
        let worker = self.clone();
        embedded::divert(move |output| {
            worker.stop_if_cancelled();
            match output {
                Output::Log(line) => worker.post("log", line.to_owned()),
                Output::Notice(line) => worker.post("notice", line.to_owned()),
                Output::Progress(task, done, total) => worker.progress(task, done, total),
            }
        });
    }
}
