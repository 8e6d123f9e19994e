//! Cuts a model as evenly as its boundaries allow. Shares need not be equal, so any shape can be cut.

use std::ops::Range;

use super::Config;
use crate::TokenId;
use crate::{Error, Result};

/// The MLP of a model without groups is cut as if it had these, which every usual group divides.
const USUAL_GROUP: usize = 128;
/// int4 levels in a word, which no cut may split.
const WORD: usize = 8;

/// The part of every layer, and of the vocabulary, that one rank has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    /// From 0. Rank 0 also has the biases that are added to the stream, and any vision tower.
    pub rank: usize,
    /// How many share the model.
    pub ranks: usize,
    /// Query heads.
    pub heads: Range<usize>,
    /// The KV heads that those read. A neighbour may have the first or the last too.
    pub kv_heads: Range<usize>,
    /// The MLP's channels.
    pub mlp_channels: Range<usize>,
    /// Rows of the embedding table and of the head.
    pub tokens: Range<usize>,
}

impl Shard {
    /// All of a model.
    pub fn whole(&Config { heads, kv_heads, intermediate, vocabulary, .. }: &Config) -> Self {
        Self {
            rank: 0,
            ranks: 1,
            heads: 0..heads,
            kv_heads: 0..kv_heads,
            mlp_channels: 0..intermediate,
            tokens: 0..vocabulary,
        }
    }

    /// Every rank's share, where quantized layers have groups of `group` inputs.
    pub fn split(config: &Config, group: Option<usize>, ranks: usize) -> Result<Vec<Self>> {
        let &Config { heads, kv_heads, intermediate, vocabulary, .. } = config;
        let limits = [(heads, "query heads"), (intermediate.div_ceil(WORD), "words of MLP"), (vocabulary, "tokens")];
        if let Some((most, what)) = limits.into_iter().find(|(most, _)| ranks > *most) {
            return Err(Error::Request(format!("--tp {ranks} is more than the model's {most} {what}; lower --tp")));
        }
        // With fewer groups than ranks, groups are split, and each piece repeats its scale and zero.
        let mut unit = group.filter(|group| group.is_power_of_two()).unwrap_or(USUAL_GROUP).max(WORD);
        while intermediate.div_ceil(unit) < ranks {
            unit /= 2;
        }
        let shard = |rank: usize| {
            let cut = |count: usize| count * rank / ranks..count * (rank + 1) / ranks;
            let (own, units, per_kv) = (cut(heads), cut(intermediate.div_ceil(unit)), heads / kv_heads);
            let (kv_heads, mlp_channels) =
                (own.start / per_kv..own.end.div_ceil(per_kv), units.start * unit..intermediate.min(units.end * unit));
            Self { rank, ranks, heads: own, kv_heads, mlp_channels, tokens: cut(vocabulary) }
        };
        Ok((0..ranks).map(shard).collect())
    }

    /// A token's row in this rank's table. Another rank's token gets the row of zeros at its end.
    pub fn row_of(&self, token: TokenId) -> TokenId {
        TokenId(token.0.wrapping_sub(self.tokens.start as u32).min(self.tokens.len() as u32))
    }
}
