//! Tensor parallelism: cuts a model as evenly as its boundaries allow. Shards need not be equal, so any shape can be cut.

use std::ops::Range;

use super::config::Config;
use super::dense_mlp::DenseMlp;
use super::experts::ExpertsConfig;
use super::layer::{AttentionConfig, Layer, Mixer, Mlp};
use crate::graph::{Experts, StateShape};
use crate::{Error, Result, TokenId};

/// The MLP of a model without groups is cut as if it had these, which every usual group divides.
const USUAL_GROUP: usize = 128;
/// int4 levels in a word, which no cut may split.
const WORD: usize = 8;

/// The part of every layer, and of the vocabulary, that one rank has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    /// From 0. Rank 0 also has the biases that are added to the residual stream, and any vision tower.
    pub rank: usize,
    /// How many ranks share the model.
    pub ranks: usize,
    /// Rows of the embedding table and of the head.
    pub tokens: Range<usize>,
    /// The MLP channels that share a scale.
    group: usize,
}

impl Shard {
    /// All of a model.
    pub fn whole(config: &Config) -> Self {
        Self { rank: 0, ranks: 1, tokens: 0..config.vocabulary, group: USUAL_GROUP }
    }

    /// Every rank's shard, where quantized layers have groups of `group` inputs.
    pub fn split(config: &Config, group: Option<usize>, ranks: usize) -> Result<Vec<Self>> {
        let of_layers = config.layers.iter().flat_map(smallest_units);
        if let Some((count, what)) = of_layers.chain([(config.vocabulary, "tokens")]).find(|(count, _)| ranks > *count)
        {
            return Err(Error::Request(format!("--tp {ranks} is more than the model's {count} {what}; lower --tp")));
        }
        let group = group.filter(|group| group.is_power_of_two()).unwrap_or(USUAL_GROUP).max(WORD);
        let shard = |rank| Self { rank, ranks, tokens: even_part(config.vocabulary, rank, ranks), group };
        Ok((0..ranks).map(shard).collect())
    }

    /// Its query heads in a layer.
    pub fn heads(&self, attention: &AttentionConfig) -> Range<usize> {
        even_part(attention.heads, self.rank, self.ranks)
    }

    /// The KV heads that its query heads read. A neighbour may have the first or the last too.
    pub fn kv_heads(&self, attention: &AttentionConfig) -> Range<usize> {
        let heads = self.heads(attention);
        let heads_per_kv = attention.heads / attention.kv_heads;
        heads.start / heads_per_kv..heads.end.div_ceil(heads_per_kv)
    }

    /// Its key heads in a DeltaNet layer. It has their value heads too.
    pub fn key_heads(&self, shape: &StateShape) -> Range<usize> {
        even_part(shape.key_heads, self.rank, self.ranks)
    }

    /// Its channels of an MLP.
    pub fn mlp_channels(&self, mlp: &DenseMlp) -> Range<usize> {
        self.channels(mlp.intermediate, self.group)
    }

    /// Its channels of every expert. Each rank has part of each, so that all have the same work whatever is chosen.
    pub fn expert_channels(&self, experts: &ExpertsConfig) -> Range<usize> {
        self.channels(experts.intermediate, self.group.max(Experts::ALIGNMENT))
    }

    fn channels(&self, width: usize, mut unit: usize) -> Range<usize> {
        // With fewer groups than ranks, groups are split, and each piece repeats its scale and zero.
        while width.div_ceil(unit) < self.ranks {
            unit /= 2;
        }
        let units = even_part(width.div_ceil(unit), self.rank, self.ranks);
        units.start * unit..width.min(units.end * unit)
    }

    /// A token's row in this rank's table. Another rank's token gets the row of zeros at its end.
    pub fn row_of(&self, token: TokenId) -> TokenId {
        TokenId(token.0.wrapping_sub(self.tokens.start as u32).min(self.tokens.len() as u32))
    }
}

/// How many of the pieces that no cut may split a layer has, and what they are.
fn smallest_units(layer: &Layer) -> impl Iterator<Item = (usize, &'static str)> {
    let of_dense = |mlp: DenseMlp| (mlp.intermediate.div_ceil(WORD), "words of MLP");
    let of_mixer = match &layer.mixer {
        Mixer::Attention(attention) => (attention.heads, "query heads"),
        Mixer::DeltaNet(shape) => (shape.key_heads, "DeltaNet key heads"),
    };
    let of_mlp = match layer.mlp {
        Mlp::Dense(mlp) => of_dense(mlp),
        Mlp::Experts(experts) => (experts.intermediate / Experts::ALIGNMENT, "blocks of channels in an expert"),
    };
    [of_mixer, of_mlp].into_iter().chain(layer.experts().and_then(|experts| experts.shared).map(of_dense))
}

fn even_part(count: usize, rank: usize, ranks: usize) -> Range<usize> {
    count * rank / ranks..count * (rank + 1) / ranks
}
