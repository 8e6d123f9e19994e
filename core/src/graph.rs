//! A model as data: a flat list of ops over f32 matrices. [`crate::reference`] defines what each op computes.

use std::ops::Range;

use crate::kv::KvFormat;
use crate::weights::WeightId;

/// Everything that a backend needs to run a model, apart from its weights.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// The matrices that ops read and write. Layers reuse them, like registers.
    pub values: Vec<Value>,
    /// The kinds of memory that a sequence needs. Each hands out pages of its own.
    pub pools: Vec<CachePool>,
    /// One paged KV cache for each attention layer.
    pub caches: Vec<CacheShape>,
    /// The position encodings that `Rope` ops apply.
    pub rotaries: Vec<Rotary>,
    /// The ops, in the order they run.
    pub ops: Vec<Op>,
}

impl Graph {
    /// Declares a matrix.
    pub fn value(&mut self, rows: Rows, width: usize) -> ValueId {
        self.values.push(Value { rows, width });
        ValueId(self.values.len() - 1)
    }

    /// Declares an f16 cache for attention under `mask`. Caches with the same window share a pool.
    pub fn cache(&mut self, mask: Mask, kv_heads: usize, head_dim: usize) -> CacheId {
        let pool = PoolId(intern(&mut self.pools, CachePool { window: mask.window() }));
        self.caches.push(CacheShape { pool, kv_heads, head_dim, format: KvFormat::F16 });
        CacheId(self.caches.len() - 1)
    }

    /// Has every cache that is declared so far store its numbers in `format`.
    pub fn set_kv_format(&mut self, format: KvFormat) {
        self.caches.iter_mut().for_each(|cache| cache.format = format);
    }

    /// Declares a position encoding. Equal ones get one id, so a step works out their angles once.
    pub fn rotary(&mut self, rotary: Rotary) -> RotaryId {
        RotaryId(intern(&mut self.rotaries, rotary))
    }

    /// The matrices that its rows are multiplied by.
    pub fn weights(&self) -> impl Iterator<Item = WeightId> {
        self.ops.iter().filter_map(|op| match op {
            Op::Linear(op) => Some(op.weight),
            Op::Sample(op) => Some(op.head),
            _ => None,
        })
    }

    /// Its attention ops.
    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.ops.iter().filter_map(|op| if let Op::Attention(op) = op { Some(op) } else { None })
    }

    /// Whether its output rows sample tokens. Without a `Sample` they only name rows.
    pub fn samples(&self) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::Sample(_)))
    }

    /// Whether it is one rank's part of a model.
    pub fn is_sharded(&self) -> bool {
        self.ops.iter().any(|op| matches!(op, Op::AllReduce(_)))
    }

    /// The caches that take their pages from `pool`.
    pub fn caches_of(&self, pool: PoolId) -> impl Iterator<Item = &CacheShape> {
        self.caches.iter().filter(move |cache| cache.pool == pool)
    }

    /// Every pool's id, in order.
    pub fn pool_ids(&self) -> impl Iterator<Item = PoolId> + use<> {
        (0..self.pools.len()).map(PoolId)
    }

    /// What one token's keys and values take, over all layers.
    pub fn kv_bytes_per_token(&self) -> u64 {
        self.caches.iter().map(CacheShape::bytes_per_token).sum()
    }
}

/// The index of `item` in `list`, which gains it if it is new.
pub(crate) fn intern<T: PartialEq>(list: &mut Vec<T>, item: T) -> usize {
    list.iter().position(|known| *known == item).unwrap_or_else(|| {
        list.push(item);
        list.len() - 1
    })
}

/// An index into [`Graph::values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueId(pub usize);

/// An index into [`Graph::pools`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolId(pub usize);

/// An index into [`Graph::caches`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheId(pub usize);

/// An index into [`Graph::rotaries`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RotaryId(pub usize);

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
    /// One for each of the step's output rows.
    Outputs,
}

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
    /// All up to the end of its span, as in a vision tower.
    Full,
}

impl Mask {
    /// The length of its sliding window, if it has one.
    pub fn window(self) -> Option<usize> {
        if let Self::Window(window) = self { Some(window) } else { None }
    }

    /// The positions that a query at `position` sees, in a span that ends before `span_end`.
    pub fn visible(self, position: usize, span_end: usize) -> Range<usize> {
        let end = if self == Self::Full { span_end } else { position + 1 };
        CachePool { window: self.window() }.first_needed(position)..end
    }
}

/// Rotary position encoding: number `i` of a head is rotated with number `i + head_dim / 2`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// Radians per position, for each pair.
    pub frequencies: Vec<f32>,
    /// Multiplies queries and keys. Only YaRN's is not 1.
    pub gain: f32,
    /// See [`Self::query_gain`]. Only log-n attention's is not 0.
    pub log_gain: f32,
}

impl Rotary {
    /// Leaves heads as they are, for attention that gets its positions elsewhere.
    pub fn identity(head_dim: usize) -> Self {
        Self { frequencies: vec![0.0; head_dim / 2], gain: 1.0, log_gain: 0.0 }
    }

    /// Log-n attention's factor on a query, which grows past the trained length.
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
    /// Copies the rows that the step's output rows name.
    Gather {
        /// One row for each token.
        input: ValueId,
        /// One row for each output row.
        output: ValueId,
    },
    /// See [`Sample`].
    Sample(Sample),
    /// Replaces a value with its sum over all ranks.
    AllReduce(ValueId),
    /// Copies a value into the step's output.
    Tap(ValueId),
}

/// A matmul with its neighbours fused in: norm, matmul, bias, SwiGLU if the weight is gated, residual add.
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

/// Makes each row of `output` from one row of `input`: the same row, or the one that an output row names.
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

/// Rotates queries and keys by their position, and stores keys and values in the cache.
#[derive(Clone, Debug)]
pub struct Rope {
    /// Each row holds all query heads, then all key heads, then all value heads.
    pub qkv: ValueId,
    /// Applied to each query head before it is rotated.
    pub query_norm: Option<Norm>,
    /// Applied to each key head before it is rotated.
    pub key_norm: Option<Norm>,
    /// The rotation.
    pub rotary: RotaryId,
    /// Where keys and values go.
    pub cache: CacheId,
    /// Where the rotated queries go.
    pub queries: ValueId,
}

impl Rope {
    /// Whether `attention` reads what this writes.
    pub fn feeds(&self, attention: &Attention) -> bool {
        self.cache == attention.cache && self.queries == attention.queries
    }
}

/// Grouped-query attention over a paged cache.
#[derive(Clone, Debug)]
pub struct Attention {
    /// Each row holds all query heads.
    pub queries: ValueId,
    /// The keys and values, this step's included.
    pub cache: CacheId,
    /// The KV head of each query head, never decreasing. A map rather than a ratio allows uneven shards.
    pub kv_head_of: Vec<usize>,
    /// Which keys each query sees. Its window is that of the cache's pool.
    pub mask: Mask,
    /// Multiplies scores before the softmax. Above zero.
    pub scale: f32,
    /// As wide as `queries`.
    pub output: ValueId,
}

impl Attention {
    /// The softmax scale of most models.
    pub fn usual_scale(head_dim: usize) -> f32 {
        (head_dim as f32).sqrt().recip()
    }
}

/// The LM head and the sampler. They are one op so that a backend can skip the logits of tokens that cannot win.
#[derive(Clone, Debug)]
pub struct Sample {
    /// One row for each output row.
    pub input: ValueId,
    /// Applied to each row first.
    pub norm: Norm,
    /// The output head.
    pub head: WeightId,
}
