//! Layers whose groups are scattered over their inputs (GPTQ's act-order). Their inputs are sorted by group as they
//! load, and a `Permute` sorts the activations to match, so the matmul itself is an ordinary one.

use std::ops::Range;

use super::Source;
use super::matrix::{gcd, take_rows};
use super::packed::Packed;
use crate::Result;
use crate::weights::{Grouping, Quantized};

/// Where only some of a group's inputs are taken, they are padded to groups of this size, which every kernel has.
const PADDED_GROUP: usize = 32;
/// compressed-tensors fills a `g_idx` with -1 until it sorts the inputs.
const NEVER_SET: u32 = u32::MAX;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct ActOrder {
    /// The stored input at each position. Padding has none, and a weight of zero.
    inputs: Vec<Option<u32>>,
    /// The stored group that each new group comes from.
    groups: Vec<usize>,
    /// The size of the new groups.
    pub group: usize,
}

/// Each input's group, if the layer stores that. The groups are all of one size, but for a short last one.
pub(super) async fn read_g_idx(layer: &Packed, source: &dyn Source) -> Result<Option<Vec<u32>>> {
    let Some(tensor) = &layer.g_idx else { return Ok(None) };
    let g_idx = tensor.read_words(source, 0..layer.inputs, 0..1).await?;
    if g_idx.iter().all(|&group| group == NEVER_SET) {
        return Ok(None);
    }
    let mut sorted = g_idx.clone();
    sorted.sort_unstable();
    let size = sorted.partition_point(|&group| group == 0).max(1);
    if !layer.allows_group(size) || sorted.iter().enumerate().any(|(input, &group)| group as usize != input / size) {
        return Err(tensor.error(format!("does not make {} equal groups; quantize the model again", layer.groups)));
    }
    Ok(Some(g_idx))
}

impl ActOrder {
    /// The order for the `taken` inputs of a layer, or `None` if they can be read as they are stored.
    pub fn new(layer: &Packed, g_idx: Option<&[u32]>, taken: &Range<usize>) -> Option<Self> {
        let Grouping { bits, group: stored_group } = layer.grouping;
        if g_idx.is_none() && taken.start.is_multiple_of(bits.per_word()) {
            return None;
        }
        let mut members = vec![Vec::new(); layer.groups];
        for input in taken.clone() {
            members[g_idx.map_or(input / stored_group, |g_idx| g_idx[input] as usize)].push(Some(input as u32));
        }
        // A whole layer may come after a norm, which padding would change. So a short last group cuts all the others.
        let group = if taken.len() == layer.inputs { gcd(stored_group, layer.inputs) } else { PADDED_GROUP };
        let mut order = Self { inputs: Vec::new(), groups: Vec::new(), group };
        for (stored, mut members) in members.into_iter().enumerate() {
            members.resize(members.len().next_multiple_of(group), None);
            order.groups.extend(std::iter::repeat_n(stored, members.len() / group));
            order.inputs.extend(members);
        }
        Some(order)
    }

    pub fn len(&self) -> usize {
        self.inputs.len()
    }

    /// Which activation goes to each position, counted from `first`. Padding repeats its neighbour's.
    pub fn permutation(&self, first: usize) -> impl Iterator<Item = usize> {
        self.inputs.iter().scan(0, move |last, input| {
            *last = input.map_or(*last, |input| input as usize - first);
            Some(*last)
        })
    }

    /// Some whole groups of the sorted matrix. `stored` has every group's scales, and the levels from input `first` on.
    pub fn apply(&self, stored: &Quantized, first: usize, positions: Range<usize>) -> Quantized {
        let bits = stored.grouping.bits;
        let outputs = stored.outputs;
        let groups = &self.groups[positions.start / self.group..positions.end / self.group];
        let mut sorted = Quantized {
            scales: take_rows(&stored.scales, outputs, groups),
            zeros: take_rows(&stored.zeros, outputs, groups),
            ..Quantized::zeroed(Grouping { bits, group: self.group }, outputs, positions.len())
        };
        for (position, input) in self.inputs[positions].iter().enumerate() {
            let words = &mut sorted.words[position / bits.per_word() * outputs..][..outputs];
            let shift = position % bits.per_word() * bits.count();
            if let Some(input) = input.map(|input| input as usize - first) {
                let stored_words = &stored.words[input / bits.per_word() * outputs..];
                for (word, &stored_word) in words.iter_mut().zip(stored_words) {
                    *word |= bits.level_in(stored_word, input) << shift;
                }
            } else {
                // Padding's level is the zero point, so that its weight is zero.
                let zeros = &sorted.zeros[position / self.group * outputs..];
                for (word, &zero) in words.iter_mut().zip(zeros) {
                    *word |= u32::from(zero) << shift;
                }
            }
        }
        sorted
    }
}
