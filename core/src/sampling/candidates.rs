//! Finds the few tokens that matter in a row of logits.

use std::cmp::Ordering;

use crate::TokenId;

/// Logits are scanned in runs of this length: most hold no candidate, and a few vector compares show it.
pub const RUN: usize = u64::BITS as usize;

/// A token that is still in the running.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    /// Which token.
    pub token: TokenId,
    /// Its logit, after penalties.
    pub logit: f32,
}

impl Candidate {
    /// Best first. Equal logits go by token, so the order never depends on how candidates were found.
    pub(crate) fn rank(&self, other: &Self) -> Ordering {
        (other.logit + 0.0).total_cmp(&(self.logit + 0.0)).then(self.token.cmp(&other.token))
    }
}

/// Whether no logit is NaN or infinite. It folds with no early exit, so that it vectorizes.
#[inline(always)]
pub fn all_finite(logits: &[f32]) -> bool {
    logits.iter().fold(true, |all, logit| all & logit.is_finite())
}

/// The `count` best allowed tokens, in no order.
pub fn best(logits: &[f32], count: usize) -> Vec<Candidate> {
    let run = |index: usize| &logits[index * RUN..logits.len().min((index + 1) * RUN)];
    best_in_runs(logits, count, f32::MIN, |index, floor| reaches(run(index), floor))
}

/// [`best`], of the tokens whose logit is at least `floor`. `run_reaches` says whether a run has one above a floor.
#[inline(always)]
pub fn best_in_runs(
    logits: &[f32],
    count: usize,
    mut floor: f32,
    run_reaches: impl Fn(usize, f32) -> bool,
) -> Vec<Candidate> {
    let mut kept = Vec::new();
    for (index, run) in logits.chunks(RUN).enumerate() {
        if run_reaches(index, floor) {
            kept.extend(run_above(index, run, floor));
            if kept.len() / 2 >= count {
                floor = nth_best_logit(&mut kept, count);
                kept.truncate(count);
            }
        }
    }
    keep_best(&mut kept, count);
    kept
}

/// Every allowed token.
pub fn allowed(logits: &[f32]) -> Vec<Candidate> {
    let all = (0..).map(TokenId).zip(logits).map(|(token, &logit)| Candidate { token, logit });
    let mut found = Vec::with_capacity(logits.len());
    found.extend(all.filter(|candidate| candidate.logit >= f32::MIN));
    found
}

fn reaches(run: &[f32], floor: f32) -> bool {
    run.iter().fold(false, |any, &logit| any | (logit >= floor))
}

/// The tokens of run `index` whose logit is at least `floor`.
#[inline(always)]
pub fn run_above(index: usize, run: &[f32], floor: f32) -> impl Iterator<Item = Candidate> {
    let mut mask = 0;
    for (bit, &logit) in run.iter().enumerate() {
        mask |= u64::from(logit >= floor) << bit;
    }
    in_mask(index, run, mask)
}

/// The tokens of run `index` whose bit is set. A mask is made without branches, which a filter would mispredict.
#[inline(always)]
pub fn in_mask(index: usize, run: &[f32], mut mask: u64) -> impl Iterator<Item = Candidate> {
    (0..mask.count_ones()).map(move |_| {
        let bit = mask.trailing_zeros() as usize;
        mask &= mask - 1;
        Candidate { token: TokenId((index * RUN + bit) as u32), logit: run[bit] }
    })
}

pub fn keep_best(candidates: &mut Vec<Candidate>, count: usize) {
    if count < candidates.len() {
        nth_best_logit(candidates, count);
        candidates.truncate(count);
    }
}

/// The logit that `count` of the candidates reach, which it moves to the front. If there are fewer, the lowest of all.
pub fn nth_best_logit(candidates: &mut [Candidate], count: usize) -> f32 {
    match count.checked_sub(1).filter(|&last| last < candidates.len()) {
        Some(last) => candidates.select_nth_unstable_by(last, Candidate::rank).1.logit,
        None => f32::MIN,
    }
}
