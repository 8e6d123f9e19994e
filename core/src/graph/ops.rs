//! The ops. [`crate::reference`] defines what each computes.

use std::ops::Range;

use super::memory::Mask;
use crate::weights::WeightId;

/// An index into [`super::Graph::values`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueId(pub usize);

/// An index into [`super::Graph::caches`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheId(pub usize);

/// An index into [`super::Graph::states`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateId(pub usize);

/// An index into [`super::Graph::rotaries`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RotaryId(pub usize);

/// One of the LoRA adapters that a model was loaded with, counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AdapterId(pub u32);

/// RMS normalisation: `x / sqrt(mean(x²) + epsilon) * gains`.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// A vector as wide as what is normalised.
    pub gains: WeightId,
    /// Keeps the root from zero.
    pub epsilon: f32,
}

/// One unit of work. No op reads and writes the same value, apart from those that add to or scale their
/// output, and `AllReduce`.
#[derive(Clone, Debug)]
pub enum Op {
    /// Looks up each token's row.
    Embed {
        /// A dense table or head.
        table: WeightId,
        /// Multiplies the rows.
        scale: f32,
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
    /// Adds the step's feeds for this port to their rows. A step with no feeds skips it.
    AddFeed {
        /// Tells a graph's inputs apart.
        port: usize,
        /// Shaped like `output`, for a backend to put the rows in first.
        scratch: ValueId,
        /// What is added to.
        output: ValueId,
    },
    /// See [`Linear`].
    Linear(Linear),
    /// See [`Experts`].
    Experts(Experts),
    /// See [`Lora`].
    Lora(Lora),
    /// See [`Map`].
    Map(Map),
    /// See [`Rope`].
    Rope(Rope),
    /// See [`Attention`].
    Attention(Attention),
    /// See [`DeltaNet`].
    DeltaNet(DeltaNet),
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

impl Op {
    /// Every value that it reads or writes.
    pub fn values(&self) -> Vec<ValueId> {
        match self {
            Self::Embed { output, .. } | Self::Feed { output, .. } | Self::AllReduce(output) | Self::Tap(output) => {
                vec![*output]
            }
            Self::AddFeed { scratch, output, .. } => vec![*scratch, *output],
            Self::Linear(op) => vec![op.input, op.output],
            Self::Experts(op) => [op.input, op.router_logits, op.output].into_iter().chain(op.shared).collect(),
            Self::Lora(op) => vec![op.input, op.output],
            Self::Map(op) => vec![op.input, op.output],
            Self::Rope(op) => vec![op.qkv, op.queries],
            Self::Attention(op) => vec![op.queries, op.output],
            Self::DeltaNet(op) => vec![op.qkvz, op.gates, op.output],
            Self::Gather { input, output } => vec![*input, *output],
            Self::Sample(op) => vec![op.input],
        }
    }

    /// What one row costs in the base model's matrices, where all of one has the cost `of_matrix`.
    pub fn cost_per_row(&self, of_matrix: impl Fn(WeightId) -> u64) -> u64 {
        match self {
            Self::Linear(op) => of_matrix(op.weight),
            Self::Experts(op) => (of_matrix(op.gate_up) + of_matrix(op.down)) * op.top_k as u64 / op.experts as u64,
            Self::Sample(op) => of_matrix(op.head),
            _ => 0,
        }
    }
}

/// A matmul with its neighbours fused in: norm, matmul, bias, GLU if the weight is gated, residual add.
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
    /// What joins a gated weight's halves.
    pub glu: Glu,
    /// Whether to add to `output` instead of replacing it.
    pub residual: bool,
    /// Where the result goes.
    pub output: ValueId,
}

impl Linear {
    /// A matmul with nothing fused in, but SwiGLU if the weight is gated.
    pub fn new(input: ValueId, weight: WeightId, output: ValueId) -> Self {
        Self { input, norm: None, weight, bias: None, glu: Glu::SwiGlu, residual: false, output }
    }
}

/// A gated linear unit: `activation(gate) * up`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Glu {
    /// With SiLU.
    SwiGlu,
    /// With GELU in its tanh form.
    GeGlu,
}

impl Glu {
    /// Both activations are `x * sigmoid(x * (a + b x²))`, so one kernel serves with these `[a, b]`.
    pub fn coefficients(self) -> [f32; 2] {
        const TWICE_ROOT_OF_TWO_OVER_PI: f32 = 1.595_769_2;
        match self {
            Self::SwiGlu => [1.0, 0.0],
            Self::GeGlu => [TWICE_ROOT_OF_TWO_OVER_PI, TWICE_ROOT_OF_TWO_OVER_PI * 0.044_715],
        }
    }
}

/// An approximation of GELU that a model was trained with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FastGelu {
    /// The tanh form.
    Tanh,
    /// CLIP's `x * sigmoid(1.702 x)`.
    Quick,
}

impl FastGelu {
    /// See [`Glu::coefficients`].
    pub fn coefficients(self) -> [f32; 2] {
        match self {
            Self::Tanh => Glu::GeGlu.coefficients(),
            Self::Quick => [1.702, 0.0],
        }
    }
}

/// A mixture of SwiGLU MLPs. Each row goes through its `top_k` experts, and gets their weighted sum.
///
/// The experts of a layer are stacked into two ordinary matrices, so an expert is a range of outputs in each.
#[derive(Clone, Debug)]
pub struct Experts {
    /// The rows to transform. Their width is a multiple of [`Self::ALIGNMENT`].
    pub input: ValueId,
    /// Applied to each row first.
    pub norm: Norm,
    /// A score for each expert, and one more if there is a shared expert. The lower index wins a tie, and a score that
    /// is not finite makes the row's result NaN.
    pub router_logits: ValueId,
    /// How many there are, up to [`Self::MAX_EXPERTS`].
    pub experts: usize,
    /// How many a row takes, up to [`Self::MAX_TOP_K`].
    pub top_k: usize,
    /// Whether their weights are a softmax over the chosen alone, and not over all.
    pub renormalizes: bool,
    /// A gated matrix: every expert's gate, and then every expert's up projection.
    pub gate_up: WeightId,
    /// Every expert's down projection. Its inputs are one expert's channels, a multiple of [`Self::ALIGNMENT`].
    pub down: WeightId,
    /// What a shared expert gave. It is added times the sigmoid of the last router logit.
    pub shared: Option<ValueId>,
    /// Whether to add to `output` instead of replacing it.
    pub residual: bool,
    /// Where the result goes. It may be `input`.
    pub output: ValueId,
}

impl Experts {
    /// So that no backend's tile of outputs holds two experts.
    pub const ALIGNMENT: usize = 32;
    /// The most experts in a layer.
    pub const MAX_EXPERTS: usize = 512;
    /// The most experts for a row.
    pub const MAX_TOP_K: usize = 16;
}

/// Adds to a matmul's result the low-rank updates of each row's adapter. A row with no adapter is not touched.
#[derive(Clone, Debug)]
pub struct Lora {
    /// The rows that the matmul took.
    pub input: ValueId,
    /// Applied to each row first.
    pub norm: Option<Norm>,
    /// An f16 table with a row for each rank of each update: the rows of its A.
    pub a: WeightId,
    /// The same for the columns of its B, each padded with zeros to the widest.
    pub b: WeightId,
    /// By adapter. One adapter's have consecutive ranks, and no column in common.
    pub updates: Vec<Vec<LowRank>>,
    /// What is added to.
    pub output: ValueId,
}

impl Lora {
    /// The highest rank of one update.
    pub const MAX_RANK: usize = 256;
    /// The most updates that one adapter has in one op: those of queries, keys and values.
    pub const MAX_UPDATES: usize = 3;

    /// What a row with `adapter` gets.
    pub fn updates_of(&self, adapter: Option<AdapterId>) -> &[LowRank] {
        adapter.and_then(|id| self.updates.get(id.0 as usize)).map_or(&[], Vec::as_slice)
    }
}

/// One module's update: `output[columns] += scale * B (A x)`.
#[derive(Clone, Debug)]
pub struct LowRank {
    /// Its rows in both tables.
    pub ranks: Range<usize>,
    /// The module's outputs among those of the fused matmul.
    pub columns: Range<usize>,
    /// PEFT's `lora_alpha / r`.
    pub scale: f32,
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
    /// `x`, normalised.
    RmsNorm(Norm),
    /// `x Φ(x)`, with the exact normal distribution.
    Gelu,
    /// The same, approximately.
    FastGelu(FastGelu),
    /// Adds `x * gains` to the output.
    Add { gains: Option<WeightId> },
    /// Writes the output from `column` on, and leaves the rest. It reads `skip` rows further down.
    Copy { skip: usize, column: usize },
    /// Number `i` is `x[order[i]]`.
    Permute { order: WeightId },
    /// Adds `x`, normalised, to the output.
    AddNormed(Norm),
    /// Multiplies the output by `sigmoid(x)`.
    Gate,
    /// Joins the gates in the first half of `x` with the up projections in the second.
    Glu(Glu),
}

impl Function {
    /// In words, for a list of kernels.
    pub fn name(&self) -> &'static str {
        match self {
            Self::LayerNorm { .. } => "layer norm",
            Self::RmsNorm(_) => "rms norm",
            Self::Gelu => "gelu",
            Self::FastGelu(FastGelu::Tanh) => "tanh gelu",
            Self::FastGelu(FastGelu::Quick) => "quick gelu",
            Self::Add { .. } => "add",
            Self::Copy { .. } => "copy",
            Self::Permute { .. } => "permute",
            Self::AddNormed(_) => "norm and add",
            Self::Gate => "sigmoid gate",
            Self::Glu(Glu::SwiGlu) => "swiglu",
            Self::Glu(Glu::GeGlu) => "geglu",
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

/// Gated DeltaNet: linear attention over a recurrent state, with the convolution before it and the gated norm after it.
///
/// Queries, keys and values pass a causal depthwise convolution and SiLU, and queries and keys get unit length. Then
/// each value head's matrix `S` takes a token: `S ← αS`, `S ← S + k ⊗ β(v − Sᵀk)`, `o = Sᵀq / √key_dim`. The result is
/// `norm(o) * silu(z)`.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    /// Each row holds all queries, all keys, all values, and then each value head's `z`.
    pub qkvz: ValueId,
    /// Each row holds every value head's `b`, and then every one's `a`. `β = sigmoid(b)`.
    pub gates: ValueId,
    /// A vector of `[channel][tap]`. The last tap is on the current token.
    pub convolution: WeightId,
    /// A vector by value head. `α = exp(−exp(a_log) * softplus(a + dt_bias))`.
    pub a_log: WeightId,
    /// A vector by value head.
    pub dt_bias: WeightId,
    /// Applied to each value head's result.
    pub norm: Norm,
    /// What the spans' slots hold.
    pub state: StateId,
    /// Each row holds all value heads.
    pub output: ValueId,
}

impl DeltaNet {
    /// Added to the squared length of a query or key, before its root divides it.
    pub const UNIT_EPSILON: f32 = 1e-6;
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
