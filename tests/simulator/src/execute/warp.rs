//! One warp's control flow.
//!
//! Diverged lanes form groups, and the group with the lowest program counter runs, so that groups merge where their
//! paths join. A group that reaches a `.sync` instruction without all its members steps aside until they come.

use super::Block;
use super::access::PendingCopy;
use crate::error::{Error, Fault, Result};
use crate::lanes::{ALL, Mask, Row, lanes, true_lanes};
use crate::program::{Access, Operation, Predicate};
use crate::shared::Threads;

/// What a register holds before it is written: NaN as an f32 or as either f16, and a wild address.
const POISON: u32 = 0x7fed_7fed;

pub enum Pause {
    TurnOver,
    Barrier,
    Exited,
}

struct Group {
    pc: usize,
    lanes: Mask,
    /// The lanes that it waits for.
    missing: Mask,
}

pub struct Warp {
    pub index: usize,
    pub rows: Vec<Row>,
    pub pc: usize,
    /// The lanes that have a thread.
    pub launched: Mask,
    /// Those that have not exited.
    pub live: Mask,
    /// Those at `pc`.
    pub active: Mask,
    /// The lane to name in an error, if not the first active one.
    pub culprit: Option<usize>,
    pub copies: Vec<PendingCopy>,
    parked: Vec<Group>,
    /// The lowest program counter among the parked groups.
    rejoin: usize,
}

impl Warp {
    pub fn new(index: usize, rows: usize) -> Self {
        let (rows, copies, parked) = (vec![[POISON; 32]; rows], Vec::new(), Vec::new());
        Self { index, rows, pc: 0, launched: 0, live: 0, active: 0, culprit: None, copies, parked, rejoin: usize::MAX }
    }

    pub fn start(&mut self, lanes: Mask) {
        (self.pc, self.launched, self.live, self.active, self.rejoin) = (0, lanes, lanes, lanes, usize::MAX);
        self.copies.clear();
    }

    #[inline(always)]
    pub fn holds(&self, predicate: Predicate) -> Mask {
        true_lanes(&self.rows[predicate.row]) ^ if predicate.negated { ALL } else { 0 }
    }

    pub fn threads(&self, lanes: Mask) -> Threads {
        Threads { warp: self.index as u16, lanes }
    }

    /// Runs until the warp exits, reaches a barrier or has branched backwards `loops` times.
    pub(super) fn run(&mut self, block: &mut Block, mut loops: usize) -> Result<Pause> {
        let instructions = &block.kernel.instructions[..];
        while self.live != 0 {
            if self.pc >= self.rejoin {
                self.switch(0)?;
            }
            let instruction = &instructions[self.pc];
            let mask = instruction.guard.map_or(self.active, |guard| self.active & self.holds(guard));
            let missing = if mask == ALL || mask == 0 { 0 } else { self.members(&instruction.operation, mask) & !mask };
            if missing != 0 {
                self.switch(missing)?;
                continue;
            }
            block.tally.executed[self.pc] += 1;
            block.instructions_left -= 1;
            match &instruction.operation {
                _ if mask == 0 => {}
                Operation::Compute(compute) | Operation::Mma(compute) => compute(&mut self.rows, mask),
                Operation::Access(access) => self.access(block, access, mask)?,
                &Operation::Branch(target) => {
                    if block.instructions_left < 0 {
                        return Err(Error::new(Fault::Runaway, "the block exceeded the instruction limit"));
                    }
                    loops -= usize::from(target <= self.pc);
                    self.park(self.pc + 1, self.active & !mask, 0);
                    (self.pc, self.active) = (target, mask);
                    if loops == 0 {
                        return Ok(Pause::TurnOver);
                    }
                    continue;
                }
                Operation::Exit => {
                    self.live &= !mask;
                    self.active &= !mask;
                    if self.active == 0 {
                        // Groups that waited only for these lanes can go on.
                        self.parked.iter_mut().for_each(|group| group.missing = 0);
                        self.switch(0)?;
                        continue;
                    }
                }
                Operation::Barrier(_) => return Ok(Pause::Barrier),
                Operation::Collective { members, kind } => self.collective(block, kind, *members, mask)?,
                Operation::CommitCopies => self.commit_copies(mask),
                Operation::WaitCopies(pending) => self.wait_copies(block, *pending, mask)?,
                Operation::Trap => return Err(Error::new(Fault::Trap, "trap")),
                Operation::Nothing => {}
            }
            self.pc += 1;
        }
        Ok(Pause::Exited)
    }

    /// The lanes that must execute `operation` together with those in `mask`.
    fn members(&self, operation: &Operation, mask: Mask) -> Mask {
        match operation {
            Operation::Mma(_) => ALL,
            Operation::Access(access) if matches!(**access, Access::Matrices { .. }) => ALL,
            Operation::Barrier(_) => self.live,
            Operation::Collective { members, .. } => {
                lanes(mask).fold(0, |all, lane| all | self.rows[*members][lane]) & self.live
            }
            _ => 0,
        }
    }

    fn park(&mut self, pc: usize, lanes: Mask, missing: Mask) {
        if lanes == 0 {
            return;
        }
        self.rejoin = self.rejoin.min(pc);
        match self.parked.iter_mut().find(|group| group.pc == pc) {
            Some(group) => *group = Group { pc, lanes: group.lanes | lanes, missing: 0 },
            None => self.parked.push(Group { pc, lanes, missing }),
        }
    }

    /// Parks the active lanes, which wait for `missing`, and resumes the earliest group that can run.
    fn switch(&mut self, missing: Mask) -> Result<()> {
        self.park(self.pc, self.active, missing);
        let earliest = (0..self.parked.len()).min_by_key(|&at| (self.parked[at].missing != 0, self.parked[at].pc));
        let Some(group) = earliest.map(|at| self.parked.swap_remove(at)) else { return Ok(()) };
        (self.pc, self.active) = (group.pc, group.lanes);
        self.rejoin = self.parked.iter().map(|group| group.pc).min().unwrap_or(usize::MAX);
        if group.missing != 0 {
            let message = format!("divergent barrier or .sync instruction: lanes {:#x} never reach it", group.missing);
            return Err(Error::new(Fault::Divergence, message));
        }
        Ok(())
    }
}
