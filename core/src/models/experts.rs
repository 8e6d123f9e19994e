//! A mixture of experts as data: its sizes, and how its tensors are named and laid out.

use std::ops::Range;

use super::dense_mlp::{DenseMlp, expect_silu};
use super::sizes::MAX_WIDTH;
use crate::Result;
use crate::checkpoint::{Fields, Part, Recipe};
use crate::graph::Experts;
use crate::weights::Role;

/// One layer's experts. Each is a SwiGLU MLP.
#[derive(Clone, Copy, Debug)]
pub struct ExpertsConfig {
    /// How many the router chooses from.
    pub count: usize,
    /// How many a token takes.
    pub top_k: usize,
    /// The width between one's projections.
    pub intermediate: usize,
    /// Whether the chosen ones' weights sum to one.
    pub renormalizes: bool,
    /// An expert that every token takes, behind a gate of its own.
    pub shared: Option<DenseMlp>,
    /// The router's module.
    pub(super) router: &'static str,
    pub(super) storage: Storage,
}

/// How a layer's experts are saved.
#[derive(Clone, Copy, Debug)]
pub(super) enum Storage {
    /// As the modules `experts.N.gate_proj` and so on, beside the router.
    Apart,
    /// As two tensors: `[expert][gate's outputs, then up's][input]` and `[expert][output][input]`.
    Stacked { gate_up: &'static str, down: &'static str },
}

impl Storage {
    /// How transformers 5 holds the experts that it also reads apart.
    pub const RESTACKED: Self = Self::Stacked { gate_up: "mlp.experts.gate_up_proj", down: "mlp.experts.down_proj" };
}

impl ExpertsConfig {
    /// Experts under Qwen's names, whose width is in the field `width`.
    pub(super) fn parse(fields: &Fields, width: &str) -> Result<Self> {
        expect_silu(fields)?;
        let count = match fields.count("num_local_experts", Experts::MAX_EXPERTS)? {
            Some(count) => count,
            None => fields.size("num_experts", Experts::MAX_EXPERTS)?,
        };
        for name in ["hidden_size", width] {
            if !fields.size(name, MAX_WIDTH)?.is_multiple_of(Experts::ALIGNMENT) {
                let supported = format!("experts whose widths are multiples of {}", Experts::ALIGNMENT);
                return Err(fields.unsupported(fields.quote(name), &supported));
            }
        }
        Ok(Self {
            count,
            top_k: fields.size("num_experts_per_tok", Experts::MAX_TOP_K.min(count))?,
            intermediate: fields.size(width, MAX_WIDTH)?,
            renormalizes: true,
            shared: None,
            router: "mlp.gate",
            storage: Storage::Apart,
        })
    }

    /// What one expert's tensors start with, if they are saved apart.
    pub(super) fn module(&self, layer: &str, expert: usize) -> String {
        let (block, _) = self.router.split_once('.').unwrap_or_default();
        format!("{layer}{block}.experts.{expert}.")
    }

    /// The matrices of [`Experts`], with some `channels` of each expert. `layer` ends in a dot.
    pub(super) fn recipes(&self, layer: &str, hidden: usize, channels: Range<usize>) -> [Recipe; 2] {
        let &Self { count, intermediate, storage, .. } = self;
        let apart = |expert: usize, module: &str| format!("{}{module}.weight", self.module(layer, expert));
        let gate_or_up = |half: usize, expert: usize| match storage {
            Storage::Apart => Part::of(apart(expert, ["gate_proj", "up_proj"][half]), intermediate, channels.clone()),
            Storage::Stacked { gate_up, .. } => {
                let first = (2 * expert + half) * intermediate;
                let outputs = first + channels.start..first + channels.end;
                Part::of(format!("{layer}{gate_up}"), 2 * count * intermediate, outputs)
            }
        };
        let gates_and_ups = (0..2 * count).map(|block| gate_or_up(block / count, block % count)).collect();
        let downs = match storage {
            Storage::Apart => (0..count).map(|expert| Part::whole(apart(expert, "down_proj"), hidden)).collect(),
            Storage::Stacked { down, .. } => vec![Part::whole(format!("{layer}{down}"), count * hidden)],
        };

        let stack = |role, [outputs, inputs]: [usize; 2], parts| Recipe {
            stored_shape: matches!(storage, Storage::Stacked { .. }).then(|| vec![count, outputs, inputs]),
            is_stack: true,
            ..Recipe::new(role, inputs, parts)
        };
        let down = stack(Role::Projection, [hidden, intermediate], downs);
        [stack(Role::Gated, [2 * intermediate, hidden], gates_and_ups), Recipe { inputs: channels, ..down }]
    }
}
