//! What GPU backends share: a step as the one buffer that its kernels read, with its attention planned.

mod attention;
mod encoder;
mod operands;
mod results;
mod tables;

pub use attention::first_heads;
pub use encoder::{Inputs, StepEncoder, bucket};
pub use operands::{MapOperands, vocabulary, window_operand};
pub use results::ResultLayout;
pub use tables::Shape;
