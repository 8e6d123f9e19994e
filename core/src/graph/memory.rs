//! What layers keep of a sequence: pages of keys and values, or a recurrent state.

use std::ops::Range;

use crate::kv::KvFormat;

/// An index into [`super::Graph::pools`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolId(pub usize);

/// Pages that several layers' caches number alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CachePool {
    /// The sliding window of its layers, if they have one. A sequence gives back the pages before it.
    pub window: Option<usize>,
}

impl CachePool {
    /// The first position whose keys a query at `position` needs.
    pub fn first_needed(self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }
}

/// The keys and values that one layer keeps for each token.
#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    /// Where its pages come from.
    pub pool: PoolId,
    /// Key heads, and as many value heads.
    pub kv_heads: usize,
    /// The numbers in a head. Even.
    pub head_dim: usize,
    /// How they are stored. Attention reads what is stored, this step's tokens included.
    pub format: KvFormat,
}

impl CacheShape {
    /// What one token takes, with no padding.
    pub fn bytes_per_token(&self) -> u64 {
        (2 * self.kv_heads * self.format.head_bytes(self.head_dim)) as u64
    }
}

/// Which keys a query attends to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    /// Its own, and all before it.
    Causal,
    /// A sliding window: this many, ending with its own.
    Window(usize),
    /// All up to [the end of its sequence](crate::step::Span::keys_end), as in a vision tower.
    Full,
}

impl Mask {
    /// The length of its sliding window, if it has one.
    pub fn window(self) -> Option<usize> {
        if let Self::Window(window) = self { Some(window) } else { None }
    }

    /// The positions that a query at `position` sees, in a sequence whose keys end before `keys_end`.
    pub fn visible(self, position: usize, keys_end: usize) -> Range<usize> {
        let end = if self == Self::Full { keys_end } else { position + 1 };
        CachePool { window: self.window() }.first_needed(position)..end
    }
}

/// What one gated DeltaNet layer keeps of a sequence, in f32, however long that is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateShape {
    /// Key heads, and as many query heads.
    pub key_heads: usize,
    /// A multiple of the key heads. Consecutive ones share a key head.
    pub value_heads: usize,
    /// The numbers in a key or a query: one of [`Self::HEAD_DIMS`].
    pub key_dim: usize,
    /// The numbers in a value: one of [`Self::HEAD_DIMS`].
    pub value_dim: usize,
}

impl StateShape {
    /// The sizes of head that every backend has kernels for.
    pub const HEAD_DIMS: [usize; 3] = [32, 64, 128];
    /// The inputs that the convolution sees: the current one, and those before it.
    pub const TAPS: usize = 4;

    /// What the convolution runs over: all queries, all keys, all values.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_width()
    }

    /// The numbers in all value heads.
    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    /// The key head that a value head reads.
    pub fn key_head_of(&self, value_head: usize) -> usize {
        value_head / (self.value_heads / self.key_heads)
    }

    /// What a slot takes, with no padding: a matrix for each value head, and the convolution's past inputs.
    pub fn bytes(&self) -> u64 {
        ((self.key_dim * self.value_width() + (Self::TAPS - 1) * self.channels()) * size_of::<f32>()) as u64
    }
}
