//! How far the rounded model is from the dense one, on text that it was not fitted to.

use std::ops::Range;

use halfbyte_core::checkpoint::{Part, Recipe, WeightPlan};
use halfbyte_core::conformance::row_error;
use halfbyte_core::graph::{Graph, Linear, Norm, Op, Rows};
use halfbyte_core::weights::{Role, WeightId};
use halfbyte_core::{Error, Result, TokenId};
use pollster::block_on;
use serde::{Deserialize, Serialize};

use crate::conversion::Job;
use crate::layer::Layer;
use crate::runner::Runner;
use crate::settings::Scheme;
use crate::stream::{Stream, Windows};
use crate::text::Corpus;

/// Tokens of the vocabulary that are scored at a time. A whole head can be larger than any layer.
pub const HEAD_SLICE: usize = 4096;
const WORST_LAYERS: usize = 3;

/// What was made, and what it lost.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// The format, in words.
    pub format: String,
    /// The text that rounding was fitted to, in words.
    pub calibration: String,
    /// The text that the figures are from, in words.
    pub held_out: String,
    /// The tokens of it that were scored.
    pub tokens: usize,
    /// The dense model's.
    pub perplexity_before: f64,
    /// The rounded model's.
    pub perplexity_after: f64,
    /// The mean KL(dense ‖ rounded), in nats.
    pub kl: f64,
    /// The share of positions with the same best token.
    pub top1: f64,
    /// The greatest of `layer_errors`.
    pub worst_layers: Vec<LayerError>,
    /// Each layer's mean `‖rounded − dense‖ / ‖dense‖` over its output rows, given the dense model's input.
    pub layer_errors: Vec<f64>,
    /// Stands for the model, the text and the settings.
    pub fingerprint: String,
}

/// One of [`Report::layer_errors`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LayerError {
    /// Counted from 0, as tensors' names do.
    pub layer: usize,
    /// Its error.
    pub error: f64,
}

pub(crate) fn layer_error(
    layer: &Layer,
    runner: &mut Runner,
    [input, dense]: [&Stream; 2],
    windows: &[Range<usize>],
) -> Result<f64> {
    let mut total = 0.0;
    runner.sweep(&layer.whole(), input, windows, |rows, _, [ours]| {
        let theirs = dense.read(&rows)?;
        let errors =
            ours.chunks(input.width).zip(theirs.chunks(input.width)).map(|(ours, theirs)| row_error(ours, theirs));
        // A row of zeros has no relative error.
        total += errors.filter(|error| error.is_finite()).sum::<f64>();
        Ok(())
    })?;
    Ok(total / Windows::rows(windows) as f64)
}

/// `streams` are the last layer's results.
pub(crate) fn report(
    job: &Job,
    runner: &mut Runner,
    (corpus, windows): (&Corpus, &Windows),
    streams: &[Stream; 2],
    layer_errors: Vec<f64>,
    fingerprint: &str,
) -> Result<Report> {
    let next_tokens = corpus.held_out.iter().flat_map(|window| window[1..].iter().copied());
    let mut positions = Vec::from_iter(next_tokens.map(Position::new));
    let scored = Vec::from_iter(windows.held_out.iter().map(|window| window.start..window.end - 1));
    let vocabulary = job.folder.checkpoint.config.vocabulary;
    runner.begin("report", 0, vocabulary.div_ceil(HEAD_SLICE) * 2 * positions.len());
    for first in (0..vocabulary).step_by(HEAD_SLICE) {
        let tokens = first..vocabulary.min(first + HEAD_SLICE);
        let (graph, mut positions) = (load_head(job, runner, tokens.clone())?, positions.iter_mut());
        for window in scored.chunks(1) {
            let [mut dense, mut rounded] = [Vec::new(), Vec::new()];
            for (stream, logits) in streams.iter().zip([&mut dense, &mut rounded]) {
                runner.sweep(&graph, stream, window, |_, _, [more]| {
                    logits.extend(more);
                    Ok(())
                })?;
            }
            let rows = dense.chunks(tokens.len()).zip(rounded.chunks(tokens.len()));
            rows.zip(&mut positions).for_each(|(logits, position)| position.add(first, logits.into()));
        }
    }

    let mean = |of: &dyn Fn(&Position) -> f64| positions.iter().map(of).sum::<f64>() / positions.len() as f64;
    let mut worst_layers =
        Vec::from_iter(layer_errors.iter().enumerate().map(|(layer, &error)| LayerError { layer, error }));
    worst_layers.sort_by(|one, other| other.error.total_cmp(&one.error));
    worst_layers.truncate(WORST_LAYERS);
    Ok(Report {
        format: match job.settings.scheme {
            Scheme::Awq { group, .. } => format!("AWQ int4, groups of {}", group.unwrap_or_default()),
            Scheme::Int8 => "compressed-tensors int8, one scale for each output".into(),
        },
        calibration: job.settings.scheme.calibration().map_or("none".into(), |calibration| {
            format!("{} × {} tokens of {}", calibration.samples, calibration.length, calibration.source)
        }),
        held_out: corpus.held_out_from.clone(),
        tokens: positions.len(),
        perplexity_before: mean(&|position| position.models[0].loss()).exp(),
        perplexity_after: mean(&|position| position.models[1].loss()).exp(),
        kl: mean(&Position::divergence),
        top1: mean(&|position| f64::from(position.models[0].best == position.models[1].best)),
        worst_layers,
        layer_errors,
        fingerprint: fingerprint.into(),
    })
}

/// Loads the head's rows for `tokens`, and returns a graph that gives their logits.
fn load_head(job: &Job, runner: &mut Runner, tokens: Range<usize>) -> Result<Graph> {
    let Some(Op::Sample(select)) = job.blueprint.graph.ops.last() else {
        return Err(Error::Request("the model has no output head".into()));
    };
    let (gains, head) = (&job.blueprint.recipes[select.norm.gains.0], &job.blueprint.recipes[select.head.0]);
    let slice = Recipe::new(
        Role::Projection,
        head.stored_inputs,
        vec![Part { outputs: tokens.clone(), ..head.parts[0].clone() }],
    );
    let plan = block_on(WeightPlan::new(&[gains.clone(), slice], None, &job.tensors, job.folder.source()))?;
    block_on(halfbyte_core::load::upload(&plan, job.folder.source(), runner.backend()))?;

    let mut graph = Graph::default();
    let [input, output] = [head.stored_inputs, tokens.len()].map(|width| graph.value(Rows::Tokens, width));
    let norm = Some(Norm { gains: WeightId(0), ..select.norm });
    graph.ops = vec![
        Op::Feed { port: 0, output: input },
        Op::Linear(Linear { input, norm, weight: WeightId(1), bias: None, residual: false, output }),
        Op::Tap(output),
    ];
    Ok(graph)
}

/// What the slices so far say of one position. Sums are of odds, relative to the highest logit so far.
struct Position {
    next: TokenId,
    models: [Softmax; 2],
    /// The dense model's odds times the difference of the logits.
    gap: f64,
}

#[derive(Clone, Copy)]
struct Softmax {
    highest: f32,
    best: usize,
    total: f64,
    /// The logit of the token that does follow.
    actual: f32,
}

impl Position {
    fn new(next: TokenId) -> Self {
        Self { next, models: [Softmax { highest: f32::MIN, best: 0, total: 0.0, actual: 0.0 }; 2], gap: 0.0 }
    }

    fn add(&mut self, first_token: usize, [dense, rounded]: [&[f32]; 2]) {
        let before = self.models[0].highest;
        self.models[0].add(first_token, dense, self.next);
        self.models[1].add(first_token, rounded, self.next);
        let highest = self.models[0].highest;
        let gaps =
            dense.iter().zip(rounded).map(|(dense, rounded)| f64::from((dense - highest).exp() * (dense - rounded)));
        self.gap = self.gap * f64::from(before - highest).exp() + gaps.sum::<f64>();
    }

    fn divergence(&self) -> f64 {
        let [dense, rounded] = self.models;
        self.gap / dense.total - dense.log_total() + rounded.log_total()
    }
}

impl Softmax {
    fn add(&mut self, first_token: usize, logits: &[f32], next: TokenId) {
        let before = self.highest;
        for (token, &logit) in (first_token..).zip(logits) {
            if logit > self.highest {
                (self.highest, self.best) = (logit, token);
            }
            if token == next.index() {
                self.actual = logit;
            }
        }
        let odds = logits.iter().map(|logit| f64::from((logit - self.highest).exp()));
        self.total = self.total * f64::from(before - self.highest).exp() + odds.sum::<f64>();
    }

    fn log_total(&self) -> f64 {
        f64::from(self.highest) + self.total.ln()
    }

    fn loss(&self) -> f64 {
        self.log_total() - f64::from(self.actual)
    }
}

#[test]
fn slices_add_up_to_the_whole_distribution() {
    let (dense, rounded) = ([0.1f32, 0.2, 0.7].map(|p| p.ln() + 90.0), [0.5f32, 0.25, 0.25].map(f32::ln));
    let mut position = Position::new(TokenId(1));
    position.add(0, [&dense[..2], &rounded[..2]]);
    position.add(2, [&dense[2..], &rounded[2..]]);
    let kl = 0.1 * 0.2f64.ln() + 0.2 * 0.8f64.ln() + 0.7 * 2.8f64.ln();
    assert!((position.divergence() - kl).abs() < 1e-4);
    assert!((position.models[0].loss().exp() - 5.0).abs() < 1e-3);
    assert_eq!(position.models.map(|model| model.best), [2, 0]);
}
