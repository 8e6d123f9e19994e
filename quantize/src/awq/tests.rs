use halfbyte_core::backend::{Backend, Gram};
use halfbyte_core::random::Random;
use halfbyte_core::weights::{Bits, Grouping, Quantized};
use halfbyte_cpu::Kernels;
use ndarray::{Array2, Axis, concatenate};

use super::cholesky::{Cholesky, Damping};
use super::gptq::Gptq;
use super::gram::add_as_matmul;
use super::hessian::{Hessian, Trust};
use super::scales;

const GROUPING: Grouping = Grouping { bits: Bits::Four, group: 32 };
const OUTPUTS: usize = 96;

fn cpu(kernels: Option<Kernels>) -> Box<dyn Backend> {
    halfbyte_cpu::open(kernels, 3.try_into().unwrap()).unwrap()
}

fn noise(random: &mut Random, rows: usize, columns: usize) -> Array2<f32> {
    Array2::from_shape_simple_fn((rows, columns), || random.between(-1.0, 1.0) + random.between(-1.0, 1.0))
}

/// Rows that are correlated, with a few strong inputs and a dead one.
fn activations(random: &mut Random, rows: usize, inputs: usize) -> Array2<f32> {
    let mut all = noise(random, rows, 20).dot(&noise(random, 20, inputs)) + noise(random, rows, inputs);
    all.column_mut(3).fill(0.0);
    for input in (5..inputs).step_by(41) {
        all.column_mut(input).mapv_inplace(|number| 30.0 * number);
    }
    all
}

fn flat(matrix: &Array2<f32>) -> &[f32] {
    matrix.as_slice().unwrap()
}

/// The weights that the levels stand for, with the scales taken out again.
fn quantize(weights: &Array2<f32>, rows: &Array2<f32>, errors: &Array2<f32>, symmetric: bool) -> Array2<f32> {
    let mut hessian = Hessian::new(rows.ncols(), errors.ncols());
    let backend = &mut *cpu(None);
    hessian.add(backend, &Vec::from_iter(concatenate![Axis(1), *rows, *errors].iter().copied())).unwrap();
    let (cholesky, error_products) = hessian.finish(backend).unwrap().factor(GROUPING.group, Trust::TYPICAL).unwrap();
    let sampled = Vec::from_iter(weights.outer_iter().map(|row| row.to_vec()));
    let scales = scales::search(&sampled, &cholesky.pivots(), &Vec::from_iter(0..rows.ncols()), GROUPING.group);
    let gptq = Gptq {
        cholesky: &cholesky,
        error_products: &error_products,
        awq_scales: &scales,
        grouping: GROUPING,
        symmetric,
    };
    let quantized = gptq.quantize(0..OUTPUTS, flat(weights));
    assert!(quantized.scales.iter().all(|scale| scale.is_finite()) && quantized.zeros.iter().all(|&zero| zero < 16));
    assert!(!symmetric || quantized.zeros.iter().all(|&zero| zero == 8));
    Array2::from_shape_fn(weights.dim(), |(output, input)| quantized.weight(output, input) / scales[input])
}

fn loss(rows: &Array2<f32>, wanted: &Array2<f32>, found: &Array2<f32>) -> f32 {
    rows.dot(&(wanted - found).t()).pow2().sum()
}

#[test]
fn every_way_of_summing_a_gram_matrix_is_near_f64s_whatever_the_columns_sizes() {
    for (count, width, columns) in [(1, 32, 32), (259, 96, 64), (601, 1088, 1056)] {
        let mut rows = activations(&mut Random::new(count as u64), count, width);
        rows.column_mut(7).mapv_inplace(|number| 1e6 * number);
        let exact = rows.mapv(f64::from).t().dot(&rows.mapv(f64::from));
        let check = |share: f64, add: &mut dyn FnMut(Gram)| {
            let mut sums = vec![0.0; width * columns];
            (0..2).for_each(|_| add(Gram { rows: flat(&rows), width, sums: &mut sums }));
            for ((row, column), wanted) in exact.indexed_iter().filter(|((row, at), _)| at <= row && *at < columns) {
                let limit = share * (exact[[row, row]] * exact[[column, column]]).sqrt();
                assert!((f64::from(sums[row * columns + column]) / 2.0 - wanted).abs() <= limit, "{row}, {column}");
            }
        };
        for kernels in Kernels::available() {
            let share = if kernels == Kernels::Avx512Vnni { 5e-3 } else { 1e-3 };
            check(share, &mut |gram| assert!(cpu(Some(kernels)).add_gram(gram)));
        }
        check(1e-3, &mut |gram| add_as_matmul(&mut *cpu(None), gram).unwrap());
    }
}

#[test]
fn the_factor_gives_back_the_hessian_and_solves_with_it() {
    for inputs in [32, 160, 416] {
        let rows = activations(&mut Random::new(inputs as u64), 300, inputs);
        let hessian = rows.t().dot(&rows).as_standard_layout().into_owned();
        let cholesky = Cholesky::new(hessian.clone(), 32, Damping { of_own: 0.05, of_median: 0.01 }).unwrap();
        let lower =
            Array2::from_shape_fn(
                hessian.dim(),
                |(row, column)| if column > row { 0.0 } else { cholesky.lower[[row, column]] },
            );
        for ((row, column), found) in lower.dot(&lower.t()).indexed_iter() {
            let one = cholesky.order[row];
            let other = cholesky.order[column];
            let wanted =
                if row == column { 1.0 } else { hessian[[one, other]] / cholesky.norms[one] / cholesky.norms[other] };
            assert!((found - wanted).abs() < 1e-4, "{inputs} at {row}, {column}");
        }
        let mut solved = lower.clone();
        cholesky.solve(&mut solved);
        assert!((solved - Array2::<f32>::eye(inputs)).iter().all(|error| error.abs() < 1e-3));
    }
}

#[test]
fn on_rows_that_it_never_saw_the_error_is_far_below_that_of_rounding_to_nearest() {
    for seed in 0..4 {
        let mut random = Random::new(seed);
        let inputs = 96 + 64 * seed as usize;
        let rows = activations(&mut random, 1200, inputs);
        let mut weights = noise(&mut random, OUTPUTS, inputs);
        weights.row_mut(0).fill(0.0);
        weights.row_mut(1).fill(0.25);
        let [seen, unseen] = [0..1000, 1000..1200].map(|part| rows.slice(ndarray::s![part, ..]).to_owned());
        let plain = Quantized::round(GROUPING, flat(&weights), inputs);
        let plain = Array2::from_shape_fn(weights.dim(), |(output, input)| plain.weight(output, input));
        let ours = quantize(&weights, &seen, &Array2::zeros((1000, 0)), seed % 2 == 1);
        assert!(loss(&unseen, &weights, &ours) < 0.1 * loss(&unseen, &weights, &plain), "seed {seed}");
    }
}

#[test]
fn output_error_that_the_inputs_explain_is_compensated() {
    let mut random = Random::new(9);
    let rows = activations(&mut random, 4000, 160);
    let weights = noise(&mut random, OUTPUTS, 160);
    let wanted = &weights + &(noise(&mut random, OUTPUTS, 160) * 0.2);
    let errors = rows.dot(&(&wanted - &weights).t()).as_standard_layout().into_owned();
    assert!(loss(&rows, &wanted, &quantize(&weights, &rows, &errors, false)) < 0.1 * loss(&rows, &wanted, &weights));
}

#[test]
fn inputs_that_are_always_zero_give_finite_weights() {
    let weights = noise(&mut Random::new(1), OUTPUTS, 64);
    let ours = quantize(&weights, &Array2::zeros((10, 64)), &Array2::zeros((10, 0)), false);
    assert!((&ours - &weights).pow2().sum() < 0.01 * weights.pow2().sum());
}
