//! Samples from ceilings, by rescoring only the tokens that could change the result.
//!
//! With a short top-k, the best tokens are made exact and sampled as usual. Otherwise only the best one is. A token's
//! noise does not depend on the others, so the draw comes next, as if nothing were truncated, and rescores the tokens
//! whose ceiling would win. Then more are rescored, from the top, until it is proven that top-k and top-p keep the
//! winner or that they drop it. If they drop it, they drop all below it too, and the draw is repeated above it.

use super::tail;
use crate::TokenId;
use crate::sampling::candidates::{RUN, above, best_above, keep_best, lowest_logit};
use crate::sampling::gumbel::GumbelMax;
use crate::sampling::{Candidate, RowSampling, all_finite};

/// The longest top-k that is made exact. Beyond it, proving one winner's rank is cheaper.
pub const MAX_SHORTLIST: usize = 64;

/// Tokens that are worth rescoring together.
const BATCH: usize = 16;
/// A search may rescore one in this many of the vocabulary's tokens, and [`FREE_ROWS`] more.
const BUDGET_DIVISOR: usize = 3;
/// Rescoring this many tokens costs about as much as starting a matmul.
const FREE_ROWS: usize = 256;
/// Sums that are this close, relatively, might compare otherwise if added in another order.
const SUM_SLACK: f64 = 1e-9;

/// How a search ended.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// `None` leaves the row to the full head: it needs too many exact logits, or it has no token to give.
    pub token: Option<TokenId>,
    /// The tokens whose exact logit was computed.
    pub rescored: usize,
}

/// Samples the token that [`RowSampling::sample`] would, given a ceiling on each logit. `rescore` sets candidates'
/// logits to the full head's.
pub fn sample(sampling: &RowSampling, ceilings: &mut [f32], rescore: &mut dyn FnMut(&mut [Candidate])) -> Outcome {
    if !all_finite(ceilings) {
        return Outcome { token: None, rescored: 0 };
    }
    sampling.adjust(ceilings);
    let mut search = Search { sampling, ceilings, exact: Vec::new(), rescore, rescored: 0 };
    Outcome { token: search.run(), rescored: search.rescored }
}

/// Its methods return `None` when they give up. All logits and ceilings are penalized.
struct Search<'a> {
    sampling: &'a RowSampling,
    /// Minus infinity for the tokens that are rescored or not allowed.
    ceilings: &'a mut [f32],
    /// The rescored tokens, less any that are known to miss the top-k.
    exact: Vec<Candidate>,
    rescore: &'a mut dyn FnMut(&mut [Candidate]),
    rescored: usize,
}

impl Search<'_> {
    fn run(&mut self) -> Option<TokenId> {
        if let Some(count) = self.sampling.shortlist().filter(|&count| count <= MAX_SHORTLIST) {
            self.find_best(count)?;
            return self.sampling.sample_among(std::mem::take(&mut self.exact));
        }
        self.find_best(1)?;
        let best = self.exact.iter().copied().min_by(Candidate::rank)?;
        let mut dropped = None;
        loop {
            let winner = self.draw(best, dropped)?;
            if winner.token == best.token || self.is_kept(winner, best)? {
                return Some(winner.token);
            }
            dropped = Some(winner);
        }
    }

    /// Rescores the highest ceilings, in growing batches, until none reaches the `count` best logits.
    fn find_best(&mut self, count: usize) -> Option<()> {
        let mut floor = f32::MIN;
        let mut batch_size = BATCH.max(2 * count);
        loop {
            let mut batch = best_above(self.ceilings, batch_size, floor);
            let is_last = batch.len() < batch_size;
            let highest_left = lowest_logit(&batch);
            self.make_exact(&mut batch)?;
            floor = self.nth_best_logit(count);
            if is_last || highest_left < floor {
                return Some(());
            }
            batch_size *= 4;
        }
    }

    /// The winner among the tokens that min-p keeps and that rank above `dropped`.
    fn draw(&mut self, best: Candidate, dropped: Option<Candidate>) -> Option<Candidate> {
        let sampling = self.sampling;
        let min_log_ratio = sampling.min_p.ln();
        let is_running = |candidate: &Candidate| {
            sampling.log_ratio(candidate.logit, best.logit) >= min_log_ratio
                && dropped.is_none_or(|dropped| candidate.rank(&dropped).is_lt())
        };
        let mut draw = GumbelMax::new(sampling, best);
        self.exact.iter().copied().filter(is_running).for_each(|candidate| draw.offer(candidate));

        let vocabulary = self.ceilings.len();
        let mut batch = Vec::new();
        for start in (0..vocabulary).step_by(RUN) {
            let end = vocabulary.min(start + RUN);
            let run = &self.ceilings[start..end];
            let run_best = Candidate { token: TokenId(start as u32), logit: tail::highest(run) };
            if is_running(&run_best)
                && let Some(is_lucky) = draw.luck_needed(run_best.logit)
            {
                let tokens = (run_best.token.0..).map(TokenId).zip(run);
                let lucky = tokens.filter(|&(token, _)| is_lucky(token));
                let candidates = lucky.map(|(token, &logit)| Candidate { token, logit });
                batch.extend(candidates.filter(|candidate| is_running(candidate) && draw.would_lead(*candidate)));
            }
            if batch.len() >= BATCH || end == vocabulary {
                self.make_exact(&mut batch)?;
                batch.drain(..).filter(is_running).for_each(|candidate| draw.offer(candidate));
            }
        }
        Some(draw.winner)
    }

    /// Whether top-k and top-p keep `winner`.
    fn is_kept(&mut self, winner: Candidate, best: Candidate) -> Option<bool> {
        loop {
            if let Some(is_kept) = self.verdict(winner, best) {
                return Some(is_kept);
            }
            // Each round leaves only tokens that are e times less likely than the last round did.
            let floor = tail::highest(self.ceilings) - self.sampling.temperature.min(1.0);
            if !floor.is_finite() {
                return None;
            }
            self.make_exact(&mut Vec::from_iter(above(self.ceilings, floor)))?;
        }
    }

    /// [`Self::is_kept`], if the answer is the same for any logits below the ceilings.
    fn verdict(&mut self, winner: Candidate, best: Candidate) -> Option<bool> {
        let sampling = self.sampling;
        let top_k = sampling.shortlist().unwrap_or(usize::MAX);
        let top_k_floor = self.nth_best_logit(top_k);
        keep_best(&mut self.exact, top_k);

        let is_ahead = |candidate: &&Candidate| candidate.rank(&winner).is_lt();
        let count_ahead = self.exact.iter().filter(is_ahead).count();
        if count_ahead >= top_k {
            return Some(false);
        }
        let is_in_top_k =
            || top_k >= self.ceilings.len() || count_ahead + tail::count_above(self.ceilings, winner.logit) < top_k;
        if sampling.top_p >= 1.0 {
            return is_in_top_k().then_some(true);
        }

        // Top-p keeps a token if those ahead of it have less than that share of the top-k's mass.
        let mass = |candidate: &Candidate| sampling.mass(candidate.logit, best.logit);
        let unknown_mass = |floor| tail::mass_above(self.ceilings, floor, best.logit, sampling.temperature);
        let top_p = f64::from(sampling.top_p);
        let mass_ahead: f64 = self.exact.iter().filter(is_ahead).map(mass).sum();
        let total: f64 = self.exact.iter().map(mass).sum();
        if mass_ahead < top_p * total {
            let is_in_nucleus = mass_ahead + unknown_mass(winner.logit) < top_p * total * (1.0 - SUM_SLACK);
            (is_in_nucleus && is_in_top_k()).then_some(true)
        } else {
            let is_outside = mass_ahead > top_p * (total + unknown_mass(top_k_floor)) * (1.0 + SUM_SLACK);
            is_outside.then_some(false)
        }
    }

    /// A logit that `count` tokens are known to reach, or the lowest there is.
    fn nth_best_logit(&mut self, count: usize) -> f32 {
        if self.exact.len() < count {
            return f32::MIN;
        }
        self.exact.select_nth_unstable_by(count - 1, Candidate::rank).1.logit
    }

    /// Replaces the ceilings in `batch` with logits.
    fn make_exact(&mut self, batch: &mut [Candidate]) -> Option<()> {
        let budget = self.ceilings.len() / BUDGET_DIVISOR + FREE_ROWS;
        if self.rescored + batch.len() > budget {
            return None;
        }
        self.rescored += batch.len();
        (self.rescore)(batch);
        for candidate in &mut *batch {
            let ceiling = std::mem::replace(&mut self.ceilings[candidate.token.index()], f32::NEG_INFINITY);
            let penalized = self.sampling.penalized(candidate.token, candidate.logit);
            // A ceiling that failed casts doubt on the others.
            if !candidate.logit.is_finite() || penalized > ceiling {
                return None;
            }
            candidate.logit = penalized;
        }
        self.exact.extend_from_slice(batch);
        Some(())
    }
}
