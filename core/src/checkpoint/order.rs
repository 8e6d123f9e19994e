//! Layers whose groups are scattered over their inputs (GPTQ's act-order). Their inputs are sorted by group as they load,
//! and a `Permute` sorts the activations to match, so the product itself is an ordinary one.

use std::ops::Range;

use super::Source;
use super::packed::{Packed, take_rows};
use crate::Result;
use crate::weights::{Grouping, Quantized};

/// Where only some of a group's inputs are taken, they are padded to groups of this size, which every kernel has.
const PADDED_GROUP: usize = 32;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Order {
    /// The stored input at each place. Padding has none, and a weight of zero.
    inputs: Vec<Option<u32>>,
    /// The stored group of each new one.
    groups: Vec<usize>,
    pub group: usize,
    pub stored_groups: usize,
}

impl Order {
    /// The order for the `taken` inputs of a layer, unless they are fine as they are.
    pub async fn read(
        layer: &Packed,
        source: &dyn Source,
        stored_inputs: usize,
        taken: &Range<usize>,
    ) -> Result<Option<Self>> {
        let (size, stored_groups) = (layer.grouping.group, stored_inputs / layer.grouping.group);
        let starts_on_a_word = taken.start.is_multiple_of(layer.grouping.bits.per_word());
        if layer.groups_of.is_none() && starts_on_a_word {
            return Ok(None);
        }
        let in_order = Vec::from_iter((0..stored_inputs).map(|input| (input / size) as u32));
        let groups_of = match &layer.groups_of {
            Some(tensor) => tensor.read_words(source, 0..stored_inputs, 0..1).await?,
            None => in_order.clone(),
        };
        if groups_of == in_order && starts_on_a_word {
            return Ok(None);
        }
        let mut sorted = groups_of.clone();
        sorted.sort_unstable();
        if sorted != in_order {
            return Err(
                layer.error(format!("has a `g_idx` that does not make groups of {size}; download the model again"))
            );
        }

        let mut members = vec![Vec::new(); stored_groups];
        taken.clone().for_each(|input| members[groups_of[input] as usize].push(Some(input as u32)));
        let group = if taken.len() == stored_inputs { size } else { PADDED_GROUP };
        let mut order = Self { inputs: Vec::new(), groups: Vec::new(), group, stored_groups };
        for (stored, mut members) in members.into_iter().enumerate() {
            members.resize(members.len().next_multiple_of(group), None);
            order.groups.extend(std::iter::repeat_n(stored, members.len() / group));
            order.inputs.extend(members);
        }
        Ok(Some(order))
    }

    pub fn len(&self) -> usize {
        self.inputs.len()
    }

    /// Which activation goes to each place, counted from `first`. Padding repeats its neighbour's.
    pub fn activations(&self, first: usize) -> impl Iterator<Item = usize> {
        self.inputs.iter().scan(0, move |last, input| {
            *last = input.map_or(*last, |input| input as usize - first);
            Some(*last)
        })
    }

    /// Some whole groups of the sorted matrix. `stored` has every group's scales, and the levels from input `first` on.
    pub fn apply(&self, stored: &Quantized, first: usize, places: Range<usize>) -> Quantized {
        let (bits, outputs) = (stored.grouping.bits, stored.outputs);
        let groups = &self.groups[places.start / self.group..places.end / self.group];
        let mut sorted = Quantized {
            scales: take_rows(&stored.scales, outputs, groups),
            zeros: take_rows(&stored.zeros, outputs, groups),
            ..Quantized::zeroed(Grouping { bits, group: self.group }, outputs, places.len())
        };
        for (place, input) in self.inputs[places].iter().enumerate() {
            let (words, shift) = (
                &mut sorted.words[place / bits.per_word() * outputs..][..outputs],
                place % bits.per_word() * bits.count(),
            );
            if let Some(input) = input.map(|input| input as usize - first) {
                let from = &stored.words[input / bits.per_word() * outputs..];
                words.iter_mut().zip(from).for_each(|(word, &from)| *word |= bits.level_in(from, input) << shift);
            } else {
                let zeros = &sorted.zeros[place / self.group * outputs..];
                words.iter_mut().zip(zeros).for_each(|(word, &zero)| *word |= u32::from(zero) << shift);
            }
        }
        sorted
    }
}
