//! The pool's workers as threads that JavaScript has started, since wasm can start none itself.

use std::io;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};

/// wasm has no clock, so an idle worker counts its bursts of spinning. These take about a millisecond.
const SPIN_BURSTS: u32 = 4096;

type Work = Box<dyn FnOnce() + Send>;

static UNCLAIMED: Mutex<Vec<Work>> = Mutex::new(Vec::new());
static WORK_ADDED: Condvar = Condvar::new();

/// Makes the calling thread one of a pool's workers, and returns when that pool is dropped. It needs shared memory.
pub fn join_pool() {
    let unclaimed = UNCLAIMED.lock().unwrap_or_else(PoisonError::into_inner);
    let work = WORK_ADDED.wait_while(unclaimed, |work| work.is_empty()).unwrap_or_else(PoisonError::into_inner).pop();
    if let Some(work) = work {
        work();
    }
}

/// Empty until a thread has claimed the work. The pool never waits for a worker that is not in a job.
pub struct Worker(Arc<OnceLock<Thread>>);

impl Worker {
    pub fn start(work: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        let claimant = Arc::new(OnceLock::new());
        let worker = Self(Arc::clone(&claimant));
        UNCLAIMED.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(move || {
            claimant.get_or_init(thread::current);
            work();
        }));
        WORK_ADDED.notify_one();
        Ok(worker)
    }

    pub fn unpark(&self) {
        if let Some(thread) = self.0.get() {
            thread.unpark();
        }
    }

    /// Returns at once, because JavaScript ends the thread.
    pub fn join(self) {}
}

/// How long a worker has had no job.
#[derive(Default)]
pub struct Idleness(u32);

impl Idleness {
    /// Counts one more burst of spinning, and returns whether it is time to sleep.
    pub fn should_sleep(&mut self) -> bool {
        self.0 += 1;
        self.0 >= SPIN_BURSTS
    }
}
