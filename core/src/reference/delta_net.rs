//! What `DeltaNet` means for one token.

use super::matrix::{dot, rms_norm, sigmoid, silu};
use crate::graph::{DeltaNet, StateShape};

/// One layer's parameters, as [`DeltaNet`] describes them.
pub struct Layer<'a> {
    pub shape: StateShape,
    pub convolution: &'a [f32],
    pub a_log: &'a [f32],
    pub dt_bias: &'a [f32],
    pub gains: &'a [f32],
    pub epsilon: f32,
}

/// What one layer keeps of a sequence.
#[derive(Clone)]
pub struct State {
    /// `[value head][value][key]`.
    matrices: Vec<f32>,
    /// The convolution's latest inputs, the oldest first.
    past: Vec<Vec<f32>>,
}

impl State {
    pub fn zeroed(shape: StateShape) -> Self {
        let past = vec![vec![0.0; shape.channels()]; StateShape::TAPS - 1];
        Self { matrices: vec![0.0; shape.value_width() * shape.key_dim], past }
    }
}

impl Layer<'_> {
    /// Takes one token into `state`, and returns its row.
    pub fn advance(&self, state: &mut State, qkvz: &[f32], gates: &[f32]) -> Vec<f32> {
        let StateShape { key_heads, value_heads, key_dim, value_dim } = self.shape;
        let (qkv, z) = qkvz.split_at(self.shape.channels());
        let convolved = self.convolve(state, qkv);
        let (queries_and_keys, values) = convolved.split_at(2 * key_heads * key_dim);
        let units = Vec::from_iter(queries_and_keys.chunks(key_dim).map(unit));

        let mut row = Vec::new();
        for (head, matrix) in state.matrices.chunks_mut(value_dim * key_dim).enumerate() {
            let query = &units[self.shape.key_head_of(head)];
            let key = &units[key_heads + self.shape.key_head_of(head)];
            let beta = sigmoid(gates[head]);
            let softplus = f64::from(gates[value_heads + head] + self.dt_bias[head]).exp().ln_1p();
            let alpha = (-f64::from(self.a_log[head]).exp() * softplus).exp();

            let mut result = Vec::new();
            for (column, &value) in matrix.chunks_mut(key_dim).zip(&values[head * value_dim..]) {
                let delta = beta * (f64::from(value) - alpha * dot(column, key));
                for (number, &key) in column.iter_mut().zip(key) {
                    *number = (alpha * f64::from(*number) + f64::from(key) * delta) as f32;
                }
                result.push((dot(column, query) / (key_dim as f64).sqrt()) as f32);
            }
            let normed = rms_norm(&result, self.gains, self.epsilon);
            row.extend(normed.iter().zip(&z[head * value_dim..]).map(|(number, &z)| number * silu(z)));
        }
        row
    }

    fn convolve(&self, state: &mut State, qkv: &[f32]) -> Vec<f32> {
        state.past.push(qkv.to_vec());
        let channels = self.convolution.chunks(StateShape::TAPS).enumerate().map(|(channel, taps)| {
            silu(dot(taps, &Vec::from_iter(state.past.iter().map(|inputs| inputs[channel]))) as f32)
        });
        let convolved = channels.collect();
        state.past.remove(0);
        convolved
    }
}

fn unit(head: &[f32]) -> Vec<f32> {
    let length = (dot(head, head) + f64::from(DeltaNet::UNIT_EPSILON)).sqrt();
    head.iter().map(|&number| (f64::from(number) / length) as f32).collect()
}
