//! What `Experts` means for one row.

use super::matrix::{Matrix, add_scaled, glu, softmax};
use crate::graph::{Experts, Glu};

/// The weighted sum of what the experts that `logits` choose make of a normalised row.
pub fn mix(op: &Experts, gate_up: &Matrix, down: &Matrix, logits: &[f32], row: &[f32]) -> Vec<f32> {
    let hidden = row.len();
    if !logits.iter().all(|logit| logit.is_finite()) {
        return vec![f32::NAN; hidden];
    }
    let channels = down.spec.inputs;
    let mut sum = vec![0.0; hidden];
    for (expert, weight) in route(op, &logits[..op.experts]) {
        let [gates, ups] = [expert, op.experts + expert]
            .map(|block| gate_up.partial_matvec(block * channels..(block + 1) * channels, row));
        let result = down.partial_matvec(expert * hidden..(expert + 1) * hidden, &glu(Glu::SwiGlu, &gates, &ups));
        add_scaled(&mut sum, &result, weight);
    }
    sum
}

/// The chosen experts and their weights, the best first.
fn route(op: &Experts, logits: &[f32]) -> Vec<(usize, f64)> {
    let probs = softmax(logits.iter().copied().map(f64::from).collect());
    let mut chosen = Vec::new();
    for _ in 0..op.top_k {
        let others = (0..op.experts).filter(|expert| !chosen.contains(expert));
        chosen.extend(others.reduce(|best, next| if logits[next] > logits[best] { next } else { best }));
    }
    let total = if op.renormalizes { chosen.iter().map(|&expert| probs[expert]).sum() } else { 1.0 };
    chosen.into_iter().map(|expert| (expert, probs[expert] / total)).collect()
}
