//! Lowers an MLP block, dense or of experts.

use super::{Activation, Decoder, Matrix, RowParallel};
use crate::checkpoint::Part;
use crate::graph::{Experts, Op};
use crate::models::dense_mlp::DenseMlp;
use crate::models::experts::ExpertsConfig;
use crate::weights::Role;

const SHARED_EXPERT: [&str; 3] =
    ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj"];
const SHARED_EXPERT_GATE: &str = "mlp.shared_expert_gate";

impl Decoder<'_> {
    pub(super) fn dense_mlp(&mut self, prefix: &str, mlp: &DenseMlp) {
        let down = self.gate_up(prefix, self.config.names.mlp, mlp);
        self.join(down, format!("{prefix}post_feedforward_layernorm"));
    }

    /// The shared expert's gate is one more output of the router.
    pub(super) fn experts(&mut self, prefix: &str, config: &ExpertsConfig) {
        let &ExpertsConfig { count: experts, top_k, renormalizes, .. } = config;
        let hidden = self.config.hidden;
        let mut router = vec![Part::whole(format!("{prefix}{}", config.router), experts)];
        router.extend(config.shared.map(|_| Part::whole(format!("{prefix}{SHARED_EXPERT_GATE}"), 1)));
        let router_logits = self.project(self.mlp_norm(prefix), Activation::RouterLogits, Matrix::dense(router));

        let shared = config.shared.map(|mlp| {
            let down = self.gate_up(prefix, SHARED_EXPERT, &mlp);
            let branch = self.activation(Activation::Branch, hidden);
            self.row_parallel(down, branch, false);
            branch
        });
        let norm = self.rms_norm(self.mlp_norm(prefix), hidden);
        let recipes = config.recipes(prefix, hidden, self.shard.expert_channels(config));
        let [gate_up, down] = recipes.map(|recipe| self.declare(recipe));
        self.push(Op::Experts(Experts {
            input: self.residual,
            norm,
            router_logits,
            experts,
            top_k,
            renormalizes,
            gate_up,
            down,
            shared,
            residual: self.shard.rank == 0,
            output: self.residual,
        }));
        self.all_reduce(self.residual);
    }

    /// The first half of a gated MLP. Returns the second.
    fn gate_up(&mut self, prefix: &str, modules: [&str; 3], mlp: &DenseMlp) -> RowParallel {
        let &DenseMlp { intermediate, bias: is_biased, glu } = mlp;
        let channels = self.shard.mlp_channels(mlp);
        let [gate, up, down] = modules.map(|module| format!("{prefix}{module}"));
        let first_up = if gate == up { intermediate } else { 0 };
        let parts = [(gate, 0), (up, first_up)]
            .map(|(name, first)| Part::of(name, first_up + intermediate, first + channels.start..first + channels.end));
        let matrix = Matrix { role: Role::Gated, is_biased, glu, ..Matrix::of(parts.into()) };
        let input = self.project(self.mlp_norm(prefix), Activation::MlpHidden, matrix);
        RowParallel { input, module: down, inputs: intermediate, own_inputs: channels, is_biased }
    }

    fn mlp_norm(&self, prefix: &str) -> String {
        format!("{prefix}{}", self.config.names.mlp_norm)
    }
}
