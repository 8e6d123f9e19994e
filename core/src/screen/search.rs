//! Samples from ceilings, by rescoring only the tokens that could change the result.
//!
//! With a short top-k, the best tokens are made exact and sampled as usual. Otherwise only the best one is. A token's
//! noise does not depend on the others, so the draw comes next, as if nothing were truncated, and rescores the tokens
//! whose ceiling would win. Then more are rescored, from the top, until it is proven that top-k and top-p keep the
//! winner or that they drop it. If they drop it, they drop all below it too, and the draw is repeated above it.

use super::ceilings::Ceilings;
use crate::TokenId;
use crate::sampling::candidates::{in_mask, keep_best, nth_best_logit};
use crate::sampling::gumbel::GumbelMax;
use crate::sampling::{Candidate, RowSampling};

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
/// The most rounds of a proof. By then the unknown mass is negligible, and only a tie at the cut is still open.
const MAX_ROUNDS: usize = 32;

/// How many of the best tokens a search makes exact, if they alone decide the row.
pub fn exact_shortlist(sampling: &RowSampling) -> Option<usize> {
    sampling.shortlist().filter(|&count| count <= MAX_SHORTLIST)
}

/// What a search needs of its backend.
pub trait Rescorer {
    /// Sets candidates' logits to the full head's.
    fn rescore(&mut self, candidates: &mut [Candidate]);

    /// Runs a pass over the vocabulary, with the processor's widest vectors if `pass` is inlined.
    fn vectorized<R>(&self, pass: impl FnOnce() -> R) -> R;
}

/// [`Rescorer::vectorized`], with the inlining that it needs.
macro_rules! vectorized {
    ($rescorer:expr, $pass:expr) => {
        $rescorer.vectorized(
            #[inline(always)]
            || $pass,
        )
    };
}

/// How a search ended.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// `None` leaves the row to the full head: it needs too many exact logits, or it has no token to give.
    pub token: Option<TokenId>,
    /// The tokens whose exact logit was computed.
    pub rescored: usize,
}

/// Samples the token that [`RowSampling::sample`] would, given a ceiling on each logit. It overwrites them.
pub fn sample(sampling: &RowSampling, ceilings: &mut [f32], rescorer: impl Rescorer) -> Outcome {
    let Some(ceilings) = vectorized!(rescorer, Ceilings::new(ceilings, sampling)) else {
        return Outcome { token: None, rescored: 0 };
    };
    let mut search = Search { sampling, ceilings, exact: Vec::new(), rescorer, rescored: 0 };
    Outcome { token: search.run(), rescored: search.rescored }
}

/// One row's search. Its methods return `None` to give up.
struct Search<'a, R> {
    sampling: &'a RowSampling,
    ceilings: Ceilings<'a>,
    /// The rescored tokens, penalized, less any that are known to miss the top-k.
    exact: Vec<Candidate>,
    rescorer: R,
    rescored: usize,
}

impl<R: Rescorer> Search<'_, R> {
    fn run(&mut self) -> Option<TokenId> {
        if let Some(count) = exact_shortlist(self.sampling) {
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
        while self.ceilings.highest() >= floor {
            self.make_exact(&vectorized!(self.rescorer, self.ceilings.best(batch_size, floor)))?;
            floor = nth_best_logit(&mut self.exact, count);
            batch_size *= 4;
        }
        Some(())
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
        self.exact.iter().copied().filter(is_running).for_each(|exact| draw.offer(exact));

        let mut batch = Vec::new();
        for index in 0..self.ceilings.runs() {
            let peak = self.ceilings.peak(index);
            if is_running(&peak) {
                let run = self.ceilings.run(index);
                let lucky = in_mask(index, run, vectorized!(self.rescorer, draw.lucky_tokens(peak, run.len())));
                batch.extend(lucky.filter(|candidate| is_running(candidate) && draw.would_lead(*candidate)));
            }
            if batch.len() >= BATCH || index + 1 == self.ceilings.runs() {
                self.make_exact(&batch)?.iter().copied().filter(is_running).for_each(|exact| draw.offer(exact));
                batch.clear();
            }
        }
        Some(draw.winner)
    }

    /// Whether top-k and top-p keep `winner`.
    fn is_kept(&mut self, winner: Candidate, best: Candidate) -> Option<bool> {
        for _ in 0..MAX_ROUNDS {
            if let Some(is_kept) = self.verdict(winner, best) {
                return Some(is_kept);
            }
            // A round lowers the highest unknown mass by a factor of e, or by one logit if that is less.
            let floor = self.ceilings.highest() - self.sampling.temperature.min(1.0);
            if !floor.is_finite() {
                return None;
            }
            self.make_exact(&vectorized!(self.rescorer, self.ceilings.above(floor)))?;
        }
        None
    }

    /// [`Self::is_kept`], if the answer is the same for any logits below the ceilings.
    fn verdict(&mut self, winner: Candidate, best: Candidate) -> Option<bool> {
        let sampling = self.sampling;
        let top_k = sampling.shortlist().unwrap_or(usize::MAX);
        let top_k_floor = nth_best_logit(&mut self.exact, top_k);
        keep_best(&mut self.exact, top_k);

        let is_ahead = |candidate: &Candidate| candidate.rank(&winner).is_lt();
        let count_ahead = self.exact.iter().copied().filter(is_ahead).count();
        if count_ahead >= top_k {
            return Some(false);
        }
        let has_top_k = top_k < self.ceilings.vocabulary();
        let is_in_top_k =
            !has_top_k || count_ahead + vectorized!(self.rescorer, self.ceilings.count_above(winner.logit)) < top_k;
        if sampling.top_p >= 1.0 {
            return is_in_top_k.then_some(true);
        }

        // Top-p keeps a token if those ahead of it have less than that share of the top-k's mass.
        let top_p = f64::from(sampling.top_p);
        let mut total = 0.0;
        let mut mass_ahead = 0.0;
        for candidate in &self.exact {
            let mass = sampling.mass(candidate.logit, best.logit);
            total += mass;
            mass_ahead += if is_ahead(candidate) { mass } else { 0.0 };
        }
        if mass_ahead < top_p * total {
            // Unknown mass ahead adds to the total too, unless it pushes known tokens out of the top-k.
            let share = top_p * (1.0 - SUM_SLACK);
            let room_ahead = (share * total - mass_ahead) / if has_top_k { 1.0 } else { 1.0 - share };
            (is_in_top_k && self.unknown_mass_is_below(room_ahead, winner.logit, best)).then_some(true)
        } else {
            let room_behind = mass_ahead * (1.0 - SUM_SLACK) / top_p - total;
            self.unknown_mass_is_below(room_behind, top_k_floor, best).then_some(false)
        }
    }

    /// Whether the tokens that have only a ceiling, of `floor` or more, must together have less mass than `limit`.
    fn unknown_mass_is_below(&self, limit: f64, floor: f32, best: Candidate) -> bool {
        let highest = self.ceilings.highest();
        let one_is_too_much = highest >= floor && self.sampling.mass(highest, best.logit) >= limit;
        let temperature = self.sampling.temperature;
        !one_is_too_much && vectorized!(self.rescorer, self.ceilings.mass_above(floor, best.logit, temperature)) < limit
    }

    /// Rescores a batch of ceilings, and returns their logits.
    fn make_exact(&mut self, batch: &[Candidate]) -> Option<&[Candidate]> {
        let budget = self.ceilings.vocabulary() / BUDGET_DIVISOR + FREE_ROWS;
        if self.rescored + batch.len() > budget {
            return None;
        }
        self.rescored += batch.len();
        vectorized!(self.rescorer, self.ceilings.remove(batch));
        let first = self.exact.len();
        self.exact.extend_from_slice(batch);
        self.rescorer.rescore(&mut self.exact[first..]);
        for (exact, ceiling) in self.exact[first..].iter_mut().zip(batch) {
            let penalized = self.sampling.penalized(exact.token, exact.logit);
            // A ceiling that failed casts doubt on the others.
            if !exact.logit.is_finite() || penalized > ceiling.logit {
                return None;
            }
            exact.logit = penalized;
        }
        Some(&self.exact[first..])
    }
}
