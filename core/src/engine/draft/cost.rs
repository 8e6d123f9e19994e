//! When a drafter pays. The engine has no clock, so time is counted in decode steps of the base model.
//!
//! Two rules decide. An estimate of the acceptance rate says how long a draft is worth making. A balance bounds what a
//! wrong estimate can lose: drafting may spend only what it has saved, and a small allowance.

/// The share of the base model's time that drafts may waste.
const ALLOWANCE: f32 = 0.04;
/// An answer is taken to have this many tokens: it gets their allowance in advance, and they must repay any catching up.
const USUAL_ANSWER: usize = 128;
/// Many answers end within so many tokens, and could not repay an advance, so it comes only after them.
const SHORT_ANSWER: usize = 16;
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
    /// For the tokens that the drafter has yet to read.
    pub catch_up: f32,
    /// For each token that is drafted and verified.
    pub token: f32,
}

impl DraftCosts {
    /// For a sequence that the drafter is `unread` tokens behind. Every row delays all `running` sequences, and the
    /// `drafting` ones share the drafter's steps.
    pub(in crate::engine) fn prices(&self, unread: usize, running: usize, drafting: usize) -> Prices {
        let running = running as f32;
        Prices {
            catch_up: running * self.draft_row * unread.saturating_sub(1) as f32,
            token: running * (self.draft_step / drafting as f32 + self.verified_row),
        }
    }
}

impl Prices {
    pub fn of(self, tokens: usize) -> f32 {
        self.catch_up + self.token * tokens as f32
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
    /// Notes that the base model has computed a span of `rows`, drafts aside. Returns the allowance for it.
    pub fn pass(&mut self, rows: usize, costs: &DraftCosts) -> f32 {
        self.hits *= DECAY;
        self.trials *= DECAY;
        ALLOWANCE * (1.0 + costs.prefill_row * (rows - 1) as f32)
    }

    /// Counts a verified draft. Tokens after the first wrong one were never tried.
    pub fn record(&mut self, drafted: usize, accepted: usize) {
        self.hits += accepted as f32;
        self.trials += drafted.min(accepted + 1) as f32;
    }

    /// The length of draft that is expected to be fastest, up to `max_tokens`, for an answer that has `answered` tokens
    /// and may have `left` more. The balance of the whole engine binds too, so that short answers cannot each lose
    /// their advance.
    pub fn best_length(&self, prices: Prices, max_tokens: usize, answered: usize, left: usize, total: f32) -> usize {
        let advance = ALLOWANCE * USUAL_ANSWER.saturating_sub(answered).min(left) as f32;
        let credit = self.balance.min(total) + if answered < SHORT_ANSWER { 0.0 } else { advance };
        let rate = (self.hits + PRIOR_RATE * PRIOR_TRIALS) / (self.trials + PRIOR_TRIALS);
        let mut best_length = 0;
        let mut best_speedup = LEAST_SPEEDUP;
        let mut expected_tokens = 1.0;
        for length in (1..=max_tokens).take_while(|&length| prices.of(length) <= credit) {
            expected_tokens = 1.0 + rate * expected_tokens;
            let speedup = expected_tokens / (1.0 + prices.token * length as f32);
            if speedup > best_speedup {
                best_length = length;
                best_speedup = speedup;
            }
        }
        let expected_saving = (1.0 - best_speedup.recip()) * left.min(USUAL_ANSWER.max(answered)) as f32;
        if expected_saving > prices.catch_up { best_length } else { 0 }
    }
}
