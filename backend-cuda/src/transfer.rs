//! The buffers that carry a step to the card and its results back, each sized at load for the largest step.

use std::rc::Rc;

use halfbyte_core::backend::Limits;
use halfbyte_core::graph::{Graph, Op};
use halfbyte_core::step::MAX_STEPS_IN_FLIGHT;
use halfbyte_core::{Error, Result};

use crate::driver::{Buffer, Event, Gpu, Pinned};
use crate::encoder::StepEncoder;
use crate::parameters::K_BLOCK;

/// A token, its counts and its bias.
const PENALTY_WORDS: usize = 3;
/// For the page tables of spans that have no output row, and masks from a tokenizer that is larger than the model.
const SPARE_WORDS: usize = 1 << 16;
/// What is pinned for an output row's lists: a mask, a page table and a few thousand penalties.
const USUAL_LIST_WORDS: usize = 1 << 14;

/// In words.
pub struct Sizes {
    pub inputs: usize,
    /// The part of the inputs that goes through pinned memory. Few steps have more.
    pinned_inputs: usize,
    results: usize,
}

impl Sizes {
    pub fn new(graph: &Graph, limits: &Limits, encoder: &StepEncoder, vocabulary: usize) -> Self {
        let tables = encoder.max_table_words(limits.rows.max(limits.output_rows)) + SPARE_WORDS;
        // Sequences that share a prefix each list its pages, so every one of them can list a whole pool.
        let page_table: usize = limits.pages.iter().sum();
        let sampling = PENALTY_WORDS * vocabulary + vocabulary.div_ceil(32) + MAX_STEPS_IN_FLIGHT;
        let lists = page_table + sampling;
        let taps = graph.ops.iter().filter_map(|op| {
            let Op::Tap(id) = op else { return None };
            let value = graph.values[id.0];
            Some(limits.height(value.rows) * value.width.next_multiple_of(K_BLOCK))
        });
        Self {
            inputs: tables + limits.output_rows * lists,
            pinned_inputs: tables + limits.output_rows * lists.min(USUAL_LIST_WORDS),
            results: limits.output_rows * (1 + vocabulary) + taps.sum::<usize>(),
        }
    }
}

/// The host's side of one step in flight.
pub struct Staging {
    inputs: Pinned,
    pub results: Pinned,
    /// Passes once the card is done with both.
    pub done: Event,
    /// From when a step is queued until it is read.
    pub is_taken: bool,
}

impl Staging {
    pub fn new(gpu: &Rc<Gpu>, sizes: &Sizes) -> Result<Self> {
        Ok(Self {
            inputs: Pinned::zeroed(gpu, sizes.pinned_inputs)?,
            results: Pinned::zeroed(gpu, sizes.results)?,
            done: Event::new(gpu)?,
            is_taken: false,
        })
    }

    /// Queues the copy of a step's words. Any beyond the pinned buffer go from where they are, which waits for the card.
    pub fn send(&mut self, words: &[u32], into: &Buffer) -> Result<()> {
        let bytes = size_of_val(words);
        if bytes > into.length() {
            let room = into.length();
            return Err(Error::Backend(format!("a step's tables take {bytes} bytes, and its limits allow {room}")));
        }
        let (pinned, rest) = words.split_at(words.len().min(self.inputs.words().len()));
        self.inputs.send(pinned, into)?;
        into.write(size_of_val(pinned), bytemuck::cast_slice(rest))
    }
}
