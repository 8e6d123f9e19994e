//! Work that computes or blocks, on threads that are few and small enough for a limited address space.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::{AbortHandle, JoinError, spawn_blocking};

/// The 8 MiB that a chat template may need, and room for the frames that call it.
pub const STACK_BYTES: usize = 10 << 20;
/// The size of tokio's pool for blocking work.
pub const MAX_BLOCKING_THREADS: usize = 32;
/// The most threads for small requests, however many cores there are.
pub const MAX_LIGHT_THREADS: usize = 16;

struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Does `work` on tokio's pool. If this is dropped while the work waits for a thread, the work never starts.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, JoinError> {
    let task = spawn_blocking(work);
    let _abort = AbortOnDrop(task.abort_handle());
    task.await
}

/// Waits for a permit, in order of arrival.
pub async fn turn(permits: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    Arc::clone(permits).acquire_owned().await.expect("no semaphore is ever closed")
}

/// [`run`], with a permit that the work holds until it ends, even if its client has left.
pub async fn run_in_turn<T: Send + 'static>(
    permits: &Arc<Semaphore>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    let permit = turn(permits).await;
    run(move || {
        let _permit = permit;
        work()
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn work_that_is_dropped_in_the_queue_never_starts() {
        let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).build().unwrap();
        let (release, released) = channel();
        let (report, started) = channel();
        runtime.spawn_blocking(move || released.recv());
        runtime.block_on(async { assert!(run(move || report.send(())).now_or_never().is_none()) });
        release.send(()).unwrap();
        assert!(started.recv().is_err());
    }
}
