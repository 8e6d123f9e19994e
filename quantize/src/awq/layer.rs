//! Quantizes a layer's matrices in turn, and folds each one's AWQ scales into the weight that makes its input.
//!
//! The first three Hessians are summed while the dense model's stream passes the layer. The down projection's come from
//! the quantized stream, through all that is rounded by then.

use std::ops::Range;

use halfbyte_core::Result;
use halfbyte_core::backend::Backend;
use halfbyte_core::graph::{Experts, Linear, Op};
use halfbyte_core::weights::{Bits, Grouping, WeightId};

use super::dense::DenseMatrix;
use super::experts::Routes;
use super::hessian::{Hessian, Trust};
use super::rounder::Rounder;
use super::weights::QuantizedLayer;
use crate::calibration::{Activations, Block, Layer, ResidualStream, Runner, Streams, inverse_rms, normalize};
use crate::job::Job;
use crate::settings::Scheme;
use crate::text_source::TextSource;
use crate::workdir::Workdir;

/// The activations that a layer is calibrated on.
pub struct Samples<'a> {
    /// The output of the quantized layers before it.
    pub input: &'a ResidualStream,
    /// The layer's output in the dense model.
    pub target: &'a ResidualStream,
    /// With no windows, weights are rounded to nearest.
    pub windows: &'a [Range<usize>],
    pub workdir: &'a Workdir,
}

pub struct LayerQuantizer<'a> {
    layer: &'a Layer<'a>,
    rounder: Rounder<'a>,
    quantized: QuantizedLayer,
    /// Of the mixer's readers, its writer, and the MLP's readers.
    hessians: Vec<Hessian>,
}

impl<'a> LayerQuantizer<'a> {
    /// `None` unless the job's scheme is AWQ.
    pub fn new(job: &'a Job, layer: &'a Layer) -> Result<Option<Self>> {
        let Scheme::Awq { group: Some(group), symmetric, .. } = job.settings.scheme else { return Ok(None) };
        let is_own_text = job.settings.scheme.calibration().is_some_and(|it| it.source == TextSource::Model);
        let trust = if is_own_text { Trust::STAND_IN } else { Trust::TYPICAL };
        let rounder = Rounder { threads: &job.threads, grouping: Grouping { bits: Bits::Four, group }, symmetric, trust };
        Ok(Some(Self { layer, rounder, quantized: QuantizedLayer::new(layer)?, hessians: Vec::new() }))
    }

    /// Takes in some calibration rows of the dense model.
    pub fn observe(&mut self, backend: &mut dyn Backend, activations: Activations) -> Result<()> {
        let Activations { rows, mut input, mixed, mut middle } = activations;
        for (block, residual) in [(&self.layer.mixer, &mut input), (&self.layer.mlp, &mut middle)] {
            normalize(residual, &self.quantized.floats[&block.norm().gains], block.norm().epsilon);
        }
        let inputs = [input, mixed, middle];
        if self.hessians.is_empty() {
            self.hessians.extend(inputs.iter().map(|numbers| Hessian::new(numbers.len() / rows.len(), 0)));
        }
        self.hessians.iter_mut().zip(&inputs).try_for_each(|(hessian, numbers)| hessian.add(backend, numbers))
    }

    /// The layer must be loaded. Some of its weights in the backend are replaced on the way.
    pub fn finish(mut self, runner: &mut Runner, samples: &Samples) -> Result<QuantizedLayer> {
        let layer = self.layer;
        let Ok([mixer_input, mixed, mlp_input]) = <[_; 3]>::try_from(std::mem::take(&mut self.hessians)) else {
            for (id, _) in layer.recipes().filter(|&(id, _)| layer.quantizes(id)) {
                self.rounder.to_nearest(&DenseMatrix::read(layer, id)?, &mut self.quantized);
            }
            return Ok(self.quantized);
        };
        self.quantize_readers(runner, &layer.mixer, mixer_input)?;
        self.quantize_out(runner, mixed)?;
        self.quantize_readers(runner, &layer.mlp, mlp_input)?;
        self.quantized.upload(layer, runner.backend())?;
        if let Some(experts) = layer.experts() {
            self.quantize_expert_downs(runner, samples, experts)?;
        }
        if let Some(down) = &layer.mlp.writer {
            self.quantize_down(runner, samples, down)?;
        }
        Ok(self.quantized)
    }

    /// All experts share their input's Hessian, so it does not matter which of them the text reached.
    fn quantize_readers(&mut self, runner: &mut Runner, block: &Block, hessian: Hessian) -> Result<()> {
        let readers = block.readers.iter().map(|&(_, id)| id).filter(|&id| self.layer.quantizes(id));
        let channels = Vec::from_iter(0..self.layer.plan.spec(block.norm().gains).outputs);
        let scales = self.quantize(runner, &Vec::from_iter(readers), hessian, &channels)?;
        self.quantized.divide_input(block, &scales);
        Ok(())
    }

    fn quantize_out(&mut self, runner: &mut Runner, hessian: Hessian) -> Result<()> {
        let layer = self.layer;
        let graph = &layer.blueprint.graph;
        let out = [layer.out().weight];
        let mut qkv = None;
        for op in &graph.ops {
            match op {
                Op::Rope(rope) => qkv = layer.maker_of(rope.qkv),
                Op::Attention(attention) => {
                    // Query heads that share a KV head must share scales.
                    let head_dim = graph.caches[attention.cache.0].head_dim;
                    let channels = attention.kv_head_of.iter().flat_map(|head| head * head_dim..(head + 1) * head_dim);
                    let scales = self.quantize(runner, &out, hessian, &Vec::from_iter(channels))?;
                    self.quantized.divide_last_outputs(qkv.expect("a matmul makes the values"), &scales);
                    break;
                }
                Op::DeltaNet(delta_net) => {
                    // Each head's result passes the same norm, which would undo a scale on its values.
                    let shape = graph.states[delta_net.state.0];
                    let channels = (0..shape.value_width()).map(|input| input % shape.value_dim);
                    let scales = self.quantize(runner, &out, hessian, &Vec::from_iter(channels))?;
                    self.quantized.divide_vector(delta_net.norm.gains, 0, &scales);
                    break;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// A down projection that writes the residual stream does so last, and so corrects the error that has built up there.
    fn quantize_down(&mut self, runner: &mut Runner, samples: &Samples, down: &Linear) -> Result<()> {
        let layer = self.layer;
        let inputs = layer.plan.spec(down.weight).inputs;
        let hidden = samples.input.width;
        let error_width = if down.residual { hidden } else { 0 };
        let mut hessian = Hessian::new(inputs, error_width);
        let mut weighted = Vec::new();
        let graph = layer.graph(false, &[down.input, layer.residual()]);
        runner.run_windows(&graph, samples.input, samples.windows, |backend, rows, _, [mlp_hidden, residual]| {
            let target = samples.target.read(&rows)?;
            let each_row = mlp_hidden.chunks(inputs).zip(residual.chunks(hidden)).zip(target.chunks(hidden));
            weighted.clear();
            for ((mlp_hidden, residual), target) in each_row {
                // Later layers see a row through a norm, so its error counts relative to its size.
                let row_weight = inverse_rms(target, 1e-6);
                weighted.extend(mlp_hidden.iter().map(|activation| activation * row_weight));
                let errors = target[..error_width].iter().zip(residual);
                weighted.extend(errors.map(|(target, residual)| (target - residual) * row_weight));
            }
            hessian.add(backend, &weighted)
        })?;
        let scales = self.quantize(runner, &[down.weight], hessian, &Vec::from_iter(0..inputs))?;
        self.quantized.divide_last_outputs(layer.maker_of(down.input).expect("a matmul makes its input"), &scales);
        Ok(())
    }

    /// The experts' input goes to the disk, so that they can be fitted one at a time.
    fn quantize_expert_downs(&mut self, runner: &mut Runner, samples: &Samples, experts: &Experts) -> Result<()> {
        let layer = self.layer;
        let hidden = samples.input.width;
        let graph = layer.graph(false, &[experts.input, experts.router_logits]);
        let mut routes = Routes::new(experts);
        let mut file = samples.workdir.create_partial()?;
        runner.run_windows(&graph, samples.input, samples.windows, |_, rows, _, [residual, logits]| {
            let each_row = residual.chunks(hidden).zip(logits.chunks(logits.len() / rows.len()));
            each_row.for_each(|(residual, logits)| routes.add(residual, logits));
            file.write(&residual)
        })?;
        let input = ResidualStream::keep(samples.workdir, file, Streams::EXPERTS_NAME, hidden)?;
        routes.quantize_downs(layer, runner.backend(), &input, self.rounder, &mut self.quantized)
    }

    /// See [`Rounder::calibrated`].
    fn quantize(
        &mut self,
        runner: &mut Runner,
        ids: &[WeightId],
        hessian: Hessian,
        channels: &[usize],
    ) -> Result<Vec<f32>> {
        let hessian = hessian.finish(runner.backend())?;
        let matrices: Vec<_> = ids.iter().map(|&id| DenseMatrix::read(self.layer, id)).collect::<Result<_>>()?;
        let parts = Vec::from_iter(matrices.iter().map(|dense| (dense, 0..dense.outputs)));
        self.rounder.calibrated(&parts, hessian, channels, &mut self.quantized)
    }
}
