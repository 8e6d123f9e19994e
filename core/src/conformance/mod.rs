//! One op suite for every backend. Each case is a small graph that runs on the backend and on the reference.
//!
//! Most inputs to matmuls are chosen so that rounding them to int8 loses nothing. That lets a tight tolerance hold even
//! for kernels that do so.

mod attention;
mod case;
mod delta_net;
mod experts;
mod lora;
mod matmul;
mod rig;
mod rows;
mod sample;
mod suites;

use crate::Result;
use crate::backend::Backend;
use crate::reference::Reference;
use crate::step::Output;
use case::Case;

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
    /// The same for attention over an int8 cache, and positions past 32,000 in one.
    Int8Cache,
    /// Heads of 160 to 256 numbers, in both formats of cache.
    WideHeads,
    /// Mixtures of experts.
    Experts,
    /// Gated DeltaNet and its slots.
    DeltaNet,
    /// LoRA, with several adapters in a step.
    Adapters,
    /// Qwen2.5-0.5B's and 7B's shapes, at every batch size where a backend may change kernels.
    RealShapes,
    /// Work that a GPU shares out: each weight format in tiles of every height, and a vocabulary in many slices.
    Tiles,
    /// Positions past 32,000.
    Long,
    /// The same in a KV pool of over 2³² numbers, which is 9 GB.
    Far,
}

/// Runs a suite, with numbers made up from `seed`, on a backend that holds no weights.
// Inlined, so that a program which names one suite carries no other.
#[inline(always)]
pub fn check(backend: &mut dyn Backend, suite: Suite, seed: u64) -> impl Future<Output = Result<Vec<Verdict>>> {
    let cases = match suite {
        Suite::Awkward => suites::awkward(seed),
        Suite::Int8Cache => suites::int8_cache(seed),
        Suite::WideHeads => suites::wide_heads(seed),
        Suite::Experts => suites::experts(seed),
        Suite::DeltaNet => suites::delta_net(seed),
        Suite::Adapters => suites::adapters(seed),
        Suite::RealShapes => suites::real_shapes(seed),
        Suite::Tiles => suites::tiles(seed),
        Suite::Long => suites::long(seed),
        Suite::Far => suites::far(seed),
    };
    check_cases(backend, cases)
}

async fn check_cases(backend: &mut dyn Backend, cases: Vec<Case>) -> Result<Vec<Verdict>> {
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

#[test]
fn a_backend_that_keeps_an_int8_cache_in_f16_fails_every_case() {
    for mut case in suites::int8_cache(0) {
        let run = |case: &Case| pollster::block_on(case.rig.run(&mut Reference::default())).unwrap().1;
        let expected = run(&case);
        case.rig.graph.set_kv_format(crate::kv::KvFormat::F16);
        let found = run(&case);
        let errors = found.iter().zip(&expected).map(|(found, expected)| step_error(found, expected, case.width));
        let error = errors.fold(0.0, f64::max);
        assert!(error > case.tolerance.limit(crate::backend::Precision::F16), "{}: {error}", case.name);
    }
}

/// The rig would also refuse a step that breaks the rules on slots.
#[test]
fn the_reference_gives_finite_numbers_for_experts_states_and_adapters() {
    for suite in [Suite::Experts, Suite::DeltaNet, Suite::Adapters] {
        for verdict in pollster::block_on(check(&mut Reference::default(), suite, 0)).unwrap() {
            assert_eq!(verdict.error, 0.0, "{verdict}");
        }
    }
}
