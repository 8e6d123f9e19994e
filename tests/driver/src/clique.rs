//! The ranks of one NCCL communicator, held to the order of calls that NCCL's user guide demands.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::handle::Handle;
use crate::status::{INVALID_VALUE, LAUNCH_FAILED, NOT_READY, Result, fail};

#[derive(Default)]
pub struct Clique {
    /// `None` until that rank has called `ncclCommInitRank`.
    pub rank_states: Vec<Option<RankState>>,
    /// What the first rank to make each call asked for: how many numbers, and whether in a capture.
    calls: Vec<(usize, bool)>,
    /// The all-reduces under way: the call that each rank is running, and its numbers.
    rounds: BTreeMap<usize, BTreeMap<usize, (usize, Vec<f32>)>>,
}

#[derive(Default)]
pub struct RankState {
    pub context: Handle,
    pub is_closed: bool,
    calls: usize,
    rounds: usize,
}

impl RankState {
    pub fn new(context: Handle) -> Self {
        Self { context, ..Self::default() }
    }
}

/// One rank's `ncclComm_t`. Queued and recorded work holds it too.
pub struct Communicator {
    pub clique: Arc<Mutex<Clique>>,
    pub rank: usize,
}

impl Communicator {
    pub fn clique(&self) -> MutexGuard<'_, Clique> {
        self.clique.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Registers this rank's next all-reduce, which must match the other ranks'. Returns its sequence number.
    pub fn call(&self, count: usize, is_captured: bool) -> Result<usize> {
        let mut clique = self.clique();
        let number = clique.rank_state(self.rank).calls;
        clique.rank_state(self.rank).calls += 1;
        match clique.calls.get(number) {
            None => clique.calls.push((count, is_captured)),
            Some(&theirs) if theirs == (count, is_captured) => {}
            Some(theirs) => {
                return fail(INVALID_VALUE, format!("call {number} has (count, captured) {theirs:?} on another rank"));
            }
        }
        Ok(number)
    }

    /// The sum, once every rank has reached this all-reduce. After an abort it is all NaN.
    pub fn reduce(&self, call: usize, own: Vec<f32>) -> Result<Vec<f32>> {
        let mut clique = self.clique();
        let mut sum = vec![0.0; own.len()];
        if clique.rank_state(self.rank).is_closed {
            return Ok(vec![f32::NAN; own.len()]);
        }
        let round = clique.rank_state(self.rank).rounds;
        let ranks = clique.rank_states.len();
        let parts = clique.rounds.entry(round).or_default();
        parts.insert(self.rank, (call, own));
        if parts.values().any(|(theirs, _)| *theirs != call) {
            return fail(LAUNCH_FAILED, "the ranks are running different all-reduces, or graphs of different captures");
        } else if parts.len() < ranks {
            return fail(NOT_READY, "this call would block on an all-reduce that another rank has not reached");
        }
        for (_, part) in parts.values() {
            for (sum, number) in sum.iter_mut().zip(part) {
                *sum += number;
            }
        }
        // Every rank has reached this round, so all are done with the last.
        clique.rounds.retain(|&other, _| other >= round);
        clique.rank_state(self.rank).rounds += 1;
        Ok(sum)
    }
}

impl Clique {
    pub fn rank_state(&mut self, rank: usize) -> &mut RankState {
        self.rank_states[rank].get_or_insert_default()
    }
}
