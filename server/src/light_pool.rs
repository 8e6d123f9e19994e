//! The threads that prepare small requests.
//!
//! tokio's own pool adds a thread whenever none is idle. For work that only computes, threads beyond the cores are no
//! faster, and each fills an allocator cache of its own, so the server's memory would creep up under load.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::task::JoinError;
use tokio::time::timeout;

use crate::threads;

/// Work that has waited this long moves to tokio's pool, so that a few slow templates cannot hold up other requests.
const MAX_WAIT: Duration = Duration::from_millis(100);

pub struct LightPool {
    /// Only its blocking threads are used.
    runtime: Runtime,
    idle_threads: Arc<Semaphore>,
}

impl LightPool {
    pub fn new(threads: usize, stack_bytes: usize) -> io::Result<Self> {
        let runtime =
            Builder::new_current_thread().max_blocking_threads(threads).thread_stack_size(stack_bytes).build()?;
        Ok(Self { runtime, idle_threads: Arc::new(Semaphore::new(threads)) })
    }

    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, JoinError> {
        let Ok(permit) = timeout(MAX_WAIT, Arc::clone(&self.idle_threads).acquire_owned()).await else {
            return threads::run(work).await;
        };
        let task = self.runtime.spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        task.await
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Barrier;

    use super::*;

    const STACK_BYTES: usize = 1 << 20;

    fn block_on<T>(future: impl Future<Output = T>) -> T {
        Builder::new_current_thread().enable_time().build().unwrap().block_on(future)
    }

    #[test]
    fn quick_work_starts_no_further_thread() {
        let pool = LightPool::new(1, STACK_BYTES).unwrap();
        let thread_of_work = |_| block_on(pool.run(|| std::thread::current().id())).unwrap();
        let threads: HashSet<_> = (0..200).map(thread_of_work).collect();
        assert_eq!(threads.len(), 1);
    }

    #[test]
    fn slow_work_holds_up_no_other() {
        let pool = LightPool::new(1, STACK_BYTES).unwrap();
        // Neither ends until the other has started.
        let barrier = Arc::new(Barrier::new(2));
        let meet = || {
            let barrier = Arc::clone(&barrier);
            pool.run(move || barrier.wait().is_leader())
        };
        let (first, second) = block_on(async { tokio::join!(meet(), meet()) });
        assert_ne!(first.unwrap(), second.unwrap());
    }
}
