//! Limits on the sizes in a config, so that a damaged one is refused before anything is allocated for it.

use crate::Result;
use crate::checkpoint::Fields;

pub const MAX_LAYERS: usize = 1 << 10;
pub const MAX_HEADS: usize = 1 << 10;
pub const MAX_HEAD_DIM: usize = 1 << 10;
pub const MAX_WIDTH: usize = 1 << 20;
pub const MAX_VOCABULARY: usize = 1 << 22;
/// Patches along the side of the cell that becomes one token.
pub const MAX_MERGE: usize = 8;

/// Rope rotates pairs, so a head's size must be even.
pub fn checked_head_dim(fields: &Fields, head_dim: usize) -> Result<usize> {
    if !head_dim.is_multiple_of(2) || !(4..=MAX_HEAD_DIM).contains(&head_dim) {
        return Err(fields.error(format!("`head_dim` is {head_dim}; it must be even, from 4 to {MAX_HEAD_DIM}")));
    }
    Ok(head_dim)
}
