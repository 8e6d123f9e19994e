use super::*;
use crate::TokenId;
use crate::random::Random;
use crate::sampling::{Candidate, Penalties, RowSampling, SamplingParams};
use crate::step::OutputRow;

const VOCABULARY: usize = 50_000;

struct Logits<'a>(&'a [f32]);

impl Rescorer for Logits<'_> {
    fn rescore(&mut self, candidates: &mut [Candidate]) {
        for candidate in candidates {
            candidate.logit = self.0[candidate.token.index()];
        }
    }

    fn vectorized<R>(&self, pass: impl FnOnce() -> R) -> R {
        pass()
    }
}

fn one_of<T: Copy>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len())]
}

/// Logits whose probabilities fall as a power of their rank, as a language model's do.
fn zipf_logits(random: &mut Random, vocabulary: usize, exponent: f32) -> Vec<f32> {
    (0..vocabulary).map(|_| -exponent * random.between(1e-6, 1.0).ln() - 5.0).collect()
}

/// Half the ceilings are tight, so that they tie with logits.
fn search(random: &mut Random, sampling: &RowSampling, logits: &[f32], slack: f32) -> Outcome {
    let mut ceilings = Vec::from_iter(logits.iter().map(|logit| logit + random.between(-slack, slack).max(0.0)));
    sample(sampling, &mut ceilings, Logits(logits))
}

fn any_sampling(random: &mut Random, vocabulary: usize) -> RowSampling {
    let some_tokens =
        |random: &mut Random, count| Vec::from_iter((0..count).map(|_| TokenId(random.below(vocabulary) as u32)));
    let params = SamplingParams { repetition_penalty: one_of(random, &[1.0, 0.5, 1.3]), ..SamplingParams::default() };
    let bias = some_tokens(random, 3).into_iter().map(|token| (token, one_of(random, &[0.0, 6.0, -1e30])));
    let bias = Vec::from_iter(bias);
    let allowed_count = one_of(random, &[0, 0, 0, 1, 40, vocabulary]);
    RowSampling {
        temperature: one_of(random, &[0.0, f32::MIN_POSITIVE, 0.1, 0.7, 1.0, 1.0, 1.5, 100.0, f32::MAX]),
        top_k: one_of(random, &[0, 0, 0, 1, 20, MAX_SHORTLIST, MAX_SHORTLIST + 1, 200, vocabulary, usize::MAX]),
        top_p: one_of(random, &[1.0, 1.0, 0.0, 0.3, 0.5, 0.9, 0.999]),
        min_p: one_of(random, &[0.0, 0.0, 0.0, 0.05, 1.0]),
        key: random.bits(),
        penalties: Penalties::new(&params, &some_tokens(random, 50), &bias),
        allowed: (allowed_count > 0).then(|| some_tokens(random, allowed_count).into_iter().collect()),
    }
}

#[test]
fn a_search_gives_the_full_heads_token_for_any_sampling_and_any_true_ceilings() {
    const CASES: usize = 30_000;
    let mut random = Random::new(1);
    let mut decided = 0;
    for case in 0..CASES {
        let vocabulary = 1 + random.below(2000);
        let exponent = one_of(&mut random, &[0.5, 1.2, 2.0]);
        let mut logits = zipf_logits(&mut random, vocabulary, exponent);
        let has_ties = case % 3 == 0;
        if has_ties {
            logits.iter_mut().for_each(|logit| *logit = logit.round());
        }
        let sampling = any_sampling(&mut random, vocabulary);
        let slack = one_of(&mut random, &[0.0, 0.5, 3.0]);
        if let Some(token) = search(&mut random, &sampling, &logits, slack).token {
            assert_eq!(Some(token), sampling.sample(&mut logits), "case {case}: {sampling:?}");
            decided += 1;
        }
    }
    assert!(decided > CASES * 85 / 100, "only {decided} searches gave a token");
}

#[test]
fn usual_sampling_rescores_under_a_fiftieth_of_the_vocabulary() {
    const ROWS: usize = 200;
    let mut random = Random::new(2);
    for (temperature, top_k, top_p) in [(0.0, 0, 1.0), (1.0, 50, 1.0), (1.0, 1000, 0.9), (1.0, 0, 0.9), (1.0, 0, 1.0)] {
        let mut rescored = 0;
        for _ in 0..ROWS {
            let sampling = RowSampling { temperature, top_k, top_p, key: random.bits(), ..RowSampling::default() };
            let logits = zipf_logits(&mut random, VOCABULARY, 2.0);
            let outcome = search(&mut random, &sampling, &logits, 4.0);
            assert!(outcome.token.is_some(), "{sampling:?}");
            rescored += outcome.rescored;
        }
        assert!(rescored < ROWS * VOCABULARY / 50, "top-k {top_k}, top-p {top_p}: {}", rescored / ROWS);
    }
}

#[test]
fn a_failed_ceiling_or_a_number_that_is_not_finite_leaves_the_row_to_the_full_head() {
    let cases = [
        ([1.0, 2.0], [1.5, 2.5], Some(TokenId(1))),
        ([1.0, 2.0], [1.5, 1.9], None),
        ([1.0, f32::NAN], [1.5, 2.5], None),
        ([1.0, 2.0], [f32::INFINITY, 2.5], None),
        ([1.0, 2.0], [f32::NAN, 2.5], None),
    ];
    for (logits, mut ceilings, token) in cases {
        assert_eq!(sample(&RowSampling::default(), &mut ceilings, Logits(&logits)).token, token, "{logits:?}");
    }
}

#[test]
fn tokens_with_low_ceilings_can_push_a_winner_out_of_a_top_ks_nucleus() {
    const TOP_K: usize = MAX_SHORTLIST + 1;
    // The best token, a top-k's worth with loose ceilings, and a few better ones with tight ceilings.
    let logits = [vec![0.5], vec![0.0; TOP_K], vec![0.1; 20]].concat();
    let ceilings = [vec![0.5], vec![10.0; TOP_K], vec![0.1; 20]].concat();
    for key in 0..200 {
        let sampling = RowSampling { temperature: 1.0, top_k: TOP_K, top_p: 0.5, key, ..RowSampling::default() };
        let outcome = sample(&sampling, &mut ceilings.clone(), Logits(&logits));
        assert_eq!(outcome.token, sampling.sample(&mut logits.clone()), "key {key}");
    }
}

#[test]
fn a_tie_at_the_edge_of_the_nucleus_is_given_up_early() {
    let mut logits = Vec::from_iter((0..VOCABULARY).map(|token| -(token as f32)));
    logits[1] = logits[0];
    let outcomes = Vec::from_iter((0..20).map(|key| {
        let sampling = RowSampling { temperature: 1e-8, top_p: 0.5, key, ..RowSampling::default() };
        sample(&sampling, &mut logits.clone(), Logits(&logits))
    }));
    assert!(outcomes.iter().any(|outcome| outcome.token.is_none()));
    assert!(outcomes.iter().all(|outcome| outcome.rescored < 100), "{outcomes:?}");
}

#[test]
fn the_unknown_mass_is_never_too_low_and_at_most_seven_percent_too_high() {
    let mut random = Random::new(3);
    for _ in 0..2000 {
        let sampling = RowSampling { temperature: random.between(0.2, 3.0), ..RowSampling::default() };
        let mut values = Vec::from_iter((0..1 + random.below(200)).map(|_| random.between(-12.0, 4.0)));
        let floor = values[0];
        let mass: f64 = values.iter().filter(|&&value| value >= floor).map(|&value| sampling.mass(value, 4.0)).sum();
        let bound =
            ceilings::Ceilings::new(&mut values, &sampling).unwrap().mass_above(floor, 4.0, sampling.temperature);
        assert!((mass..mass * 1.07).contains(&bound), "{bound} for {mass}");
    }
}

/// The ceilings of a copy with no rounding and steps of zero, less the logits.
fn excess_of_ceilings(head: &[Vec<f32>], hidden: &[f32]) -> Vec<f32> {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let standardizer = Standardizer::fit(head.len(), hidden.len(), &|token, row| row.copy_from_slice(&head[token]));
    let query = standardizer.query(hidden);
    let mut copy = head.to_vec();
    copy.iter_mut().for_each(|row| standardizer.standardize(row));
    let mut ceilings = Vec::from_iter(copy.iter().map(|row| dot(row, &query.input)));
    query.raise(&mut ceilings, &vec![0.0; head.len()]);
    ceilings.iter().zip(head).map(|(ceiling, row)| ceiling - dot(row, hidden)).collect()
}

#[test]
fn standardizing_keeps_the_logits_even_where_columns_never_vary() {
    let mut random = Random::new(4);
    for (vocabulary, varying_columns) in [(1, 64), (50, 0), (50, 1), (5000, 64)] {
        let mean = Vec::from_iter((0..64).map(|_| random.between(-3.0, 3.0)));
        let hidden = Vec::from_iter((0..64).map(|_| random.between(-3.0, 3.0)));
        let mut weight = |column: usize| mean[column] + random.between(-0.1, 0.1) * f32::from(column < varying_columns);
        let head = Vec::from_iter((0..vocabulary).map(|_| Vec::from_iter((0..64).map(&mut weight))));
        for excess in excess_of_ceilings(&head, &hidden) {
            assert!((0.0..0.01).contains(&excess), "{vocabulary} tokens, {varying_columns} columns vary: {excess}");
        }
    }
}

const EASY: Outcome = Outcome { token: Some(TokenId(0)), rescored: 500 };

fn top_p_row() -> OutputRow {
    OutputRow {
        sampling: RowSampling { temperature: 1.0, top_p: 0.9, ..RowSampling::default() },
        ..OutputRow::greedy(0)
    }
}

/// How often each row is screened in 1,000 steps, if its search always ends as given.
fn times_screened(ledger: &mut Ledger, batch: &[(OutputRow, Outcome)]) -> Vec<usize> {
    let rows = Vec::from_iter(batch.iter().map(|(row, _)| row.clone()));
    let mut times = vec![0; rows.len()];
    for _ in 0..1000 {
        let mut outcomes = vec![None; rows.len()];
        for index in ledger.choose(&rows) {
            outcomes[index] = Some(batch[index].1);
            times[index] += 1;
        }
        ledger.record(VOCABULARY, &rows, &outcomes);
    }
    times
}

#[test]
fn a_screen_that_does_not_pay_is_rarely_tried_until_it_pays_again() {
    let gives_up = Outcome { token: None, rescored: 10_000 };
    let mut ledger = Ledger::default();
    assert_eq!(times_screened(&mut ledger, &[(top_p_row(), EASY)]), [1000]);
    assert_eq!(ledger.take_counts(), HeadCounts { screened: 1000, full: 0, rescored: 500_000 });

    let [tries] = times_screened(&mut ledger, &[(top_p_row(), gives_up)])[..] else { panic!() };
    assert!((1..50).contains(&tries), "{tries}");
    assert_eq!(ledger.take_counts(), HeadCounts { screened: 0, full: 1000, rescored: 10_000 * tries as u64 });
    assert!(times_screened(&mut ledger, &[(top_p_row(), EASY)])[0] > 950);
}

#[test]
fn rescoring_that_pays_for_one_row_does_not_for_a_batch_that_would_share_the_full_head() {
    let deep = (top_p_row(), Outcome { rescored: 15_000, ..EASY });
    assert_eq!(times_screened(&mut Ledger::default(), std::slice::from_ref(&deep)), [1000]);

    let mut batch = vec![deep; 8];
    batch.push((OutputRow::greedy(0), EASY));
    let times = times_screened(&mut Ledger::default(), &batch);
    assert!(times[0] < 50 && times[8] == 1000, "{times:?}");
}

#[test]
fn a_few_rows_join_one_that_needs_the_full_head() {
    for (rows, screened) in [(1, 0), (4, 0), (5, 4)] {
        let mut rows = vec![OutputRow::greedy(0); rows];
        rows[0].wants_logits = true;
        assert_eq!(Ledger::default().choose(&rows).len(), screened);
    }
}
