//! How far the quantized model is from the dense one, on text that it was not calibrated on.

use std::ops::Range;

use halfbyte_core::checkpoint::{Part, Recipe, WeightPlan};
use halfbyte_core::conformance::row_error;
use halfbyte_core::graph::{Graph, Norm, Op};
use halfbyte_core::weights::{Role, WeightId};
use halfbyte_core::{Error, Result, TokenId};
use pollster::block_on;
use rayon::prelude::*;

use crate::calibration::{Layer, ResidualStream, Runner, Streams, Windows, linear_graph, total_rows};
use crate::job::Job;
use crate::report::{LayerError, Report};
use crate::settings::Layout;
use crate::text::Corpus;

/// Tokens of the vocabulary that are scored at a time. A whole head can be larger than any layer.
pub const HEAD_SLICE: usize = 4096;
/// The final norm's gains, and a slice of the head.
const HEAD_WEIGHTS: [WeightId; 2] = [WeightId(0), WeightId(1)];
const WORST_LAYERS: usize = 3;

/// The mean relative error of `layer`'s output rows, given the dense model's input.
pub fn layer_error(
    layer: &Layer,
    runner: &mut Runner,
    dense_input: &ResidualStream,
    dense_output: &ResidualStream,
    windows: &[Range<usize>],
) -> Result<f64> {
    let width = dense_input.width;
    let mut total = 0.0;
    runner.run_windows(&layer.graph(&[], &[layer.residual()]), dense_input, windows, |_, rows, _, [output]| {
        let target = dense_output.read(&rows)?;
        let errors = output.chunks(width).zip(target.chunks(width)).map(|(output, target)| row_error(output, target));
        // A row of zeros has no relative error.
        total += errors.filter(|error| error.is_finite()).sum::<f64>();
        Ok(())
    })?;
    Ok(total / total_rows(windows) as f64)
}

/// Compares the two models on the held-out text. `outputs` are their last layers' results.
pub fn report(
    job: &Job,
    runner: &mut Runner,
    corpus: &Corpus,
    windows: &Windows,
    outputs: &Streams,
    layer_errors: Vec<f64>,
    fingerprint: &str,
) -> Result<Report> {
    let positions = score_positions(job, runner, corpus, windows, outputs)?;
    let mean = |of: &dyn Fn(&Position) -> f64| positions.iter().map(of).sum::<f64>() / positions.len() as f64;
    let mut worst_layers =
        Vec::from_iter(layer_errors.iter().enumerate().map(|(layer, &error)| LayerError { layer, error }));
    worst_layers.sort_by(|one, other| other.error.total_cmp(&one.error));
    worst_layers.truncate(WORST_LAYERS);
    Ok(Report {
        version: job.version,
        format: match (job.layout(), job.settings.scheme.group().unwrap_or_default()) {
            (Layout::AwqGemm, group) => format!("AWQ int4, groups of {group}"),
            (Layout::PackedInt4, group) => format!("compressed-tensors int4, symmetric groups of {group}"),
            (Layout::Int8, _) => "compressed-tensors int8, one scale for each output".into(),
        },
        calibration: job.settings.scheme.calibration().map_or("none".into(), |calibration| {
            format!("{} × {} tokens of {}", calibration.samples, calibration.length, calibration.source)
        }),
        held_out: corpus.held_out_from.clone(),
        tokens: positions.len(),
        perplexity_before: mean(&|position| position.dense.loss()).exp(),
        perplexity_after: mean(&|position| position.quantized.loss()).exp(),
        kl: mean(&Position::kl),
        top1: mean(&|position| f64::from(position.dense.argmax == position.quantized.argmax)),
        worst_layers,
        layer_errors,
        fingerprint: fingerprint.into(),
        sha256: Default::default(),
    })
}

/// Runs the head over both models' outputs, a slice of the vocabulary at a time.
fn score_positions(
    job: &Job,
    runner: &mut Runner,
    corpus: &Corpus,
    windows: &Windows,
    outputs: &Streams,
) -> Result<Vec<Position>> {
    let labels = corpus.held_out.iter().flat_map(|window| window[1..].iter().copied());
    let mut positions = Vec::from_iter(labels.map(Position::new));
    let vocabulary = job.config().vocabulary;
    runner.begin_task("report", 0, vocabulary.div_ceil(HEAD_SLICE) * 2 * positions.len());
    for first_token in (0..vocabulary).step_by(HEAD_SLICE) {
        let tokens = first_token..vocabulary.min(first_token + HEAD_SLICE);
        let head = load_head(job, runner, tokens.clone())?;
        let mut remaining = &mut positions[..];
        for window in &windows.held_out {
            // A window's last row has no label.
            let rows = window.start..window.end - 1;
            let dense = logits(runner, &head, &outputs.dense, &rows)?;
            let quantized = logits(runner, &head, &outputs.quantized, &rows)?;
            let of_window = remaining.split_off_mut(..rows.len()).expect("each row with a label has a position");
            let each = (of_window, dense.par_chunks(tokens.len()), quantized.par_chunks(tokens.len())).into_par_iter();
            job.threads.install(|| {
                each.for_each(|(position, dense, quantized)| position.add(first_token, dense, quantized));
            });
        }
        HEAD_WEIGHTS.into_iter().for_each(|id| runner.backend().release_weight(id));
    }
    Ok(positions)
}

fn logits(runner: &mut Runner, head: &Graph, stream: &ResidualStream, rows: &Range<usize>) -> Result<Vec<f32>> {
    let mut logits = Vec::new();
    runner.run_windows(head, stream, std::slice::from_ref(rows), |_, _, _, [step_logits]| {
        logits.extend(step_logits);
        Ok(())
    })?;
    Ok(logits)
}

/// Loads the head's rows for `tokens`, and returns a graph that gives their logits.
fn load_head(job: &Job, runner: &mut Runner, tokens: Range<usize>) -> Result<Graph> {
    let Some(Op::Sample(sample)) = job.blueprint.graph.ops.last() else {
        return Err(Error::Request("the model has no output head".into()));
    };
    let gains = &job.blueprint.recipes[sample.norm.gains.0];
    let head = &job.blueprint.recipes[sample.head.0];
    let slice =
        Recipe::new(Role::Projection, head.stored_inputs, vec![Part { outputs: tokens, ..head.parts[0].clone() }]);
    let plan = block_on(WeightPlan::new(&[gains.clone(), slice], None, &job.tensors, job.folder.source()))?;
    block_on(halfbyte_core::load::upload(&plan, job.folder.source(), runner.backend()))?;
    let [gains, slice] = HEAD_WEIGHTS;
    Ok(linear_graph(Some(Norm { gains, ..sample.norm }), slice, &plan.spec(slice)))
}

/// Both models' predictions at one position, over the slices of the vocabulary so far.
struct Position {
    /// The token that follows in the text.
    label: TokenId,
    dense: OnlineSoftmax,
    quantized: OnlineSoftmax,
    /// The sum of the dense logit less the quantized one, weighted as the terms of `dense.row_sum` are.
    logit_gap: f64,
}

struct OnlineSoftmax {
    row_max: f32,
    argmax: usize,
    /// The sum of `exp(logit - row_max)`.
    row_sum: f64,
    label_logit: f32,
}

impl Position {
    fn new(label: TokenId) -> Self {
        Self { label, dense: OnlineSoftmax::EMPTY, quantized: OnlineSoftmax::EMPTY, logit_gap: 0.0 }
    }

    fn add(&mut self, first_token: usize, dense: &[f32], quantized: &[f32]) {
        let old_max = self.dense.row_max;
        self.dense.add(first_token, dense, self.label);
        self.quantized.add(first_token, quantized, self.label);
        let row_max = self.dense.row_max;
        let rescale = f64::from(old_max - row_max).exp();
        let weighted_gap = |(dense, quantized): (&f32, &f32)| f64::from((dense - row_max).exp() * (dense - quantized));
        self.logit_gap = self.logit_gap * rescale + dense.iter().zip(quantized).map(weighted_gap).sum::<f64>();
    }

    /// KL(dense ‖ quantized).
    fn kl(&self) -> f64 {
        self.logit_gap / self.dense.row_sum - self.dense.logsumexp() + self.quantized.logsumexp()
    }
}

impl OnlineSoftmax {
    const EMPTY: Self = Self { row_max: f32::MIN, argmax: 0, row_sum: 0.0, label_logit: 0.0 };

    fn add(&mut self, first_token: usize, logits: &[f32], label: TokenId) {
        let old_max = self.row_max;
        for (token, &logit) in (first_token..).zip(logits) {
            if logit > self.row_max {
                self.row_max = logit;
                self.argmax = token;
            }
            if token == label.index() {
                self.label_logit = logit;
            }
        }
        let rescale = f64::from(old_max - self.row_max).exp();
        let probs = logits.iter().map(|logit| f64::from((logit - self.row_max).exp()));
        self.row_sum = self.row_sum * rescale + probs.sum::<f64>();
    }

    fn logsumexp(&self) -> f64 {
        f64::from(self.row_max) + self.row_sum.ln()
    }

    /// The cross-entropy of the label.
    fn loss(&self) -> f64 {
        self.logsumexp() - f64::from(self.label_logit)
    }
}

#[test]
fn slices_add_up_to_the_whole_distribution() {
    let dense = [0.1f32, 0.2, 0.7].map(|p| p.ln() + 90.0);
    let quantized = [0.5f32, 0.25, 0.25].map(f32::ln);
    let mut position = Position::new(TokenId(1));
    position.add(0, &dense[..2], &quantized[..2]);
    position.add(2, &dense[2..], &quantized[2..]);
    let kl = 0.1 * 0.2f64.ln() + 0.2 * 0.8f64.ln() + 0.7 * 2.8f64.ln();
    assert!((position.kl() - kl).abs() < 1e-4);
    assert!((position.dense.loss().exp() - 5.0).abs() < 1e-3);
    assert_eq!([position.dense.argmax, position.quantized.argmax], [2, 0]);
}
