//! Quantizes each expert's down projection on the rows that are routed to it.
//!
//! Every expert also gets a few rows from all over the text, with little weight. One that calibration seldom or never
//! reaches is then fitted to what it would make of ordinary rows.

use halfbyte_core::Result;
use halfbyte_core::backend::Backend;
use halfbyte_core::graph::Experts;
use halfbyte_core::weights::{Quantized, Role, Slab, SlabData, WeightId};

use super::dense::DenseMatrix;
use super::hessian::Hessian;
use super::rounder::Rounder;
use super::weights::QuantizedLayer;
use crate::calibration::{Layer, ResidualStream, inverse_rms, run_linear};
use crate::settings::STEP_ROWS;

const SPREAD_ROWS: usize = 256;
/// A spread row's weight, over that of an average routed one.
const SPREAD_WEIGHT: f32 = 0.5;
const GATE_UP: WeightId = WeightId(usize::MAX - 1);

/// A row of the text, and how much an expert's error on it counts.
type WeightedRow = (usize, f32);

pub struct Routes<'a> {
    op: &'a Experts,
    /// By expert.
    routed: Vec<Vec<WeightedRow>>,
    /// For each row, the inverse of its size: later layers see it through a norm.
    row_weights: Vec<f32>,
}

impl<'a> Routes<'a> {
    pub fn new(op: &'a Experts) -> Self {
        Self { op, routed: vec![Vec::new(); op.experts], row_weights: Vec::new() }
    }

    /// Adds the text's next row.
    pub fn add(&mut self, residual: &[f32], router_logits: &[f32]) {
        let row = self.row_weights.len();
        self.row_weights.push(inverse_rms(residual, self.op.norm.epsilon));
        let mut chosen = Vec::from_iter(0..self.op.experts);
        chosen.sort_by(|&one, &other| router_logits[other].total_cmp(&router_logits[one]));
        chosen.truncate(self.op.top_k);
        let prob = |expert: &usize| (router_logits[*expert] - router_logits[chosen[0]]).exp();
        let total: f32 = chosen.iter().map(prob).sum();
        for expert in &chosen {
            self.routed[*expert].push((row, self.row_weights[row] * prob(expert) / total));
        }
    }

    /// The experts' gate-up matrix must be rounded, and the backend must have their norm. `input` has the text's rows.
    pub fn quantize_downs(
        &self,
        layer: &Layer,
        backend: &mut dyn Backend,
        input: &ResidualStream,
        rounder: Rounder,
        quantized: &mut QuantizedLayer,
    ) -> Result<()> {
        let &Experts { experts, gate_up, norm, .. } = self.op;
        let downs = DenseMatrix::read(layer, self.op.down)?;
        let channels = downs.inputs;
        let hidden = input.width;
        for expert in 0..experts {
            let [first_gate, first_up] = [expert, experts + expert].map(|block| block * channels);
            let mut own = Quantized::zeroed(rounder.grouping, 2 * channels, hidden);
            own.paste(0, &quantized.matrices[&gate_up].crop(first_gate..first_gate + channels));
            own.paste(channels, &quantized.matrices[&gate_up].crop(first_up..first_up + channels));
            let slab = Slab { outputs: 0..2 * channels, inputs: 0..hidden, data: SlabData::Quantized(own) };

            let rows = self.rows_of(expert);
            let read = |batch: &[WeightedRow]| {
                Ok(batch.iter().map(|&(row, _)| input.read(&(row..row + 1))).collect::<Result<Vec<_>>>()?.concat())
            };
            let mut hessian = Hessian::new(channels, 0);
            let batches = rows.chunks(STEP_ROWS).map(read);
            run_linear(backend, Some(norm), (GATE_UP, Role::Gated, slab), batches, |backend, batch, mut results| {
                for (result, (_, weight)) in results.chunks_mut(channels).zip(&rows[batch * STEP_ROWS..]) {
                    result.iter_mut().for_each(|number| *number *= weight);
                }
                hessian.add(backend, &results)
            })?;
            let down = [(&downs, expert * hidden..(expert + 1) * hidden)];
            let scales =
                rounder.calibrated(&down, hessian.finish(backend)?, &Vec::from_iter(0..channels), quantized)?;
            quantized.divide_outputs(gate_up, first_up, &scales);
        }
        Ok(())
    }

    fn rows_of(&self, expert: usize) -> Vec<WeightedRow> {
        let spread = self.row_weights.iter().enumerate().step_by(self.row_weights.len().div_ceil(SPREAD_ROWS));
        let spread = spread.map(|(row, weight)| (row, weight * SPREAD_WEIGHT / self.op.top_k as f32));
        self.routed[expert].iter().copied().chain(spread).collect()
    }
}
