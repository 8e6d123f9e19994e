//! Ranks are threads of one process. They meet in host memory, and one that fails releases all that wait for it.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

use bytemuck::Pod;

use crate::{Error, Result};

/// Yields before a rank sleeps. Ranks usually arrive within microseconds, and waking one takes longer.
const PATIENT_YIELDS: usize = 2000;

/// One rank's place among the others. Every rank must make the same calls in the same order.
#[derive(Clone, Debug)]
pub struct Communicator {
    /// From 0.
    pub rank: usize,
    group: Arc<Group>,
}

#[derive(Debug, Default)]
struct Group {
    ranks: usize,
    table: Mutex<Table>,
    /// Changes only while `table` is locked.
    round: AtomicU64,
    next_round: Condvar,
    failure: OnceLock<Error>,
}

#[derive(Debug, Default)]
struct Table {
    arrived: Vec<(usize, Vec<u32>)>,
    /// By rank. It lasts until every rank has arrived again, and so has read it.
    last_round: Arc<[Vec<u32>]>,
}

impl Communicator {
    /// A new group's members.
    pub fn group(ranks: usize) -> Vec<Self> {
        let group = Arc::new(Group { ranks, ..Group::default() });
        (0..ranks).map(|rank| Self { rank, group: Arc::clone(&group) }).collect()
    }

    /// How many there are.
    pub fn ranks(&self) -> usize {
        self.group.ranks
    }

    /// Ends every wait, now and later. Returns the group's first error, since the others follow from it.
    pub fn fail(&self, error: Error) -> Error {
        let first = self.group.failure.get_or_init(|| error).clone();
        let _table = self.table();
        self.group.next_round.notify_all();
        first
    }

    /// The group's first error, if it has had one.
    pub fn check(&self) -> Result<()> {
        self.group.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits for all ranks, and returns the words that each brought.
    pub fn gather(&self, own: &[impl Pod]) -> Result<Arc<[Vec<u32>]>> {
        let (Group { round, next_round, failure, .. }, own) = (&*self.group, bytemuck::pod_collect_to_vec(own));
        let mut table = self.table();
        let this_round = round.load(Ordering::Relaxed);
        table.arrived.push((self.rank, own));
        if table.arrived.len() == self.ranks() {
            table.arrived.sort_by_key(|(rank, _)| *rank);
            table.last_round = table.arrived.drain(..).map(|(_, words)| words).collect();
            round.fetch_add(1, Ordering::Relaxed);
            next_round.notify_all();
        }
        drop(table);
        let is_waiting = || round.load(Ordering::Relaxed) == this_round && failure.get().is_none();
        (0..PATIENT_YIELDS).take_while(|_| is_waiting()).for_each(|_| std::thread::yield_now());
        let table = next_round.wait_while(self.table(), |_| is_waiting()).unwrap_or_else(PoisonError::into_inner);
        self.check().map(|()| Arc::clone(&table.last_round))
    }

    /// Replaces each number with its sum over the ranks. All add in rank order, so all get the same bits.
    pub fn sum(&self, numbers: &mut [f32]) -> Result<()> {
        let parts = self.gather(numbers)?;
        numbers.fill(0.0);
        for part in parts.iter() {
            numbers.iter_mut().zip(part).for_each(|(sum, &word)| *sum += f32::from_bits(word));
        }
        Ok(())
    }

    /// The least and the greatest of the ranks' counts.
    pub fn bounds(&self, count: usize) -> Result<(usize, usize)> {
        let counts = self.gather(&[u32::try_from(count).unwrap_or(u32::MAX)])?;
        Ok(counts.iter().fold((usize::MAX, 0), |(low, high), own| (low.min(own[0] as _), high.max(own[0] as _))))
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.group.table.lock().unwrap_or_else(PoisonError::into_inner)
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
                        communicator.sum(&mut numbers).unwrap();
                        assert_eq!(numbers, [0.0, 3.0 * round as f32]);
                    }
                });
            }
        });
    }

    #[test]
    fn a_failure_releases_those_who_wait_with_the_first_error() {
        let members = Communicator::group(2);
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| members[0].sum(&mut [0.0]));
            std::thread::sleep(std::time::Duration::from_millis(50));
            ["first", "second"].into_iter().for_each(|cause| drop(members[1].fail(Error::Backend(cause.into()))));
            assert_eq!(waiting.join().unwrap().unwrap_err().to_string(), "first");
        });
    }
}
