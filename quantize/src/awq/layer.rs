//! Quantizes a layer's four matrices in turn, and folds each one's AWQ scales into the weight that makes its input.

use std::collections::HashMap;
use std::ops::Range;

use half::f16;
use halfbyte_core::Result;
use halfbyte_core::graph::{Linear, Op};
use halfbyte_core::weights::{
    Bits, Float, Floats, Format, Grouping, Quantized, Role, Slab, SlabData, WeightId, WeightSpec,
};
use pollster::block_on;

use super::dense::{CHUNK_OUTPUTS, DenseMatrix};
use super::gptq::Gptq;
use super::hessian::Hessian;
use super::scales;
use crate::calibration::{Layer, ResidualStream, Runner};
use crate::job::Job;
use crate::rounding::round_symmetric;
use crate::settings::Scheme;

/// How many of a matrix's outputs the scale search looks at.
const SAMPLED_OUTPUTS: usize = 256;

/// The activations that a layer is calibrated on.
pub struct Samples<'a> {
    /// The output of the quantized layers before it.
    pub input: &'a ResidualStream,
    /// The layer's output in the dense model.
    pub target: &'a ResidualStream,
    /// With no windows, weights are rounded to nearest.
    pub windows: &'a [Range<usize>],
}

#[derive(Default)]
pub struct QuantizedLayer {
    /// The projections, in chunks of [`CHUNK_OUTPUTS`] outputs.
    pub matrices: HashMap<WeightId, Vec<Quantized>>,
    /// The norms' gains and the biases, with AWQ's scales folded in.
    pub vectors: HashMap<WeightId, Vec<f32>>,
}

/// Quantizes `layer`, which must be loaded. Some of its weights in the backend are replaced on the way.
pub fn quantize_layer(job: &Job, layer: &Layer, runner: &mut Runner, samples: &Samples) -> Result<QuantizedLayer> {
    let Scheme::Awq { group: Some(group), symmetric, .. } = job.settings.scheme else {
        unreachable!("only AWQ is rounded here, and its group size has been chosen");
    };
    let grouping = Grouping { bits: Bits::Four, group };
    let mut quantizer =
        Quantizer { threads: &job.threads, layer, grouping, symmetric, quantized: QuantizedLayer::default() };
    for (id, _) in layer.recipes().filter(|(_, recipe)| recipe.role == Role::Vector) {
        quantizer.quantized.vectors.insert(id, block_on(layer.plan.read_numbers(id, layer.source))?);
    }
    if samples.windows.is_empty() {
        for linear in &layer.linears {
            quantizer.round_to_nearest(linear)?;
        }
    } else {
        quantizer.quantize_attention_and_gate_up(runner, samples)?;
        quantizer.upload(runner)?;
        quantizer.quantize_down(runner, samples)?;
    }
    Ok(quantizer.quantized)
}

struct Quantizer<'a> {
    threads: &'a rayon::ThreadPool,
    layer: &'a Layer<'a>,
    grouping: Grouping,
    symmetric: bool,
    quantized: QuantizedLayer,
}

impl Quantizer<'_> {
    fn quantize_attention_and_gate_up(&mut self, runner: &mut Runner, samples: &Samples) -> Result<()> {
        let [qkv, out, gate_up, _] = &self.layer.linears;
        let mut hessians = [qkv, out, gate_up].map(|linear| Hessian::new(self.spec(linear).inputs, 0));
        let graph = self.layer.graph_until(out, &[out.input, out.output]);
        runner.run_windows(&graph, samples.input, samples.windows, |_, layer_input, [attn_out, residual]| {
            let activations = [self.apply_norm(qkv, layer_input), attn_out, self.apply_norm(gate_up, residual)];
            self.threads.install(|| {
                for (hessian, activations) in hessians.iter_mut().zip(&activations) {
                    hessian.add(activations, &[]);
                }
            });
            Ok(())
        })?;

        let [qkv_hessian, out_hessian, gate_up_hessian] = hessians;
        for (linear, hessian) in [(qkv, qkv_hessian), (gate_up, gate_up_hessian)] {
            let scales = self.quantize(linear, hessian, &Vec::from_iter(0..self.spec(linear).inputs))?;
            self.fold_into_vector(linear.norm.map(|norm| norm.gains), &scales);
        }
        let scales = self.quantize(out, out_hessian, &self.value_channels())?;
        self.fold_into_last_outputs(qkv, &scales);
        Ok(())
    }

    /// The down projection writes the residual last, so it also corrects the error that has built up there.
    fn quantize_down(&mut self, runner: &mut Runner, samples: &Samples) -> Result<()> {
        let [.., gate_up, down] = &self.layer.linears;
        let WeightSpec { inputs, outputs, .. } = self.spec(down);
        let mut hessian = Hessian::new(inputs, outputs);
        let graph = self.layer.graph_until(down, &[down.input, down.output]);
        runner.run_windows(&graph, samples.input, samples.windows, |rows, _, [mut mlp_hidden, mut residual]| {
            let target = samples.target.read(&rows)?;
            let each_row = mlp_hidden.chunks_mut(inputs).zip(residual.chunks_mut(outputs)).zip(target.chunks(outputs));
            for ((mlp_hidden, residual), target) in each_row {
                // Later layers see a row through a norm, so its error counts relative to its size.
                let row_weight = inverse_rms(target, 1e-6);
                for activation in mlp_hidden {
                    *activation *= row_weight;
                }
                for (residual, target) in residual.iter_mut().zip(target) {
                    *residual = (target - *residual) * row_weight;
                }
            }
            let residual_error = residual;
            self.threads.install(|| hessian.add(&mlp_hidden, &residual_error));
            Ok(())
        })?;
        let scales = self.quantize(down, hessian, &Vec::from_iter(0..inputs))?;
        self.fold_into_last_outputs(gate_up, &scales);
        Ok(())
    }

    fn spec(&self, linear: &Linear) -> WeightSpec {
        self.layer.plan.spec(linear.weight)
    }

    /// Repeats `linear`'s RMS norm on the host. The backend fuses it into the matmul, where no tap reaches.
    fn apply_norm(&self, linear: &Linear, mut rows: Vec<f32>) -> Vec<f32> {
        let Some(norm) = linear.norm else { return rows };
        let gains = &self.quantized.vectors[&norm.gains];
        for row in rows.chunks_mut(gains.len()) {
            let factor = inverse_rms(row, norm.epsilon);
            for (activation, gain) in row.iter_mut().zip(gains) {
                *activation *= factor * gain;
            }
        }
        rows
    }

    /// The channel of V behind each input of the out projection. Query heads that share a KV head must share scales.
    fn value_channels(&self) -> Vec<usize> {
        let graph = &self.layer.blueprint.graph;
        let mut channels = Vec::new();
        for op in &graph.ops {
            let Op::Attention(attention) = op else { continue };
            let head_dim = graph.caches[attention.cache.0].head_dim;
            for &kv_head in attention.kv_head_of.iter() {
                channels.extend(kv_head * head_dim..(kv_head + 1) * head_dim);
            }
        }
        channels
    }

    /// Quantizes a matrix whose input `i` comes from channel `channels[i]` of an earlier weight. Returns each channel's
    /// AWQ scale, which that weight must be divided by.
    fn quantize(&mut self, linear: &Linear, hessian: Hessian, channels: &[usize]) -> Result<Vec<f32>> {
        let Self { grouping, symmetric, .. } = *self;
        let dense = DenseMatrix::read(self.layer, linear.weight)?;
        let (chunks, scales) = self.threads.install(|| -> Result<_> {
            let (cholesky, error_products) = hessian.factor(grouping.group)?;
            let sampled_outputs = (0..dense.outputs).step_by(dense.outputs.div_ceil(SAMPLED_OUTPUTS));
            let sampled_rows = Vec::from_iter(sampled_outputs.flat_map(|output| dense.rows(output..output + 1)));
            let scales = scales::search(&sampled_rows, &cholesky, channels, grouping.group);
            let awq_scales = Vec::from_iter(channels.iter().map(|&channel| scales[channel]));
            let gptq = Gptq {
                cholesky: &cholesky,
                error_products: &error_products,
                awq_scales: &awq_scales,
                grouping,
                symmetric,
            };
            Ok((dense.quantize_chunks(|outputs, weights| gptq.quantize(outputs, weights)), scales))
        })?;
        self.quantized.matrices.insert(linear.weight, chunks);
        Ok(scales)
    }

    fn round_to_nearest(&mut self, linear: &Linear) -> Result<()> {
        let Self { grouping, symmetric, .. } = *self;
        let dense = DenseMatrix::read(self.layer, linear.weight)?;
        let around_zero = |weights: &[f32], levels: &mut [u8]| round_symmetric(Bits::Four, Float::F16, weights, levels);
        let round = |_, weights: &[f32]| match symmetric {
            true => Quantized::round_with(grouping, weights, dense.inputs, around_zero),
            false => Quantized::round(grouping, weights, dense.inputs),
        };
        self.quantized.matrices.insert(linear.weight, self.threads.install(|| dense.quantize_chunks(round)));
        Ok(())
    }

    /// Divides the last numbers of a norm's gains or a bias by `scales`.
    fn fold_into_vector(&mut self, id: Option<WeightId>, scales: &[f32]) {
        let Some(numbers) = id.and_then(|id| self.quantized.vectors.get_mut(&id)) else { return };
        for (number, scale) in numbers.iter_mut().rev().zip(scales.iter().rev()) {
            *number /= scale;
        }
    }

    /// Divides the last outputs of `linear` by `scales`: V is last in its matrix, and so is the up projection. An
    /// output's levels do not depend on its size, so only its group scales change.
    fn fold_into_last_outputs(&mut self, linear: &Linear, scales: &[f32]) {
        self.fold_into_vector(linear.bias, scales);
        let first = self.spec(linear).outputs - scales.len();
        let Some(chunks) = self.quantized.matrices.get_mut(&linear.weight) else { return };
        for (output, awq_scale) in (first..).zip(scales) {
            let chunk = &mut chunks[output / CHUNK_OUTPUTS];
            for group_scale in chunk.scales.iter_mut().skip(output % CHUNK_OUTPUTS).step_by(chunk.outputs) {
                *group_scale = f16::from_f32(group_scale.to_f32() / awq_scale);
            }
        }
    }

    /// Replaces the backend's dense weights with those that are quantized so far.
    fn upload(&self, runner: &mut Runner) -> Result<()> {
        for (id, _) in self.layer.recipes() {
            let mut spec = self.layer.plan.spec(id);
            let mut slabs = Vec::new();
            if let Some(numbers) = self.quantized.vectors.get(&id) {
                spec.format = Format::Dense(Float::F32);
                slabs.push((0..spec.outputs, SlabData::Dense(Floats::from_f32(Float::F32, numbers))));
            } else if let Some(chunks) = self.quantized.matrices.get(&id) {
                spec.format = Format::Quantized(self.grouping);
                for (first, chunk) in (0..).step_by(CHUNK_OUTPUTS).zip(chunks) {
                    slabs.push((first..first + chunk.outputs, SlabData::Quantized(chunk.clone())));
                }
            } else {
                continue;
            }
            runner.backend().allocate(id, &spec)?;
            for (outputs, data) in slabs {
                block_on(runner.backend().upload(id, Slab { outputs, inputs: 0..spec.inputs, data }))?;
            }
        }
        Ok(())
    }
}

fn inverse_rms(row: &[f32], epsilon: f32) -> f32 {
    (row.iter().map(|number| number * number).sum::<f32>() / row.len() as f32 + epsilon).sqrt().recip()
}
