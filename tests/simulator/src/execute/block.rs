//! A thread block's state.

use crate::counters::Profile;
use crate::global::Memory;
use crate::launch::Launch;
use crate::program::Kernel;
use crate::shared::Shared;

/// What the warps of a block have in common.
pub struct Block<'a> {
    pub kernel: &'a Kernel,
    pub launch: &'a Launch,
    pub memory: &'a mut Memory,
    pub shared: Shared,
    pub profile: Profile,
    pub position: [u32; 3],
    pub instructions_left: i64,
}
