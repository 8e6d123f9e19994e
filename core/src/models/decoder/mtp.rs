//! Qwen3.5's multi-token prediction head: one more layer, which drafts for the model that it was trained with.
//!
//! A row takes the model's hidden state at position t, after its final norm, and token t + 1. Each is normalised, and
//! `fc` maps the two, the token's embedding first, to a residual stream. A layer with attention, a norm and the model's
//! own head then predict token t + 2. What enters the head is the hidden state for a further token.

use super::{Blueprint, Decoder};
use crate::checkpoint::{Part, Tensors};
use crate::graph::{Linear, Norm, Op, Rows};
use crate::models::config::Config;
use crate::models::experts::Storage;
use crate::models::layer::Mlp;
use crate::models::shard::Shard;
use crate::weights::Role;

const FC: &str = "mtp.fc";
const LAYER: &str = "mtp.layers.0.";

/// An MTP head as data. It is never sharded.
pub struct MtpHead {
    /// The model's config, with the head's layer in place of all of its own.
    pub config: Config,
    /// It is fed hidden states at port 0, and ends by tapping its output rows.
    pub blueprint: Blueprint,
    /// The model's final norm, which makes hidden states of the rows that the model taps.
    pub base_norm: Norm,
    /// The same for the rows that the head taps.
    pub own_norm: Norm,
}

impl MtpHead {
    /// The head of a model, or why it has none. With no `tensors`, the config is taken at its word.
    pub fn new(base: &Config, tensors: Option<&Tensors>) -> Result<Self, &'static str> {
        let declared = base.layers.iter().rfind(|layer| base.mtp_layers > 0 && layer.attention().is_some());
        let mut layer = declared.ok_or("its config.json declares none")?.clone();
        if tensors.is_some_and(|tensors| tensors.starting_with(FC).next().is_none()) {
            return Err("this copy was saved without the `mtp.*` tensors");
        }
        // Its experts need not be saved as the model's are.
        if let (Mlp::Experts(experts), Some(tensors)) = (&mut layer.mlp, tensors) {
            let is_apart = tensors.starting_with(&format!("{LAYER}mlp.experts.0.")).next().is_some();
            experts.storage = if is_apart { Storage::Apart } else { Storage::RESTACKED };
        }
        let config = Config { layers: vec![layer], vision: None, embedding: Ok(None), ..base.clone() };

        let whole = Shard::whole(&config);
        let mut decoder = Decoder::new(&config, config.own_context(), &whole);
        let table = decoder.embedding();
        decoder.join_hidden_states();
        decoder.layer(LAYER, &config.layers[0], true);
        let own_norm = decoder.rms_norm("mtp.norm".into(), config.hidden);
        decoder.lm_head(table, own_norm);
        decoder.push(Op::Tap(decoder.residual));
        let base_norm = decoder.final_norm();
        let blueprint = decoder.model;
        Ok(Self { config, blueprint, base_norm, own_norm })
    }
}

impl Decoder<'_> {
    /// Applies `fc` as two matmuls, one for each half of its inputs, so that each fuses its norm.
    fn join_hidden_states(&mut self) {
        let width = self.config.hidden;
        let embedded = self.residual;
        let hidden_states = self.model.graph.value(Rows::Tokens, width);
        self.push(Op::Feed { port: 0, output: hidden_states });
        self.residual = self.model.graph.value(Rows::Tokens, width);
        for (half, (input, name)) in [(embedded, "embedding"), (hidden_states, "hidden")].into_iter().enumerate() {
            let norm = Some(self.rms_norm(format!("mtp.pre_fc_norm_{name}"), width));
            let (weight, _) = self.linear(Role::Projection, 2 * width, &[Part::whole(FC.into(), width)], false);
            self.model.recipes[weight.0].inputs = half * width..(half + 1) * width;
            self.push(Op::Linear(Linear { norm, residual: half > 0, ..Linear::new(input, weight, self.residual) }));
        }
    }
}
