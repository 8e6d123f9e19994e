//! A weight as plain numbers, and the arithmetic that several ops share.

use std::f64::consts::FRAC_2_PI;
use std::ops::Range;

use crate::graph::{FastGelu, Glu};
use crate::weights::WeightSpec;

pub struct Matrix {
    pub spec: WeightSpec,
    /// `[output][input]`.
    pub numbers: Vec<f32>,
}

impl Matrix {
    pub fn row(&self, output: usize) -> &[f32] {
        &self.numbers[output * self.spec.inputs..][..self.spec.inputs]
    }

    pub fn matvec(&self, input: &[f32]) -> Vec<f32> {
        self.partial_matvec(0..self.spec.outputs, input)
    }

    pub fn partial_matvec(&self, outputs: Range<usize>, input: &[f32]) -> Vec<f32> {
        outputs.map(|output| dot(self.row(output), input) as f32).collect()
    }
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

pub fn add(sums: &mut [f32], terms: &[f32]) {
    add_scaled(sums, terms, 1.0);
}

pub fn add_scaled(sums: &mut [f32], terms: &[f32], scale: f64) {
    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += (f64::from(term) * scale) as f32);
}

pub fn rms_norm(row: &[f32], gains: &[f32], epsilon: f32) -> Vec<f32> {
    let root = (dot(row, row) / row.len() as f64 + f64::from(epsilon)).sqrt();
    row.iter().zip(gains).map(|(&x, gain)| (f64::from(x) / root) as f32 * gain).collect()
}

pub fn softmax(scores: Vec<f64>) -> Vec<f64> {
    let max = scores.iter().copied().fold(f64::MIN, f64::max);
    let exps = Vec::from_iter(scores.iter().map(|score| (score - max).exp()));
    let sum: f64 = exps.iter().sum();
    exps.iter().map(|exp| exp / sum).collect()
}

pub fn sigmoid(x: f32) -> f64 {
    1.0 / (1.0 + (-f64::from(x)).exp())
}

pub fn silu(x: f32) -> f32 {
    x * sigmoid(x) as f32
}

fn tanh_gelu(x: f32) -> f32 {
    let x = f64::from(x);
    (0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh())) as f32
}

pub fn fast_gelu(kind: FastGelu, x: f32) -> f32 {
    if kind == FastGelu::Tanh { tanh_gelu(x) } else { x * sigmoid(1.702 * x) as f32 }
}

pub fn glu(glu: Glu, gates: &[f32], ups: &[f32]) -> Vec<f32> {
    let activation = if glu == Glu::SwiGlu { silu } else { tanh_gelu };
    gates.iter().zip(ups).map(|(&gate, up)| activation(gate) * up).collect()
}
