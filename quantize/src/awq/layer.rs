//! Quantizes a layer's matrices in turn, and folds each one's AWQ scales into the weight that makes its input.
//!
//! The first three Hessians are summed while the dense model's stream passes the layer. The down projection's come from
//! the quantized stream, through all that is rounded by then.

use std::ops::Range;

use halfbyte_core::Result;
use halfbyte_core::backend::Backend;
use halfbyte_core::graph::{Linear, Op};
use halfbyte_core::weights::{Bits, Grouping, WeightId, WeightSpec};
use rayon::prelude::*;

use super::dense::DenseMatrix;
use super::experts::Routes;
use super::hessian::{Hessian, Trust};
use super::rounder::Rounder;
use super::weights::QuantizedLayer;
use crate::calibration::{Block, GRAIN_ROWS, Layer, ResidualStream, Runner, inverse_rms, normalize};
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
    pub windows: &'a [Range<usize>],
    pub workdir: &'a Workdir,
}

pub struct LayerQuantizer<'a> {
    layer: &'a Layer<'a>,
    rounder: Rounder<'a>,
    quantized: QuantizedLayer,
    /// Of the mixer's readers, its writer, and the MLP's readers. With no calibration, there are none.
    hessians: Option<[Hessian; 3]>,
}

impl<'a> LayerQuantizer<'a> {
    /// `None` unless the job's scheme is AWQ.
    pub fn new(job: &'a Job, layer: &'a Layer) -> Result<Option<Self>> {
        let Scheme::Awq { group: Some(group), symmetric, .. } = job.settings.scheme else { return Ok(None) };
        let calibration = job.settings.scheme.calibration();
        let is_own_text = calibration.is_some_and(|it| it.source == TextSource::Model);
        let trust = if is_own_text { Trust::STAND_IN } else { Trust::TYPICAL };
        let rounder =
            Rounder { threads: &job.threads, grouping: Grouping { bits: Bits::Four, group }, symmetric, trust };
        let WeightSpec { inputs: mixed, outputs: hidden, .. } = layer.plan.spec(layer.out().weight);
        let hessians = calibration.map(|_| [hidden, mixed, hidden].map(|width| Hessian::new(width, 0)));
        Ok(Some(Self { layer, rounder, quantized: QuantizedLayer::new(layer)?, hessians }))
    }

    /// Takes in some calibration rows of the dense model: the layer's input, the out projection's, and the MLP's.
    pub fn observe(&mut self, backend: &mut dyn Backend, activations: [Vec<f32>; 3]) -> Result<()> {
        let [mut input, mixed, mut middle] = activations;
        let norms = [(self.layer.mixer.norm(), &mut input), (self.layer.mlp.norm(), &mut middle)];
        self.rounder.threads.install(|| {
            for (norm, residual) in norms {
                normalize(residual, &self.quantized.floats[&norm.gains], norm.epsilon);
            }
        });
        let inputs = [input, mixed, middle];
        self.hessians.iter_mut().flatten().zip(&inputs).try_for_each(|(hessian, numbers)| hessian.add(backend, numbers))
    }

    /// The layer must be loaded. Some of its weights in the backend are replaced on the way. Also returns the
    /// quantized stream between the blocks, for the calibration windows, so that the mixer need not run again.
    pub fn finish(
        mut self,
        runner: &mut Runner,
        samples: &Samples,
    ) -> Result<(QuantizedLayer, Option<ResidualStream>)> {
        let layer = self.layer;
        let Some([mixer_input, mixed, mlp_input]) = self.hessians.take() else {
            for (id, _) in layer.recipes().filter(|&(id, _)| layer.quantizes(id)) {
                self.rounder.to_nearest(&DenseMatrix::read(layer, id)?, &mut self.quantized);
            }
            return Ok((self.quantized, None));
        };
        self.quantize_readers(runner, &layer.mixer, mixer_input)?;
        self.quantize_out(runner, mixed)?;
        self.quantize_readers(runner, &layer.mlp, mlp_input)?;
        self.quantized.upload(layer, runner.backend())?;
        let middle = self.quantize_downs(runner, samples)?;
        Ok((self.quantized, Some(middle)))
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

    /// Takes the quantized stream through all that is rounded, and returns it as it is between the blocks.
    fn quantize_downs(&mut self, runner: &mut Runner, samples: &Samples) -> Result<ResidualStream> {
        let layer = self.layer;
        let hidden = samples.input.width;
        let residual = layer.residual();
        let mut down = layer.mlp.writer.as_ref().map(|linear| Down::new(layer, linear));
        let mut routes = layer.experts().map(Routes::new);
        // A tap that has no use repeats the residual stream.
        let mlp_hidden = layer.mlp.writer.as_ref().map_or(residual, |down| down.input);
        let last = layer.experts().map_or(residual, |experts| experts.router_logits);
        let mut graph = layer.graph(&[residual], &[mlp_hidden, last]);
        graph.ops.retain(|op| !matches!(op, Op::Experts(_)));
        let middle = ResidualStream::write_scratch(samples.workdir, hidden, |send| {
            runner.run_windows(
                &graph,
                samples.input,
                samples.windows,
                |backend, rows, _, [middle, mlp_hidden, last]| {
                    if let Some(routes) = &mut routes {
                        let each_row = middle.chunks(hidden).zip(last.chunks(last.len() / rows.len()));
                        each_row.for_each(|(middle, router_logits)| routes.add(middle, router_logits));
                    }
                    if let Some(down) = &mut down {
                        let target = samples.target.read(&rows)?;
                        self.rounder.threads.install(|| down.weigh(&mlp_hidden, &last, &target));
                        down.hessian.add(backend, &down.weighted)?;
                    }
                    send(middle)
                },
            )
        })?;

        if let Some(routes) = routes {
            routes.quantize_downs(layer, runner.backend(), &middle, self.rounder, &mut self.quantized)?;
        }
        if let Some(Down { linear, hessian, inputs, .. }) = down {
            let scales = self.quantize(runner, &[linear.weight], hessian, &Vec::from_iter(0..inputs))?;
            self.quantized
                .divide_last_outputs(layer.maker_of(linear.input).expect("a matmul makes its input"), &scales);
        }
        Ok(middle)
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

/// A dense MLP's or a shared expert's down projection. One that writes the residual stream does so last, and so also
/// corrects the error that has built up there.
struct Down<'a> {
    linear: &'a Linear,
    inputs: usize,
    hidden: usize,
    hessian: Hessian,
    /// The latest rows, as the Hessian takes them.
    weighted: Vec<f32>,
}

impl<'a> Down<'a> {
    fn new(layer: &Layer, linear: &'a Linear) -> Self {
        let WeightSpec { inputs, outputs: hidden, .. } = layer.plan.spec(linear.weight);
        let hessian = Hessian::new(inputs, if linear.residual { hidden } else { 0 });
        Self { linear, inputs, hidden, hessian, weighted: Vec::new() }
    }

    /// `residual` is the stream after it, and is read only if it writes that.
    fn weigh(&mut self, activations: &[f32], residual: &[f32], target: &[f32]) {
        let &mut Self { inputs, hidden, .. } = self;
        let width = self.hessian.width();
        self.weighted.resize(activations.len() / inputs * width, 0.0);
        self.weighted.par_chunks_mut(width).enumerate().with_min_len(GRAIN_ROWS).for_each(|(row, weighted)| {
            let target = &target[row * hidden..][..hidden];
            // Later layers see a row through a norm, so its error counts relative to its size.
            let row_weight = inverse_rms(target, 1e-6);
            let (weighted, errors) = weighted.split_at_mut(inputs);
            for (weighted, activation) in weighted.iter_mut().zip(&activations[row * inputs..]) {
                *weighted = activation * row_weight;
            }
            if self.linear.residual {
                for (error, (target, residual)) in errors.iter_mut().zip(target.iter().zip(&residual[row * hidden..])) {
                    *error = (target - residual) * row_weight;
                }
            }
        });
    }
}
