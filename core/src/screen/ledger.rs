//! Decides which rows are screened. The tokens are the same either way, so this changes only the speed.
//!
//! Whether a row pays is known only afterwards: a flat distribution under top-p needs most of its logits. So the ledger
//! keeps what the screen has saved lately, as a share of the full head's cost. In debt, rows take the full head, which
//! slowly earns the screen another try.

use super::search::{Outcome, exact_shortlist};
use crate::step::OutputRow;

/// The copy's cost, as a share of a 16-bit head's.
const COPY_COST: f32 = 0.28;
/// Up to this many rows, a head costs one reading of it. Beyond, multiplications bound it.
const ROWS_PER_READ: usize = 4;
/// The most savings that are remembered.
const MAX_BALANCE: f32 = 4.0;
/// What a step on the full head pays off, and so the most that a useless screen adds to the head's cost.
const REPAYMENT: f32 = 1.0 / 64.0;

/// How a program's output rows got their tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct HeadCounts {
    /// The output rows that the screen decided.
    pub screened: u64,
    /// Those that went through the full head, at once or after a search.
    pub full: u64,
    /// The rows of the head that searches rescored.
    pub rescored: u64,
}

/// What the screen has saved lately on one head.
pub struct Ledger {
    /// One for each [`account`].
    balances: [f32; 2],
    counts: HeadCounts,
}

/// Proving that a winner survives the truncation can cost far more than other rows do, and must not put them in debt.
fn account(OutputRow { sampling, .. }: &OutputRow) -> usize {
    let is_truncated = sampling.top_k > 0 || sampling.top_p < 1.0;
    usize::from(is_truncated && exact_shortlist(sampling).is_none())
}

/// What a head costs for `rows`, in readings of it.
fn reads(rows: usize) -> f32 {
    if rows == 0 { 0.0 } else { (rows as f32 / ROWS_PER_READ as f32).max(1.0) }
}

impl Default for Ledger {
    fn default() -> Self {
        Self { balances: [MAX_BALANCE; 2], counts: HeadCounts::default() }
    }
}

impl Ledger {
    /// The indices of a step's output rows that should be screened.
    pub fn choose(&self, rows: &[OutputRow]) -> Vec<usize> {
        let may_pay = |row: &OutputRow| !row.wants_logits && self.balances[account(row)] >= 0.0;
        let chosen = Vec::from_iter((0..rows.len()).filter(|&index| may_pay(&rows[index])));
        let all_fit_in_a_needed_read = chosen.len() < rows.len() && rows.len() <= ROWS_PER_READ;
        if all_fit_in_a_needed_read { Vec::new() } else { chosen }
    }

    /// Enters a step, with the outcome for each of its rows that was screened.
    pub fn record(&mut self, vocabulary: usize, rows: &[OutputRow], outcomes: &[Option<Outcome>]) {
        for (number, balance) in self.balances.iter_mut().enumerate() {
            let entries = rows.iter().zip(outcomes).filter(|(row, _)| account(row) == number);
            let searches = Vec::from_iter(entries.filter_map(|(_, outcome)| *outcome));
            let rescored: usize = searches.iter().map(|search| search.rescored).sum();
            let undecided = searches.iter().filter(|search| search.token.is_none()).count();
            let saving = if searches.is_empty() {
                REPAYMENT
            } else {
                let extra_reads = rescored as f32 / vocabulary as f32 + reads(undecided);
                1.0 - COPY_COST - extra_reads / reads(searches.len())
            };
            *balance = MAX_BALANCE.min(*balance + saving);
            self.counts.rescored += rescored as u64;
        }
        let decided = outcomes.iter().flatten().filter(|search| search.token.is_some()).count();
        self.counts.screened += decided as u64;
        self.counts.full += (rows.len() - decided) as u64;
    }

    /// The counts since the last call.
    pub fn take_counts(&mut self) -> HeadCounts {
        std::mem::take(&mut self.counts)
    }
}
