//! Ranks are threads of one process. They meet in host memory, and one that fails releases all that wait for it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

use bytemuck::Pod;

use crate::{Error, Result};

/// How often a waiting rank yields before it sleeps. Ranks usually arrive within microseconds, and waking one takes
/// longer.
const SPIN_YIELDS: usize = 2000;

/// One rank's handle on its group. Every rank must make the same calls in the same order.
#[derive(Clone, Debug)]
pub struct Communicator {
    /// This rank, counted from 0.
    pub rank: usize,
    group: Arc<Group>,
}

#[derive(Debug, Default)]
struct Group {
    ranks: usize,
    exchange: Mutex<Exchange>,
    /// Changes only while `exchange` is locked.
    round: AtomicU64,
    next_round: Condvar,
    failure: OnceLock<Error>,
}

#[derive(Debug, Default)]
struct Exchange {
    arrived: Vec<(usize, Vec<u32>)>,
    /// Each rank's words. They last until every rank has arrived again, and so has read them.
    last_round: Arc<[Vec<u32>]>,
}

impl Communicator {
    /// A communicator for each rank of a new group.
    pub fn group(ranks: usize) -> Vec<Self> {
        let group = Arc::new(Group { ranks, ..Group::default() });
        (0..ranks).map(|rank| Self { rank, group: Arc::clone(&group) }).collect()
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.group.ranks
    }

    /// Ends every wait, now and later. Returns the group's first error, since the others follow from it.
    pub fn fail(&self, error: Error) -> Error {
        let first = self.group.failure.get_or_init(|| error).clone();
        let _exchange = self.lock();
        self.group.next_round.notify_all();
        first
    }

    /// The group's first error, if it has had one.
    pub fn check(&self) -> Result<()> {
        self.group.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// All-gather: waits for all ranks, and returns the words that each brought.
    pub fn all_gather(&self, own: &[impl Pod]) -> Result<Arc<[Vec<u32>]>> {
        let Group { round, next_round, failure, .. } = &*self.group;
        let own = bytemuck::pod_collect_to_vec(own);
        let mut exchange = self.lock();
        let this_round = round.load(Ordering::Relaxed);
        exchange.arrived.push((self.rank, own));
        if exchange.arrived.len() == self.ranks() {
            exchange.arrived.sort_by_key(|(rank, _)| *rank);
            exchange.last_round = exchange.arrived.drain(..).map(|(_, words)| words).collect();
            round.fetch_add(1, Ordering::Relaxed);
            next_round.notify_all();
        }
        drop(exchange);
        let is_waiting = || round.load(Ordering::Relaxed) == this_round && failure.get().is_none();
        for _ in 0..SPIN_YIELDS {
            if !is_waiting() {
                break;
            }
            std::thread::yield_now();
        }
        let exchange = next_round.wait_while(self.lock(), |_| is_waiting()).unwrap_or_else(PoisonError::into_inner);
        self.check().map(|()| Arc::clone(&exchange.last_round))
    }

    /// All-reduce: replaces each number with its sum over the ranks. All add in rank order, so all get the same bits.
    pub fn all_reduce(&self, numbers: &mut [f32]) -> Result<()> {
        let parts = self.all_gather(numbers)?;
        numbers.fill(0.0);
        for part in parts.iter() {
            for (sum, &word) in numbers.iter_mut().zip(part) {
                *sum += f32::from_bits(word);
            }
        }
        Ok(())
    }

    /// The least and the greatest of the ranks' counts.
    pub fn bounds(&self, count: usize) -> Result<(usize, usize)> {
        let counts = self.all_gather(&[u32::try_from(count).unwrap_or(u32::MAX)])?;
        Ok(counts.iter().fold((usize::MAX, 0), |(min, max), own| (min.min(own[0] as _), max.max(own[0] as _))))
    }

    fn lock(&self) -> MutexGuard<'_, Exchange> {
        self.group.exchange.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_are_in_rank_order_in_every_round() {
        std::thread::scope(|scope| {
            for communicator in Communicator::group(3) {
                scope.spawn(move || {
                    for round in 0..200 {
                        // In any other order, the 1 survives.
                        let mut numbers = [[1.0, 1e9, -1e9][communicator.rank], (round * communicator.rank) as f32];
                        communicator.all_reduce(&mut numbers).unwrap();
                        assert_eq!(numbers, [0.0, 3.0 * round as f32]);
                    }
                });
            }
        });
    }

    #[test]
    fn a_failure_releases_those_who_wait_with_the_first_error() {
        let ranks = Communicator::group(2);
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| ranks[0].all_reduce(&mut [0.0]));
            std::thread::sleep(std::time::Duration::from_millis(50));
            for cause in ["first", "second"] {
                ranks[1].fail(Error::Backend(cause.into()));
            }
            assert_eq!(waiting.join().unwrap().unwrap_err().to_string(), "first");
        });
    }
}
