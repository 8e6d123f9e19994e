//! When a drafter pays. The engine has no clock, so time is counted in decode steps of the base model.
//!
//! Two rules decide. An estimate of the acceptance rate says how long a draft is worth making. A balance bounds what a
//! wrong estimate can lose: drafting may spend only what it has saved, and a small allowance. Nothing is lent, since an
//! answer may end at any token.

/// The share of the base model's time that drafts may waste.
const ALLOWANCE: f32 = 0.04;
/// An answer is taken to have at least this many more tokens, which must repay any catching up.
const USUAL_ANSWER: usize = 128;
/// A drafter that skips to the end of a sequence reads at least this many tokens of it.
const MIN_TAIL: usize = 24;
/// What it keeps in hand after that, so that its first wrong drafts do not leave it behind again.
const RESERVE: f32 = 1.5;
/// A smaller expected gain is within the error of the costs.
const LEAST_SPEEDUP: f32 = 1.05;
/// The acceptance rate of a drafter that has not been tried, and how many trials that belief is worth.
const PRIOR_RATE: f32 = 0.75;
const PRIOR_TRIALS: f32 = 10.0;
/// What is left of the evidence after each step. So the estimate drifts back up in a pause, until it asks for a probe.
const DECAY: f32 = 0.99;

/// What work takes, in decode steps of the base model.
#[derive(Clone, Copy, Debug)]
pub struct DraftCosts {
    /// A step of the drafter with one row.
    pub draft_step: f32,
    /// Each further row in that step.
    pub draft_row: f32,
    /// Each row that a step of the base model verifies.
    pub verified_row: f32,
    /// Each row of the base model's prefill.
    pub prefill_row: f32,
}

/// What one sequence's draft would cost now.
#[derive(Clone, Copy, Debug)]
pub struct Prices {
    /// The tokens that the drafter reads first.
    pub unread: usize,
    /// For each of those.
    pub row: f32,
    /// For each token that is drafted and verified.
    pub token: f32,
}

impl DraftCosts {
    /// For a sequence that the drafter is `unread` tokens behind. Every row delays all `running` sequences, and the
    /// `drafting` ones share the drafter's steps.
    pub(in crate::engine) fn prices(&self, unread: usize, running: usize, drafting: usize) -> Prices {
        let running = running as f32;
        Prices {
            unread,
            row: running * self.draft_row,
            token: running * (self.draft_step / drafting as f32 + self.verified_row),
        }
    }
}

impl Prices {
    pub fn of(self, tokens: usize) -> f32 {
        self.catch_up() + self.token * tokens as f32
    }

    fn catch_up(self) -> f32 {
        self.row * self.unread.saturating_sub(1) as f32
    }
}

/// How drafting has gone for one sequence.
#[derive(Default)]
pub struct Ledger {
    hits: f32,
    trials: f32,
    /// The steps saved and allowed, less those spent.
    pub balance: f32,
}

impl Ledger {
    /// Notes that the base model has computed a span of `rows`, drafts aside, and adds the allowance for it.
    pub fn pass(&mut self, rows: usize, costs: &DraftCosts) {
        self.hits *= DECAY;
        self.trials *= DECAY;
        self.balance += ALLOWANCE * (1.0 + costs.prefill_row * (rows - 1) as f32);
    }

    /// Counts a verified draft. Tokens after the first wrong one were never tried.
    pub fn record(&mut self, drafted: usize, accepted: usize) {
        self.hits += accepted as f32;
        self.trials += drafted.min(accepted + 1) as f32;
    }

    /// `prices` for only as many of the latest unread tokens as the balance affords, if those are enough to draft from.
    pub fn affordable_tail(&self, prices: Prices) -> Option<Prices> {
        let unread = ((self.balance - RESERVE) / prices.row) as usize;
        let is_far_behind = prices.of(1) > self.balance && unread < prices.unread;
        (is_far_behind && unread >= MIN_TAIL).then_some(Prices { unread, ..prices })
    }

    /// The length of draft that is expected to be fastest, up to `max_tokens`, for an answer that has `answered` tokens
    /// and may have `left` more.
    pub fn best_length(&self, prices: Prices, max_tokens: usize, answered: usize, left: usize) -> usize {
        let rate = (self.hits + PRIOR_RATE * PRIOR_TRIALS) / (self.trials + PRIOR_TRIALS);
        let mut best_length = 0;
        let mut best_speedup = LEAST_SPEEDUP;
        let mut expected_tokens = 1.0;
        for length in (1..=max_tokens).take_while(|&length| prices.of(length) <= self.balance) {
            expected_tokens = 1.0 + rate * expected_tokens;
            let speedup = expected_tokens / (1.0 + prices.token * length as f32);
            if speedup > best_speedup {
                best_length = length;
                best_speedup = speedup;
            }
        }
        let expected_saving = (1.0 - best_speedup.recip()) * left.min(USUAL_ANSWER.max(answered)) as f32;
        if expected_saving > prices.catch_up() { best_length } else { 0 }
    }
}
