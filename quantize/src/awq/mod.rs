//! Quantizes one layer to 4 bits, so that its output stays near the dense model's.
//!
//! For each matrix: [`hessian`] sums the products of its input activations, [`cholesky`] factors that sum into what
//! each rounding error costs, [`scales`] moves precision to the input channels that need it (AWQ), and [`gptq`] clips
//! each group and hands every error on to the weights that are not yet rounded. [`layer`] takes the matrices in turn.

mod cholesky;
mod dense;
mod gptq;
mod hessian;
mod layer;
mod scales;
#[cfg(test)]
mod tests;

pub use dense::CHUNK_OUTPUTS;
pub use layer::{QuantizedLayer, Samples, quantize_layer};
