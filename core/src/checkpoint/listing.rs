//! What the readers of each file format give: a list of tensors, or an error for a damaged file.

use safetensors::Dtype;

use super::Source;
use crate::Error;

/// A tensor as its file's header gives it. Its bytes are known to lie within the file.
pub(super) struct ListedTensor {
    pub name: String,
    pub start: u64,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

pub(super) fn damaged(source: &dyn Source, file: &str, problem: impl std::fmt::Display) -> Error {
    Error::file(source.path(file), format!("{problem}; download it again"))
}

/// Whether every product of some of these dimensions fits in 64 bits. An empty tensor has no bytes to bound them.
pub(super) fn is_countable(shape: impl IntoIterator<Item = u64>) -> bool {
    shape.into_iter().try_fold(1, |count: u64, size| count.checked_mul(size.max(1))).is_some()
}
