//! One op suite for every backend. Each case is a small graph that runs on the backend and on the reference.
//!
//! Most inputs to matmuls are chosen so that rounding them to int8 loses nothing. That lets a tight tolerance hold even
//! for kernels that do so.

mod attention;
mod case;
mod matmul;
mod rig;
mod rows;
mod sample;
mod suites;

use crate::Result;
use crate::backend::Backend;
use crate::reference::Reference;
use crate::step::Output;

/// How one case went.
#[derive(Clone, Debug)]
pub struct Verdict {
    /// The op and its shape.
    pub case: String,
    /// The backend's kernel for that op.
    pub kernel: String,
    /// The worst row's `‖ours − reference‖ / ‖reference‖`. Infinite if another token was sampled.
    pub error: f64,
    /// The largest error that passes.
    pub tolerance: f64,
}

impl Verdict {
    /// Whether the kernel agrees with the reference.
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}: error {:.1e}, limit {:.0e}, in {}", self.case, self.error, self.tolerance, self.kernel)
    }
}

/// A set of cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    /// Small shapes that nothing divides. Takes well under a second.
    Awkward,
    /// Qwen2.5-0.5B's and 7B's shapes, at every batch size where a backend may change kernels.
    RealShapes,
    /// Positions past 32,000.
    Long,
    /// The same in a KV pool of over 2³² numbers, which is 9 GB.
    Far,
}

/// Runs a suite, with numbers made up from `seed`, on a backend that holds no weights.
pub async fn check(backend: &mut dyn Backend, suite: Suite, seed: u64) -> Result<Vec<Verdict>> {
    let cases = match suite {
        Suite::Awkward => suites::awkward(seed),
        Suite::RealShapes => suites::real_shapes(seed),
        Suite::Long => suites::long(seed),
        Suite::Far => suites::far(seed),
    };
    let mut verdicts = Vec::new();
    for case in cases {
        let (_, expected) = case.rig.run(&mut Reference::default()).await?;
        let (kernel, found) = case.rig.run(backend).await?;
        let errors = found.iter().zip(&expected).map(|(found, expected)| step_error(found, expected, case.width));
        verdicts.push(Verdict {
            case: case.name,
            kernel,
            error: errors.fold(0.0, f64::max),
            tolerance: case.tolerance.limit(backend.device().activations),
        });
    }
    Ok(verdicts)
}

fn step_error(found: &Output, expected: &Output, width: usize) -> f64 {
    let tokens = |output: &Output| output.row_outputs.iter().map(|row| row.token).collect::<Vec<_>>();
    let numbers = |output: &Output| {
        let logits = output.row_outputs.iter().filter_map(|row| row.logits.as_ref());
        output.taps.iter().chain(logits).flatten().copied().collect::<Vec<f32>>()
    };
    let ours = numbers(found);
    let theirs = numbers(expected);
    if tokens(found) != tokens(expected) || ours.len() != theirs.len() {
        return f64::INFINITY;
    }
    ours.chunks(width).zip(theirs.chunks(width)).map(|(ours, theirs)| row_error(ours, theirs)).fold(0.0, f64::max)
}

/// `‖found − expected‖ / ‖expected‖`, and infinite where that is NaN.
pub fn row_error(found: &[f32], expected: &[f32]) -> f64 {
    let distance: f64 = found.iter().zip(expected).map(|(&a, &b)| (f64::from(a) - f64::from(b)).powi(2)).sum();
    let error = (distance / expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt();
    if error.is_nan() { f64::INFINITY } else { error }
}
