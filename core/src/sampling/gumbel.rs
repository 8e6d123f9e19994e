//! The draw: adds noise keyed by token to each log-probability, and takes the maximum. Unlike a walk along cumulative
//! probabilities this needs no order, and a small error in one logit rarely changes the result, so backends agree.

use std::f64::consts::{LN_2, LOG2_E};

use super::RowSampling;
use super::candidates::Candidate;
use crate::TokenId;
use crate::random::draw;

/// How many values a token's random bits can take.
const OUTCOMES: f64 = (1u64 << 32) as f64;
/// Above the noise of the highest of them.
const MAX_NOISE: f64 = 33.0 * LN_2;

/// A draw in progress, among the candidates offered so far.
pub struct GumbelMax<'a> {
    sampling: &'a RowSampling,
    best_logit: f32,
    pub winner: Candidate,
    winning_score: f64,
}

impl<'a> GumbelMax<'a> {
    /// `best` has the row's highest logit, so no truncation drops it.
    pub fn new(sampling: &'a RowSampling, best: Candidate) -> Self {
        Self { sampling, best_logit: best.logit, winner: best, winning_score: noise(bits(sampling, best.token)) }
    }

    pub fn offer(&mut self, candidate: Candidate) {
        if let Some(score) = self.score_if_ahead(candidate) {
            self.winner = candidate;
            self.winning_score = score;
        }
    }

    /// Whether `candidate` would beat the winner so far. If not, it would not with any lower logit.
    pub fn would_lead(&self, candidate: Candidate) -> bool {
        self.score_if_ahead(candidate).is_some()
    }

    /// A mask of the `count` tokens from `peak`'s on. It has each that [`Self::would_lead`] with `peak`'s logit or less.
    #[inline(always)]
    pub fn lucky_tokens(&self, peak: Candidate, count: usize) -> u64 {
        let shortfall = self.winning_score - f64::from(self.sampling.log_ratio(peak.logit, self.best_logit));
        if shortfall >= MAX_NOISE {
            return 0;
        }
        // The noise is below -ln(1 - u), so it makes up the shortfall only if 1 - u is below e^-shortfall.
        let leading_ones_needed = (shortfall * LOG2_E) as u32;
        let lucky_from = !u32::MAX.unbounded_shr(leading_ones_needed);
        let mut mask = 0;
        for bit in 0..count {
            let bits = bits(self.sampling, TokenId(peak.token.0.wrapping_add(bit as u32)));
            mask |= u64::from(bits >= lucky_from) << bit;
        }
        mask
    }

    fn score_if_ahead(&self, candidate: Candidate) -> Option<f64> {
        let log_ratio = f64::from(self.sampling.log_ratio(candidate.logit, self.best_logit));
        let bits = bits(self.sampling, candidate.token);
        // The leading ones bound -ln(1 - u), so most tokens lose without a logarithm.
        let has_a_chance = log_ratio + f64::from(bits.leading_ones() + 1) * LN_2 > self.winning_score;
        has_a_chance.then(|| log_ratio + noise(bits)).filter(|&score| score > self.winning_score)
    }
}

#[inline(always)]
fn bits(sampling: &RowSampling, token: TokenId) -> u32 {
    (draw(sampling.key, token.0.into()) >> 32) as u32
}

fn noise(bits: u32) -> f64 {
    let uniform = (f64::from(bits) + 0.5) / OUTCOMES;
    -(-uniform.ln()).ln()
}
