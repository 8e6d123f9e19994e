//! A gated MLP as data.

use super::sizes::MAX_WIDTH;
use crate::Result;
use crate::checkpoint::Fields;
use crate::graph::Glu;

/// One layer's gated MLP.
#[derive(Clone, Copy, Debug)]
pub struct DenseMlp {
    /// The width between its projections.
    pub intermediate: usize,
    /// Whether they have a bias.
    pub bias: bool,
    /// What joins the gate and the up projection.
    pub glu: Glu,
}

impl DenseMlp {
    /// A SwiGLU MLP with no biases.
    pub fn new(intermediate: usize) -> Self {
        Self { intermediate, bias: false, glu: Glu::SwiGlu }
    }

    /// The same, from the fields that every family shares.
    pub(super) fn parse(fields: &Fields) -> Result<Self> {
        expect_silu(fields)?;
        Ok(Self::new(fields.size("intermediate_size", MAX_WIDTH)?))
    }
}

pub(super) fn expect_silu(fields: &Fields) -> Result<()> {
    fields.expect_word("hidden_act", &["silu", "swish"], "activation")
}
