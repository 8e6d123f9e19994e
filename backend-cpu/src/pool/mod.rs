//! A spinning thread pool. A decoded token is over a hundred short jobs, so waking a sleeper for each would cost more
//! than the work.
//!
//! Each thread starts on its own contiguous partition of a job, which keeps its memory stream sequential, then steals
//! from the others. The caller waits only for threads that joined, so one that the system has paused delays nothing.

#[cfg_attr(not(target_arch = "wasm32"), path = "system.rs")]
#[cfg_attr(target_arch = "wasm32", path = "wasm.rs")]
mod worker;

use std::cell::UnsafeCell;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread;

#[cfg(target_arch = "wasm32")]
pub use self::worker::join_pool;
use self::worker::{Idleness, Worker};

/// Spins between looks at the clock, or between yields to a thread that shares the core.
const SPIN_BURST: u32 = 256;

/// A thread claims what is left of a partition, divided by this.
const CLAIM_SHARE: usize = 4;

// The state word: how many workers are in the job, whether more may join, and the job's number.
const JOINED: u64 = (1 << 20) - 1;
const OPEN: u64 = 1 << 20;
const NEXT_JOB: u64 = 1 << 21;

type Task<'a> = dyn Fn(Range<usize>) + Sync + 'a;

#[derive(Clone, Copy)]
struct Job {
    task: &'static Task<'static>,
    count: usize,
    grain: usize,
}

/// Keeps a value alone on its cache lines, to avoid false sharing.
#[repr(align(128))]
struct CachePadded<T>(T);

struct Shared {
    state: CachePadded<AtomicU64>,
    job: UnsafeCell<Option<Job>>,
    /// The next unclaimed item of each thread's partition.
    cursors: Box<[CachePadded<AtomicUsize>]>,
    panicked: AtomicBool,
    stopping: AtomicBool,
}

// SAFETY: `job` is written only while the state is closed with nobody joined, and read only by threads that joined.
unsafe impl Sync for Shared {}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<Worker>,
}

impl Pool {
    pub fn new(threads: NonZeroUsize) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            state: CachePadded(AtomicU64::new(0)),
            job: UnsafeCell::new(None),
            cursors: (0..threads.get()).map(|_| CachePadded(AtomicUsize::new(0))).collect(),
            panicked: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new() };
        for index in 1..threads.get() {
            let shared = Arc::clone(&pool.shared);
            pool.workers.push(Worker::start(move || shared.worker_loop(index))?);
        }
        Ok(pool)
    }

    /// With the caller's.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task` on disjoint ranges, of about `grain` items or more, that together cover `0..count`.
    pub fn run(&mut self, count: usize, grain: usize, task: impl Fn(Range<usize>) + Sync) {
        if count <= grain || self.workers.is_empty() {
            return task(0..count);
        }
        let shared = &*self.shared;
        // SAFETY: only the lifetime changes. This call does not return or unwind until every worker has left the job.
        let task = unsafe { std::mem::transmute::<&Task<'_>, &'static Task<'static>>(&task) };
        let job = Job { task, count, grain: grain.max(1) };
        // SAFETY: `&mut self` shows that no job is running, so no worker is reading.
        unsafe { *shared.job.get() = Some(job) };
        for (index, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(count * index / shared.cursors.len(), Relaxed);
        }
        shared.state.0.fetch_add(NEXT_JOB | OPEN, Release);
        // `unpark` makes no system call unless the worker really sleeps.
        for worker in &self.workers {
            worker.unpark();
        }

        shared.work(job, 0);
        shared.state.0.fetch_and(!OPEN, AcqRel);
        while !spin_until(|| shared.state.0.load(Acquire) & JOINED == 0) {
            thread::yield_now();
        }
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }

    /// Calls `task` with the index and the content of each `length` items of `items`.
    pub fn run_chunks<T: Send>(
        &mut self,
        items: &mut [T],
        length: usize,
        grain: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let count = items.len() / length;
        let items = Disjoint::new(items);
        self.run(count, grain, |chunks| {
            for index in chunks {
                // SAFETY: `run` hands each index to one thread, once.
                task(index, unsafe { items.part(index * length, length) });
            }
        });
    }

    /// [`Self::run_chunks`] for long tasks, with each one's result.
    pub fn map_chunks<T: Send, R: Send + Sync>(
        &mut self,
        items: &mut [T],
        length: usize,
        task: impl Fn(usize, &mut [T]) -> R + Sync,
    ) -> Vec<R> {
        let results = Vec::from_iter((0..items.len() / length).map(|_| OnceLock::new()));
        self.run_chunks(items, length, 1, |index, chunk| {
            results[index].get_or_init(|| task(index, chunk));
        });
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    /// Calls `task` on disjoint slices, of about `grain` items or more, that together cover `items`.
    pub fn run_slices<T: Send>(&mut self, items: &mut [T], grain: usize, task: impl Fn(&mut [T]) + Sync) {
        let count = items.len();
        let items = Disjoint::new(items);
        // SAFETY: `run` hands out disjoint ranges.
        self.run(count, grain, |range| task(unsafe { items.part(range.start, range.len()) }));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Relaxed);
        for worker in self.workers.drain(..) {
            worker.unpark();
            worker.join();
        }
    }
}

impl Shared {
    fn worker_loop(&self, index: usize) {
        let mut last_job = 0;
        let mut idleness = Idleness::default();
        while !self.stopping.load(Relaxed) {
            let has_new_job = |state| state & OPEN != 0 && state / NEXT_JOB != last_job;
            let join = |state| has_new_job(state).then_some(state + 1);
            let mut joined = None;
            spin_until(|| {
                joined = self.state.0.try_update(Acquire, Relaxed, join).ok();
                joined.is_some()
            });
            if let Some(state) = joined {
                // SAFETY: the job cannot be replaced until this thread leaves it, below.
                if let Some(job) = unsafe { *self.job.get() } {
                    self.work(job, index);
                }
                self.state.0.fetch_sub(1, Release);
                last_job = state / NEXT_JOB;
                idleness = Idleness::default();
            } else if idleness.should_sleep() {
                thread::park();
                idleness = Idleness::default();
            } else {
                thread::yield_now();
            }
        }
    }

    /// Drains partition `index`, then steals from the others.
    fn work(&self, Job { task, count, grain }: Job, index: usize) {
        let threads = self.cursors.len();
        let drain = || {
            for partition in (index..threads).chain(0..index) {
                let cursor = &self.cursors[partition].0;
                let end = count * (partition + 1) / threads;
                // Guided scheduling: an atomic update stalls the loads around it, so claims are large until the end.
                let claim = |start: usize| end.min(start + grain.max((end - start) / CLAIM_SHARE));
                while let Ok(start) = cursor.try_update(Relaxed, Relaxed, |next| (next < end).then(|| claim(next))) {
                    task(start..claim(start));
                }
            }
        };
        if catch_unwind(AssertUnwindSafe(drain)).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// Spins for one burst at most, and returns whether `done` came true.
fn spin_until(mut done: impl FnMut() -> bool) -> bool {
    for _ in 0..SPIN_BURST {
        if done() {
            return true;
        }
        std::hint::spin_loop();
    }
    false
}

/// A buffer that several threads write, each to its own parts.
pub struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only lets threads take parts, which `part` requires to be exclusive.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), length: items.len(), borrow: std::marker::PhantomData }
    }

    /// # Safety
    /// No other live part may overlap this one.
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusivity")]
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, length: usize) -> &mut [T] {
        // SAFETY: the range is in bounds, and the caller promises that it is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.raw_part(start, length), length) }
    }

    /// The start of a part that is in bounds, for kernels that may share it or update it in place.
    #[inline(always)]
    pub fn raw_part(&self, start: usize, length: usize) -> *mut T {
        assert!(start <= self.length && length <= self.length - start);
        self.start.wrapping_add(start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_runs_once_with_more_threads_than_cores_and_after_a_sleep() {
        let mut pool = Pool::new(NonZeroUsize::new(7).unwrap()).unwrap();
        for round in 0..3000 {
            let mut visits = vec![0; round % 97];
            pool.run_chunks(&mut visits, 1, round % 5, |index, visit| visit[0] += index + 1);
            assert!(visits.into_iter().eq(1..=round % 97));
            if round % 1000 == 0 {
                thread::sleep(3 * worker::SPIN_TIME);
            }
        }
    }

    #[test]
    fn a_panic_on_any_thread_reaches_the_caller() {
        let mut pool = Pool::new(NonZeroUsize::new(2).unwrap()).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(100, 1, |items| assert!(items.start != 99)))).is_err());
    }
}
