//! Parts of a graph as kernels take them.

use crate::graph::{Function, Graph, Mask, Norm};
use crate::weights::{Role, WeightId, WeightSpec};

/// A [`Function`] as its kernels take it.
#[derive(Default)]
pub struct MapOperands {
    /// As `map` in `shaders` numbers them.
    pub function: u32,
    /// Gains or an order, and a bias.
    pub vectors: [Option<WeightId>; 2],
    /// Of a norm.
    pub epsilon: f32,
    /// Of a GLU or a fast GELU: see [`crate::graph::Glu::coefficients`].
    pub glu: [f32; 2],
    /// Of a copy.
    pub skip: u32,
    /// Of a copy.
    pub column: u32,
}

impl From<Function> for MapOperands {
    fn from(function: Function) -> Self {
        let blank = Self::default();
        match function {
            Function::LayerNorm { gains, bias, epsilon } => {
                Self { vectors: [Some(gains), Some(bias)], epsilon, ..blank }
            }
            Function::Gelu => Self { function: 1, ..blank },
            Function::Add { gains } => {
                Self { function: 2 + u32::from(gains.is_some()), vectors: [gains, None], ..blank }
            }
            Function::Copy { skip, column } => Self { function: 4, skip: skip as u32, column: column as u32, ..blank },
            Function::Permute { order } => Self { function: 5, vectors: [Some(order), None], ..blank },
            Function::AddNormed(Norm { gains, epsilon }) => {
                Self { function: 6, vectors: [Some(gains), None], epsilon, ..blank }
            }
            Function::Gate => Self { function: 7, ..blank },
            Function::Glu(glu) => Self { function: 8, glu: glu.coefficients(), ..blank },
            Function::FastGelu(kind) => Self { function: 9, glu: kind.coefficients(), ..blank },
            Function::RmsNorm(Norm { gains, epsilon }) => {
                Self { function: 10, vectors: [Some(gains), None], epsilon, ..blank }
            }
        }
    }
}

/// A key is visible if `query position − key position`, in wrapping u32, is below this. A later key wraps to 2³¹ or more.
pub fn window_operand(mask: Mask) -> u32 {
    mask.window().map_or(1 << 31, |window| window as u32)
}

/// The logits in a row that `graph` may need room for: the outputs of the widest head among `specs`.
pub fn vocabulary<'a>(graph: &Graph, specs: impl Iterator<Item = &'a WeightSpec>) -> usize {
    if !graph.samples() {
        return 0;
    }
    specs.filter(|spec| spec.role == Role::Head).map(|spec| spec.outputs).max().unwrap_or(0)
}
