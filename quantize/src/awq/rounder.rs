//! Rounds the matrices that share an input, on all threads.

use std::ops::Range;

use halfbyte_core::Result;
use halfbyte_core::weights::{Bits, Float, Grouping, Quantized};

use super::dense::DenseMatrix;
use super::gptq::Gptq;
use super::hessian::{Summed, Trust};
use super::scales;
use super::weights::QuantizedLayer;
use crate::rounding::round_symmetric;

/// How many outputs the scale search looks at.
pub const SAMPLED_OUTPUTS: usize = 1024;

/// Some of a matrix's outputs.
pub type Outputs<'a> = (&'a DenseMatrix, Range<usize>);

#[derive(Clone, Copy)]
pub struct Rounder<'a> {
    pub threads: &'a rayon::ThreadPool,
    pub grouping: Grouping,
    pub symmetric: bool,
    pub trust: Trust,
}

impl Rounder<'_> {
    /// Rounds `parts`, whose input `i` comes from channel `channels[i]` of an earlier weight. Returns each channel's AWQ
    /// scale, which that weight must be divided by.
    pub fn calibrated(
        self,
        parts: &[Outputs],
        hessian: Summed,
        channels: &[usize],
        into: &mut QuantizedLayer,
    ) -> Result<Vec<f32>> {
        let Self { grouping, symmetric, .. } = self;
        self.threads.install(|| {
            let (cholesky, error_products) = hessian.factor(grouping.group, self.trust)?;
            let outputs = parts.iter().flat_map(|(dense, outputs)| outputs.clone().map(move |output| (dense, output)));
            let sampled = outputs.clone().step_by(outputs.count().div_ceil(SAMPLED_OUTPUTS));
            let sampled_rows = Vec::from_iter(sampled.map(|(dense, output)| dense.rows(output..output + 1)));
            let scales = scales::search(&sampled_rows, &cholesky.pivots(), channels, grouping.group);
            drop(sampled_rows);
            let awq_scales = &Vec::from_iter(channels.iter().map(|&channel| scales[channel]));
            let gptq = Gptq { cholesky: &cholesky, error_products: &error_products, awq_scales, grouping, symmetric };
            for (dense, outputs) in parts {
                let matrix = self.matrix(dense, into);
                dense.quantize_chunks(outputs.clone(), matrix, |outputs, weights| gptq.quantize(outputs, weights));
            }
            Ok(scales)
        })
    }

    pub fn to_nearest(self, dense: &DenseMatrix, into: &mut QuantizedLayer) {
        let around_zero = |weights: &[f32], levels: &mut [u8]| round_symmetric(Bits::Four, Float::F16, weights, levels);
        let round = |_, weights: &[f32]| match self.symmetric {
            true => Quantized::round_with(self.grouping, weights, dense.inputs, around_zero),
            false => Quantized::round(self.grouping, weights, dense.inputs),
        };
        self.threads.install(|| dense.quantize_chunks(0..dense.outputs, self.matrix(dense, into), round));
    }

    fn matrix<'a>(self, dense: &DenseMatrix, layer: &'a mut QuantizedLayer) -> &'a mut Quantized {
        layer.matrices.entry(dense.id).or_insert_with(|| Quantized::zeroed(self.grouping, dense.outputs, dense.inputs))
    }
}
