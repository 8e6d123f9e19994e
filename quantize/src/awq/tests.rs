use halfbyte_core::random::Random;
use ndarray::Array2;

use super::*;

const GROUPING: Grouping = Grouping { bits: Bits::Four, group: 32 };
const OUTPUTS: usize = 70;

fn noise(random: &mut Random, rows: usize, columns: usize) -> Array2<f32> {
    Array2::from_shape_simple_fn((rows, columns), || random.between(-1.0, 1.0) + random.between(-1.0, 1.0))
}

/// Rows that are correlated, with a few strong inputs and a dead one.
fn activations(random: &mut Random, rows: usize, inputs: usize) -> Array2<f32> {
    let mut all = noise(random, rows, 20).dot(&noise(random, 20, inputs)) + noise(random, rows, inputs);
    all.column_mut(3).fill(0.0);
    (5..inputs).step_by(41).for_each(|input| all.column_mut(input).mapv_inplace(|number| 30.0 * number));
    all
}

fn flat(matrix: &Array2<f32>) -> &[f32] {
    matrix.as_slice().unwrap()
}

/// The weights that the levels stand for, with the scales taken out again.
fn fit(weights: &Array2<f32>, rows: &Array2<f32>, drift: &Array2<f32>, symmetric: bool) -> Array2<f32> {
    let mut gram = Gram::new(rows.ncols(), drift.ncols());
    gram.add(flat(rows), flat(drift));
    let (factor, drift) = gram.factor(GROUPING.group).unwrap();
    let scales = scales::search(flat(weights), &factor, &Vec::from_iter(0..rows.ncols()), GROUPING.group);
    let rounding = Rounding { factor: &factor, drift: &drift, scales: &scales, grouping: GROUPING, symmetric };
    let rounded = rounding.round(0..OUTPUTS, flat(weights));
    assert!(rounded.scales.iter().all(|scale| scale.is_finite()) && rounded.zeros.iter().all(|&zero| zero < 16));
    assert!(!symmetric || rounded.zeros.iter().all(|&zero| zero == 8));
    Array2::from_shape_fn(weights.dim(), |(output, input)| rounded.weight(output, input) / scales[input])
}

fn cost(rows: &Array2<f32>, wanted: &Array2<f32>, found: &Array2<f32>) -> f32 {
    rows.dot(&(wanted - found).t()).pow2().sum()
}

#[test]
fn the_factor_gives_back_the_gram_matrix_and_solves_with_it() {
    for inputs in [32, 160, 416] {
        let rows = activations(&mut Random::new(inputs as u64), 300, inputs);
        let gram = rows.t().dot(&rows).as_standard_layout().into_owned();
        let factor = factor::Factor::new(gram.clone(), 32, 0.05).unwrap();
        let lower = Array2::from_shape_fn(
            gram.dim(),
            |(row, column)| if column > row { 0.0 } else { factor.lower[[row, column]] },
        );
        for ((row, column), found) in lower.dot(&lower.t()).indexed_iter() {
            let (one, other) = (factor.order[row], factor.order[column]);
            let wanted = if row == column {
                1.0
            } else {
                gram[[one, other]] / factor.magnitudes[one] / factor.magnitudes[other]
            };
            assert!((found - wanted).abs() < 1e-4, "{inputs} at {row}, {column}");
        }
        let mut solved = lower.clone();
        factor.solve(&mut solved);
        assert!((solved - Array2::<f32>::eye(inputs)).iter().all(|error| error.abs() < 1e-3));
    }
}

#[test]
fn on_rows_that_it_never_saw_the_error_is_far_below_plain_roundings() {
    for seed in 0..4 {
        let (mut random, inputs) = (Random::new(seed), 96 + 64 * seed as usize);
        let (rows, mut weights) = (activations(&mut random, 1200, inputs), noise(&mut random, OUTPUTS, inputs));
        weights.row_mut(0).fill(0.0);
        weights.row_mut(1).fill(0.25);
        let [seen, unseen] = [0..1000, 1000..1200].map(|part| rows.slice(ndarray::s![part, ..]).to_owned());
        let plain = Quantized::round(GROUPING, flat(&weights), inputs);
        let plain = Array2::from_shape_fn(weights.dim(), |(output, input)| plain.weight(output, input));
        let ours = fit(&weights, &seen, &Array2::zeros((1000, 0)), seed % 2 == 1);
        assert!(cost(&unseen, &weights, &ours) < 0.1 * cost(&unseen, &weights, &plain), "seed {seed}");
    }
}

#[test]
fn drift_that_the_inputs_explain_is_made_up_for() {
    let mut random = Random::new(9);
    let (rows, weights) = (activations(&mut random, 4000, 160), noise(&mut random, OUTPUTS, 160));
    let wanted = &weights + &(noise(&mut random, OUTPUTS, 160) * 0.2);
    let drift = rows.dot(&(&wanted - &weights).t()).as_standard_layout().into_owned();
    assert!(cost(&rows, &wanted, &fit(&weights, &rows, &drift, false)) < 0.1 * cost(&rows, &wanted, &weights));
}

#[test]
fn inputs_that_are_always_zero_give_finite_weights() {
    let weights = noise(&mut Random::new(1), OUTPUTS, 64);
    let ours = fit(&weights, &Array2::zeros((10, 64)), &Array2::zeros((10, 0)), false);
    assert!((&ours - &weights).pow2().sum() < 0.01 * weights.pow2().sum());
}
