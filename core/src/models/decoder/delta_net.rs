//! Lowers a gated DeltaNet block.

use std::ops::Range;

use super::{Activation, Decoder, Matrix, RowParallel};
use crate::checkpoint::{Part, Recipe};
use crate::graph::{DeltaNet, Norm, Op, StateShape};
use crate::models::recipes::vector;
use crate::weights::Role;

impl Decoder<'_> {
    pub(super) fn delta_net(&mut self, prefix: &str, whole: &StateShape, is_last: bool) {
        let &StateShape { key_heads, value_heads, key_dim, value_dim } = whole;
        let name = |name: &str| format!("{prefix}linear_attn.{name}");
        let input_norm = format!("{prefix}{}", self.config.names.attention_norm);
        let own_key_heads = self.shard.key_heads(whole);
        let own_value_heads = scaled(&own_key_heads, value_heads / key_heads);
        let own_values = scaled(&own_value_heads, value_dim);
        let own_keys = scaled(&own_key_heads, key_dim);
        let key_width = key_heads * key_dim;
        let own_channels = [(0, &own_keys), (key_width, &own_keys), (2 * key_width, &own_values)]
            .map(|(first, own)| first + own.start..first + own.end);

        let qkv = own_channels.iter().map(|own| Part::of(name("in_proj_qkv"), whole.channels(), own.clone()));
        let z = Part::of(name("in_proj_z"), whole.value_width(), own_values.clone());
        let qkvz = self.project(input_norm.clone(), Activation::Qkv, Matrix::of(qkv.chain([z]).collect()));
        let by_value_head = |tensor| Part::of(name(tensor), value_heads, own_value_heads.clone());
        let b_and_a = Matrix::dense(["in_proj_b", "in_proj_a"].map(by_value_head).into());
        let gates = self.project(input_norm, Activation::Gates, b_and_a);

        let all_taps = whole.channels() * StateShape::TAPS;
        let taps = own_channels.map(|own| Part::of(name("conv1d.weight"), all_taps, scaled(&own, StateShape::TAPS)));
        let stored_shape = Some(vec![whole.channels(), 1, StateShape::TAPS]);
        let convolution = self.declare(Recipe { stored_shape, ..Recipe::new(Role::Vector, 1, taps.into()) });
        let [a_log, dt_bias] =
            ["A_log", "dt_bias"].map(|tensor| self.declare(Recipe::new(Role::Vector, 1, vec![by_value_head(tensor)])));
        // These gains are saved as they are, even where the other norms' are less one.
        let norm = Norm { gains: self.declare(vector(name("norm.weight"), value_dim)), epsilon: self.config.epsilon };
        let shape = StateShape { key_heads: own_key_heads.len(), value_heads: own_value_heads.len(), ..*whole };
        let state = self.model.graph.state(shape);
        let output = self.activation(Activation::AttnOut, own_values.len());
        self.push(Op::DeltaNet(DeltaNet { qkvz, gates, convolution, a_log, dt_bias, norm, state, output }));

        let projection = RowParallel {
            input: self.narrow(output, is_last),
            module: name("out_proj"),
            inputs: whole.value_width(),
            own_inputs: own_values,
            is_biased: false,
        };
        self.join(projection, format!("{prefix}post_attention_layernorm"));
    }
}

fn scaled(range: &Range<usize>, factor: usize) -> Range<usize> {
    range.start * factor..range.end * factor
}
