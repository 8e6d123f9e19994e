//! Quantizes one layer to 4 bits, so that its output stays near the dense model's.
//!
//! For each matrix: [`hessian`] sums the products of its input activations, [`cholesky`] factors that sum into what
//! each rounding error costs, [`scales`] moves precision to the input channels that need it (AWQ), and [`gptq`] clips
//! each group and hands every error on to the weights that are not yet rounded. [`rounder`] runs those three, [`layer`]
//! and [`experts`] take the matrices in turn, and [`weights`] holds the results.

mod cholesky;
mod dense;
mod experts;
mod gptq;
mod gram;
mod hessian;
mod layer;
mod rounder;
mod scales;
#[cfg(test)]
mod tests;
mod weights;

pub use dense::CHUNK_OUTPUTS;
pub use gram::staging_bytes;
pub use layer::{LayerQuantizer, Samples};
pub use rounder::SAMPLED_OUTPUTS;
pub use weights::QuantizedLayer;
