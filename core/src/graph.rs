//! A model as data: a flat list of ops over f32 matrices. [`crate::reference`] defines what each op computes.

use crate::communicator::Communicator;
use crate::weights::WeightId;
use crate::{Error, Result};

/// Everything that a backend needs to run a model, apart from its weights.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// The matrices that ops read and write. Layers reuse them, like registers.
    pub values: Vec<Value>,
    /// One paged key-value cache for each attention layer.
    pub caches: Vec<CacheShape>,
    /// The position encoding that every `Rope` applies.
    pub rotary: Rotary,
    /// Whether a row attends to all of its span, and not only to the rows before it.
    pub attends_ahead: bool,
    /// Whom `AllReduce` sums with.
    pub communicator: Option<Communicator>,
    /// The ops, in the order they run.
    pub ops: Vec<Op>,
}

impl Graph {
    /// Declares a matrix.
    pub fn value(&mut self, rows: Rows, width: usize) -> ValueId {
        self.values.push(Value { rows, width });
        ValueId(self.values.len() - 1)
    }

    /// Declares a cache.
    pub fn cache(&mut self, shape: CacheShape) -> CacheId {
        self.caches.push(shape);
        CacheId(self.caches.len() - 1)
    }

    /// The matrices that its rows are multiplied by.
    pub fn weights(&self) -> impl Iterator<Item = WeightId> {
        self.ops.iter().filter_map(|op| match op {
            Op::Linear(op) => Some(op.weight),
            Op::Sample(op) => Some(op.head),
            _ => None,
        })
    }

    /// [`Self::communicator`], for an op that needs it.
    pub fn communicator(&self) -> Result<&Communicator> {
        self.communicator.as_ref().ok_or_else(|| Error::Backend("one rank's graph was run without the others".into()))
    }

    /// Whether its picks choose tokens. Without a `Sample` they only name rows.
    pub fn samples(&self) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::Sample(_)))
    }

    /// What one token's f16 keys and values take, over all layers.
    pub fn kv_bytes_per_token(&self) -> u64 {
        self.caches.iter().map(|cache| (2 * cache.kv_heads * cache.head_dim * size_of::<half::f16>()) as u64).sum()
    }
}

/// An index into [`Graph::values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueId(pub usize);

/// An index into [`Graph::caches`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheId(pub usize);

/// An f32 matrix whose height each step sets.
#[derive(Clone, Copy, Debug)]
pub struct Value {
    /// What a row stands for.
    pub rows: Rows,
    /// The numbers in a row.
    pub width: usize,
}

/// What the rows of a [`Value`] stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    /// One for each token of the step.
    Tokens,
    /// One for each of the step's picks.
    Outputs,
}

/// The keys and values that one layer keeps for each token, in f16.
#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    /// Key heads, and as many value heads.
    pub kv_heads: usize,
    /// The numbers in a head. Even.
    pub head_dim: usize,
}

/// Rotary position encoding: number `i` of a head turns with number `i + head_dim / 2`.
#[derive(Clone, Debug, Default)]
pub struct Rotary {
    /// Radians per position, for each pair. If all are zero, heads may be shorter than this.
    pub frequencies: Vec<f32>,
    /// Multiplies queries and keys. Only YaRN's is not 1.
    pub gain: f32,
    /// See [`Self::query_gain`]. Only log-n attention's is not 0.
    pub log_gain: f32,
}

impl Rotary {
    /// What else multiplies queries.
    pub fn query_gain(&self, position: usize) -> f32 {
        (((position + 1) as f32).log2() * self.log_gain).max(1.0)
    }

    /// The cosine and sine for each pair, times the gain. The angle is an f32 product because upstream's is.
    pub fn cos_sin(&self, position: usize) -> impl Iterator<Item = (f32, f32)> {
        self.frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (cos * self.gain, sin * self.gain)
        })
    }
}

/// RMS normalisation: `x / sqrt(mean(x²) + epsilon) * gains`.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// A vector as wide as what is normalised.
    pub gains: WeightId,
    /// Keeps the root from zero.
    pub epsilon: f32,
}

/// One unit of work. No op reads and writes the same value, apart from a residual add and `AllReduce`.
#[derive(Clone, Debug)]
pub enum Op {
    /// Looks up each token's row.
    Embed {
        /// A dense table or head.
        table: WeightId,
        /// One row for each token.
        output: ValueId,
    },
    /// Overwrites the rows that the step's feeds for this port give. Other rows stay as they are.
    Feed {
        /// Tells a graph's inputs apart.
        port: usize,
        /// Where the rows go.
        output: ValueId,
    },
    /// See [`Linear`].
    Linear(Linear),
    /// See [`Map`].
    Map(Map),
    /// See [`Rope`].
    Rope(Rope),
    /// See [`Attention`].
    Attention(Attention),
    /// Copies the rows that the step's picks name.
    Gather {
        /// One row for each token.
        input: ValueId,
        /// One row for each pick.
        output: ValueId,
    },
    /// See [`Sample`].
    Sample(Sample),
    /// Replaces a value with its sum over all ranks.
    AllReduce(ValueId),
    /// Copies a value into the step's output.
    Tap(ValueId),
}

/// A matrix product with its neighbours fused in: norm, product, bias, SwiGLU if the weight is gated, residual add.
#[derive(Clone, Debug)]
pub struct Linear {
    /// The rows to multiply.
    pub input: ValueId,
    /// Applied to each row first.
    pub norm: Option<Norm>,
    /// A projection or a gated matrix.
    pub weight: WeightId,
    /// Added to each of the weight's outputs.
    pub bias: Option<WeightId>,
    /// Whether to add to `output` instead of replacing it.
    pub residual: bool,
    /// Where the result goes.
    pub output: ValueId,
}

/// Makes each row of `output` from one row of `input`: the same row, or from tokens to picks, the pick's.
#[derive(Clone, Copy, Debug)]
pub struct Map {
    /// What is read.
    pub input: ValueId,
    /// What is done to it.
    pub function: Function,
    /// What is written.
    pub output: ValueId,
}

/// What a [`Map`] does.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Function {
    /// `(x - mean) / sqrt(variance + epsilon) * gains + bias`.
    LayerNorm { gains: WeightId, bias: WeightId, epsilon: f32 },
    /// `x Φ(x)`, with the exact normal distribution.
    Gelu,
    /// Adds `x * gains` to the output.
    Add { gains: Option<WeightId> },
    /// Writes the output from `column` on, and leaves the rest. It reads `skip` rows further down.
    Copy { skip: usize, column: usize },
    /// Number `i` is `x[order[i]]`.
    Permute { order: WeightId },
}

impl Function {
    /// In words, for a list of kernels.
    pub fn name(&self) -> &'static str {
        match self {
            Self::LayerNorm { .. } => "layer norm",
            Self::Gelu => "gelu",
            Self::Add { .. } => "add",
            Self::Copy { .. } => "copy",
            Self::Permute { .. } => "permute",
        }
    }
}

/// Turns queries and keys by their position, and stores keys and values in the cache.
#[derive(Clone, Debug)]
pub struct Rope {
    /// Each row holds all query heads, then all key heads, then all value heads.
    pub qkv: ValueId,
    /// Applied to each query head before it turns.
    pub query_norm: Option<Norm>,
    /// Applied to each key head before it turns.
    pub key_norm: Option<Norm>,
    /// Where keys and values go.
    pub cache: CacheId,
    /// Where the turned queries go.
    pub queries: ValueId,
}

/// Attention over a paged cache, with scores divided by `sqrt(head_dim)`.
#[derive(Clone, Debug)]
pub struct Attention {
    /// Each row holds all query heads.
    pub queries: ValueId,
    /// The keys and values, this step's included.
    pub cache: CacheId,
    /// The KV head of each query head, never decreasing. A map rather than a ratio allows uneven shards.
    pub kv_head_of: Vec<usize>,
    /// As wide as `queries`.
    pub output: ValueId,
}

/// Projects each pick's row onto the vocabulary and chooses a token. One op, so a backend can skip hopeless tokens.
#[derive(Clone, Debug)]
pub struct Sample {
    /// One row for each pick.
    pub input: ValueId,
    /// Applied to each row first.
    pub norm: Norm,
    /// The output head.
    pub head: WeightId,
}
