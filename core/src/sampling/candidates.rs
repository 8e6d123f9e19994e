//! Finds the few tokens that matter in a row of logits.

use std::cmp::Ordering;

use crate::TokenId;

/// Logits are scanned in runs of this length: most hold no candidate, and a few vector compares show it.
pub const RUN: usize = 64;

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
pub fn all_finite(logits: &[f32]) -> bool {
    logits.iter().fold(true, |all, logit| all & logit.is_finite())
}

/// The `count` best allowed tokens, in no order.
pub fn best(logits: &[f32], count: usize) -> Vec<Candidate> {
    best_above(logits, count, f32::MIN)
}

/// The `count` best of the tokens whose logit is at least `floor`, in no order.
pub fn best_above(logits: &[f32], count: usize, mut floor: f32) -> Vec<Candidate> {
    let mut kept = Vec::new();
    for (index, run) in logits.chunks(RUN).enumerate() {
        if reaches(run, floor) {
            kept.extend(run_above(index, run, floor));
            if kept.len() / 2 >= count {
                keep_best(&mut kept, count);
                floor = lowest_logit(&kept);
            }
        }
    }
    keep_best(&mut kept, count);
    kept
}

/// The tokens whose logit is at least `floor`.
pub fn above(logits: &[f32], floor: f32) -> impl Iterator<Item = Candidate> {
    let runs = logits.chunks(RUN).enumerate().filter(move |(_, run)| reaches(run, floor));
    runs.flat_map(move |(index, run)| run_above(index, run, floor))
}

fn reaches(run: &[f32], floor: f32) -> bool {
    run.iter().fold(false, |any, &logit| any | (logit >= floor))
}

fn run_above(index: usize, run: &[f32], floor: f32) -> impl Iterator<Item = Candidate> {
    let tokens = ((index * RUN) as u32..).map(TokenId);
    tokens.zip(run).filter(move |(_, logit)| **logit >= floor).map(|(token, &logit)| Candidate { token, logit })
}

pub fn keep_best(candidates: &mut Vec<Candidate>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, Candidate::rank);
        candidates.truncate(count);
    }
}

pub fn lowest_logit(candidates: &[Candidate]) -> f32 {
    candidates.iter().map(|candidate| candidate.logit).fold(f32::MAX, f32::min)
}
