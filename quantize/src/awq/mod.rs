//! Rounds one layer to 4 bits, so that its output stays near the dense model's.
//!
//! For each matrix: [`gram`] sums what its inputs look like, [`factor`] turns that into what each rounding error costs,
//! [`scales`] moves precision to the inputs that need it (AWQ), and [`rounding`] clips each group and hands every error
//! on to the weights that are still free.

mod factor;
mod gram;
mod rounding;
mod scales;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Range;

use half::f16;
use halfbyte_core::Result;
use halfbyte_core::graph::{Linear, Op};
use halfbyte_core::weights::{
    Bits, Float, Floats, Format, Grouping, Quantized, Role, Slab, SlabData, WeightId, WeightSpec,
};
use pollster::block_on;
use rayon::prelude::*;

use crate::conversion::Job;
use crate::layer::Layer;
use crate::output::int8::round_symmetric;
use crate::runner::Runner;
use crate::settings::Scheme;
use crate::stream::Stream;
use gram::Gram;
use rounding::Rounding;

/// The outputs that one thread rounds at a time.
pub const CHUNK: usize = 128;
/// The outputs that the scale search looks at.
const SAMPLED_OUTPUTS: usize = 256;

/// What a layer is fitted to.
pub struct Fitting<'a> {
    /// What the rounded layers before it give.
    pub input: &'a Stream,
    /// What the dense model has after it.
    pub target: &'a Stream,
    /// None means plain rounding.
    pub windows: &'a [Range<usize>],
}

/// A layer's new weights.
#[derive(Default)]
pub struct Rounded {
    /// In chunks of [`CHUNK`] outputs.
    pub matrices: HashMap<WeightId, Vec<Quantized>>,
    pub vectors: HashMap<WeightId, Vec<f32>>,
}

/// `layer` must be loaded. It is left with some of its weights replaced.
pub fn round(job: &Job, layer: &Layer, runner: &mut Runner, fitting: &Fitting) -> Result<Rounded> {
    let (group, symmetric) = match job.settings.scheme {
        Scheme::Awq { group: Some(group), symmetric, .. } => (group, symmetric),
        _ => unreachable!("only AWQ is rounded here, and its group size has been chosen"),
    };
    let grouping = Grouping { bits: Bits::Four, group };
    let mut fit = Fit { threads: &job.threads, layer, grouping, symmetric, rounded: Rounded::default() };
    for (id, _) in layer.recipes().filter(|(_, recipe)| recipe.role == Role::Vector) {
        fit.rounded.vectors.insert(id, block_on(layer.plan.read_numbers(id, layer.source))?);
    }
    if fitting.windows.is_empty() {
        layer.linears.iter().try_for_each(|linear| fit.round_plainly(linear))?;
    } else {
        fit.up_to_the_mlps_output(runner, fitting)?;
        fit.upload(runner)?;
        fit.the_mlps_output(runner, fitting)?;
    }
    Ok(fit.rounded)
}

struct Fit<'a> {
    threads: &'a rayon::ThreadPool,
    layer: &'a Layer<'a>,
    grouping: Grouping,
    symmetric: bool,
    rounded: Rounded,
}

impl Fit<'_> {
    fn up_to_the_mlps_output(&mut self, runner: &mut Runner, fitting: &Fitting) -> Result<()> {
        let [qkv, out, gate_up, _] = &self.layer.linears;
        let mut grams = [qkv, out, gate_up].map(|linear| Gram::new(self.spec(linear).inputs, 0));
        let graph = self.layer.tapped(out, &[out.input, out.output]);
        runner.sweep(&graph, fitting.input, fitting.windows, |_, before, [mixed, after]| {
            let inputs = [self.normalized(qkv, before), mixed, self.normalized(gate_up, after)];
            self.threads.install(|| grams.iter_mut().zip(&inputs).for_each(|(gram, rows)| gram.add(rows, &[])));
            Ok(())
        })?;

        let [for_qkv, for_out, for_gate_up] = grams;
        for (linear, gram) in [(qkv, for_qkv), (gate_up, for_gate_up)] {
            let scales = self.round(linear, gram, &Vec::from_iter(0..self.spec(linear).inputs))?;
            self.divide_vector(linear.norm.map(|norm| norm.gains), &scales);
        }
        let scales = self.round(out, for_out, &self.value_of_each_input())?;
        self.divide_last_outputs(qkv, &scales);
        Ok(())
    }

    /// This matrix writes the stream last, so it also makes up for what the errors before it have added there.
    fn the_mlps_output(&mut self, runner: &mut Runner, fitting: &Fitting) -> Result<()> {
        let [.., gate_up, down] = &self.layer.linears;
        let WeightSpec { inputs, outputs, .. } = self.spec(down);
        let (mut gram, graph) = (Gram::new(inputs, outputs), self.layer.tapped(down, &[down.input, down.output]));
        runner.sweep(&graph, fitting.input, fitting.windows, |rows, _, [mut inner, mut drift]| {
            let target = fitting.target.read(&rows)?;
            for ((inner, drift), target) in
                inner.chunks_mut(inputs).zip(drift.chunks_mut(outputs)).zip(target.chunks(outputs))
            {
                // Later layers see a row through a norm, so its error counts relative to its size.
                let weight = inverse_rms(target, 1e-6);
                inner.iter_mut().for_each(|number| *number *= weight);
                drift.iter_mut().zip(target).for_each(|(ours, target)| *ours = (target - *ours) * weight);
            }
            self.threads.install(|| gram.add(&inner, &drift));
            Ok(())
        })?;
        let scales = self.round(down, gram, &Vec::from_iter(0..inputs))?;
        self.divide_last_outputs(gate_up, &scales);
        Ok(())
    }

    fn spec(&self, linear: &Linear) -> WeightSpec {
        self.layer.plan.spec(linear.weight)
    }

    /// A norm is fused into its product, where no tap reaches.
    fn normalized(&self, linear: &Linear, mut rows: Vec<f32>) -> Vec<f32> {
        let Some(norm) = linear.norm else { return rows };
        let gains = &self.rounded.vectors[&norm.gains];
        for row in rows.chunks_mut(gains.len()) {
            let factor = inverse_rms(row, norm.epsilon);
            row.iter_mut().zip(gains).for_each(|(number, gain)| *number *= factor * gain);
        }
        rows
    }

    /// Query heads that share a KV head mix the same values, so they must share their scales.
    fn value_of_each_input(&self) -> Vec<usize> {
        let graph = &self.layer.blueprint.graph;
        let attentions = graph.ops.iter().filter_map(|op| if let Op::Attention(op) = op { Some(op) } else { None });
        let heads =
            attentions.flat_map(|op| op.kv_head_of.iter().map(|&kv_head| (kv_head, graph.caches[op.cache.0].head_dim)));
        heads.flat_map(|(kv_head, head_dim)| kv_head * head_dim..(kv_head + 1) * head_dim).collect()
    }

    /// Rounds a matrix whose input `i` comes from number `sources[i]` of something earlier. Returns what each of those
    /// must now be divided by.
    fn round(&mut self, linear: &Linear, gram: Gram, sources: &[usize]) -> Result<Vec<f32>> {
        let (dense, grouping, symmetric) = (self.read(linear)?, self.grouping, self.symmetric);
        let (chunks, scales) = self.threads.install(|| -> Result<_> {
            let (factor, drift) = gram.factor(grouping.group)?;
            let sampled = (0..dense.outputs).step_by(dense.outputs.div_ceil(SAMPLED_OUTPUTS));
            let sample = Vec::from_iter(sampled.flat_map(|output| dense.rows(output..output + 1)));
            let scales = scales::search(&sample, &factor, sources, grouping.group);
            let of_inputs = Vec::from_iter(sources.iter().map(|&source| scales[source]));
            let rounding = Rounding { factor: &factor, drift: &drift, scales: &of_inputs, grouping, symmetric };
            Ok((dense.by_chunks(|outputs, weights| rounding.round(outputs, weights)), scales))
        })?;
        self.rounded.matrices.insert(linear.weight, chunks);
        Ok(scales)
    }

    fn round_plainly(&mut self, linear: &Linear) -> Result<()> {
        let (dense, grouping, symmetric) = (self.read(linear)?, self.grouping, self.symmetric);
        let around_zero = |weights: &[f32], levels: &mut [u8]| round_symmetric(Bits::Four, Float::F16, weights, levels);
        let round = |_, weights: &[f32]| match symmetric {
            true => Quantized::round_with(grouping, weights, dense.inputs, around_zero),
            false => Quantized::round(grouping, weights, dense.inputs),
        };
        self.rounded.matrices.insert(linear.weight, self.threads.install(|| dense.by_chunks(round)));
        Ok(())
    }

    fn read(&self, linear: &Linear) -> Result<Dense> {
        let WeightSpec { outputs, inputs, format, .. } = self.spec(linear);
        let float = if let Format::Dense(float) = format { float } else { Float::F32 };
        let mut bytes = vec![0; outputs * inputs * float.bytes()];
        block_on(self.layer.plan.read(linear.weight, self.layer.source, async |slab: Slab| {
            if let SlabData::Dense(floats) = slab.data {
                bytes[slab.outputs.start * inputs * float.bytes()..][..floats.bytes.len()]
                    .copy_from_slice(&floats.bytes);
            }
            Ok(())
        }))?;
        Ok(Dense { floats: Floats { float, bytes }, outputs, inputs })
    }

    /// Divides a vector's last numbers.
    fn divide_vector(&mut self, id: Option<WeightId>, divisors: &[f32]) {
        let numbers = id.and_then(|id| self.rounded.vectors.get_mut(&id)).into_iter().flatten();
        numbers.rev().zip(divisors.iter().rev()).for_each(|(number, divisor)| *number /= divisor);
    }

    /// Values are the last outputs of their matrix, and so is the up projection. An output's levels do not depend on
    /// its size, so only its scales change.
    fn divide_last_outputs(&mut self, linear: &Linear, divisors: &[f32]) {
        self.divide_vector(linear.bias, divisors);
        let first = self.spec(linear).outputs - divisors.len();
        let Some(chunks) = self.rounded.matrices.get_mut(&linear.weight) else { return };
        for (output, divisor) in (first..).zip(divisors) {
            let chunk = &mut chunks[output / CHUNK];
            for scale in chunk.scales.iter_mut().skip(output % CHUNK).step_by(chunk.outputs) {
                *scale = f16::from_f32(scale.to_f32() / divisor);
            }
        }
    }

    /// Puts what has been rounded so far in the place of the dense weights.
    fn upload(&self, runner: &mut Runner) -> Result<()> {
        for (id, _) in self.layer.recipes() {
            let (mut spec, mut slabs) = (self.layer.plan.spec(id), Vec::new());
            if let Some(numbers) = self.rounded.vectors.get(&id) {
                spec.format = Format::Dense(Float::F32);
                slabs.push((0..spec.outputs, SlabData::Dense(Floats::from_f32(Float::F32, numbers))));
            } else if let Some(chunks) = self.rounded.matrices.get(&id) {
                spec.format = Format::Quantized(self.grouping);
                let placed = (0..).step_by(CHUNK).zip(chunks);
                slabs.extend(
                    placed.map(|(first, chunk)| (first..first + chunk.outputs, SlabData::Quantized(chunk.clone()))),
                );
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

/// A matrix in the type that it is stored in.
struct Dense {
    floats: Floats,
    outputs: usize,
    inputs: usize,
}

impl Dense {
    fn rows(&self, outputs: Range<usize>) -> Vec<f32> {
        let (float, row) = (self.floats.float, self.inputs * self.floats.float.bytes());
        Floats { float, bytes: self.floats.bytes[outputs.start * row..outputs.end * row].to_vec() }.to_f32()
    }

    fn by_chunks(&self, round: impl Fn(Range<usize>, &[f32]) -> Quantized + Sync) -> Vec<Quantized> {
        let chunks = (0..self.outputs.div_ceil(CHUNK)).into_par_iter().with_max_len(1);
        let chunks = chunks.map(|chunk| chunk * CHUNK..self.outputs.min((chunk + 1) * CHUNK));
        chunks.map(|outputs| round(outputs.clone(), &self.rows(outputs))).collect()
    }
}

fn inverse_rms(row: &[f32], epsilon: f32) -> f32 {
    (row.iter().map(|number| number * number).sum::<f32>() / row.len() as f32 + epsilon).sqrt().recip()
}
