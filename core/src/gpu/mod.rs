//! What GPU backends share: a step as the one buffer that its kernels read, with its attention planned. CUDA plans
//! its own.

mod attention;
mod encoder;
mod operands;
mod results;
mod rows;
mod tables;
mod values;

pub use attention::{first_heads, is_short, largest_group, task_queries};
pub use encoder::StepEncoder;
pub use operands::{MapOperands, vocabulary, window_operand};
pub use results::ResultLayout;
pub use rows::{Inputs, RowEncoder, bucket};
pub use tables::{NONE, Shape};
pub use values::stored_values;
