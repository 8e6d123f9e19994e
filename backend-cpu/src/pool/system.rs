//! The pool's workers as threads of the operating system.

use std::io;
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

/// How long an idle worker spins before it sleeps. Longer than the gap between two steps.
pub const SPIN_TIME: Duration = Duration::from_millis(1);

pub struct Worker(JoinHandle<()>);

impl Worker {
    pub fn start(work: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        Builder::new().name("halfbyte-cpu".into()).spawn(work).map(Self)
    }

    pub fn unpark(&self) {
        self.0.thread().unpark();
    }

    pub fn join(self) {
        self.0.join().ok();
    }
}

/// How long a worker has had no job.
#[derive(Default)]
pub struct Idleness(Option<Instant>);

impl Idleness {
    /// Counts one more burst of spinning, and returns whether it is time to sleep.
    pub fn should_sleep(&mut self) -> bool {
        self.0.get_or_insert_with(Instant::now).elapsed() >= SPIN_TIME
    }
}
