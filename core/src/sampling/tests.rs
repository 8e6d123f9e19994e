use super::*;
use crate::random::{Random, draw};

const PROBABILITIES: [f32; 5] = [0.05, 0.4, 0.1, 0.3, 0.15];

fn sampled(temperature: f32) -> RowSampling {
    RowSampling { temperature, ..RowSampling::default() }
}

fn frequencies(sampling: RowSampling) -> [f32; 5] {
    const DRAWS: u64 = 20_000;
    let mut shares = [0.0; 5];
    for key in 0..DRAWS {
        let token =
            RowSampling { key: draw(7, key), ..sampling.clone() }.sample(&mut PROBABILITIES.map(f32::ln)).unwrap();
        shares[token.index()] += 1.0 / DRAWS as f32;
    }
    shares
}

#[test]
fn draws_follow_the_truncated_distribution() {
    let cases = [
        (sampled(1.0), PROBABILITIES),
        (sampled(0.5), PROBABILITIES.map(|p| p * p)),
        (RowSampling { top_k: 2, ..sampled(1.0) }, [0.0, 0.4, 0.0, 0.3, 0.0]),
        (RowSampling { top_p: 0.8, ..sampled(1.0) }, [0.0, 0.4, 0.0, 0.3, 0.15]),
        (RowSampling { min_p: 0.2, ..sampled(1.0) }, [0.0, 0.4, 0.1, 0.3, 0.15]),
        // Top-p sees what top-k left: 0.7 of 0.85 already passes 0.8.
        (RowSampling { top_k: 3, top_p: 0.8, ..sampled(1.0) }, [0.0, 0.4, 0.0, 0.3, 0.0]),
    ];
    for (sampling, weights) in cases {
        let total: f32 = weights.iter().sum();
        for (seen, weight) in frequencies(sampling.clone()).into_iter().zip(weights) {
            assert!((seen - weight / total).abs() < 0.012 && (seen == 0.0) == (weight == 0.0), "{sampling:?}: {seen}");
        }
    }
}

#[test]
fn extreme_settings_choose_the_only_sensible_token() {
    let only = |token| Some([TokenId(token)].into_iter().collect());
    let cases = [
        (sampled(1e-8), 1),
        (sampled(f32::MIN_POSITIVE), 1),
        (RowSampling { top_p: 0.0, ..sampled(1.0) }, 1),
        (RowSampling { min_p: 1.0, ..sampled(1.0) }, 1),
        (RowSampling { top_k: usize::MAX, ..sampled(1e-8) }, 1),
        (RowSampling { allowed: only(0), ..sampled(0.0) }, 0),
        (RowSampling { allowed: only(0), top_p: 0.5, top_k: 3, ..sampled(2.0) }, 0),
    ];
    for (sampling, token) in cases {
        assert!(frequencies(sampling.clone())[token] > 0.999, "{sampling:?}");
    }
}

#[test]
fn top_k_beyond_the_vocabulary_keeps_every_token() {
    assert_eq!(frequencies(RowSampling { top_k: 1_000_000, ..sampled(1.0) }), frequencies(sampled(1.0)));
}

#[test]
fn a_logit_that_is_not_finite_gives_no_token() {
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        for sampling in [sampled(0.0), sampled(1.0)] {
            assert_eq!(sampling.sample(&mut [1.0, bad, 2.0]), None);
        }
    }
}

#[test]
fn penalties_shrink_positive_logits_and_grow_negative_ones() {
    let params = SamplingParams { repetition_penalty: 2.0, ..SamplingParams::default() };
    let penalties = Penalties::new(&params, &[TokenId(1), TokenId(0)], &[(TokenId(0), -0.5)]);
    let mut logits = [4.0, -4.0, 4.0];
    RowSampling { penalties, ..sampled(0.0) }.adjust(&mut logits);
    assert_eq!(logits, [1.5, -8.0, 4.0]);
}

#[test]
fn the_shortlist_is_the_head_of_a_stable_sort() {
    let mut random = Random::new(3);
    for _ in 0..200 {
        let logits: Vec<f32> = (0..1 + random.below(700)).map(|_| random.below(90) as f32 - 45.0).collect();
        let count = 1 + random.below(80);
        let mut sorted: Vec<usize> = (0..logits.len()).collect();
        sorted.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        sorted.truncate(count);
        let mut found = best(&logits, count);
        found.sort_by(Candidate::rank);
        assert_eq!(found.iter().map(|candidate| candidate.token.index()).collect::<Vec<_>>(), sorted);
    }
}
