//! The steps in flight. Where a wait is dear, one wait serves several decode steps.

use std::collections::{BTreeMap, HashMap};

use halfbyte_core::backend::{ProgramId, Ticket};
use halfbyte_core::step::{Output, Step};
use halfbyte_core::{Error, Result};

use crate::program::Receipt;

struct Flight {
    program: ProgramId,
    receipt: Receipt,
    is_decode: bool,
}

#[derive(Default)]
pub struct Flights {
    submitted: u64,
    /// By ticket, which is the order that they run in.
    pending: BTreeMap<u64, Flight>,
    /// Results that came with an earlier step's.
    landed: HashMap<u64, Result<Output>>,
}

impl Flights {
    pub fn add(&mut self, program: ProgramId, step: &Step, receipt: Receipt) -> Ticket {
        let is_decode = step.spans.iter().all(|span| span.positions.len() == 1);
        self.submitted += 1;
        self.pending.insert(self.submitted, Flight { program, receipt, is_decode });
        Ticket(self.submitted)
    }

    pub fn has_landed(&self, ticket: &Ticket) -> bool {
        self.landed.contains_key(&ticket.0)
    }

    /// Collects the ticket's step and those that directly follow it, up to `steps` in all. Only decode steps share a
    /// wait, so a first token is never held back. The last is collected first, which leaves the others no wait.
    pub async fn land(
        &mut self,
        &Ticket(first): &Ticket,
        steps: usize,
        mut collect: impl AsyncFnMut(ProgramId, Receipt) -> Result<Output>,
    ) {
        let is_decode = |id: &u64| self.pending.get(id).is_some_and(|flight| flight.is_decode);
        let count = (first..).take(steps).take_while(is_decode).count().max(1);
        for id in (first..first + count as u64).rev() {
            if let Some(Flight { program, receipt, .. }) = self.pending.remove(&id) {
                self.landed.insert(id, collect(program, receipt).await);
            }
        }
    }

    pub fn take(&mut self, ticket: Ticket) -> Result<Output> {
        self.landed.remove(&ticket.0).unwrap_or_else(|| Err(Error::Backend("a ticket was read twice".into())))
    }
}
