//! The words that come back from a step.

use std::collections::HashMap;
use std::ops::Range;

use super::tables::NONE;
use crate::TokenId;
use crate::step::{Output, RowOutput};

/// Where a step's results will be in its readback buffer. Sampled tokens come first.
pub struct ResultLayout {
    sampled_rows: usize,
    /// By output row.
    logits: HashMap<usize, Range<usize>>,
    taps: Vec<Tap>,
    words: usize,
}

struct Tap {
    words: Range<usize>,
    width: usize,
    padded_width: usize,
}

impl ResultLayout {
    /// With room for so many tokens.
    pub fn new(sampled_rows: usize) -> Self {
        Self { sampled_rows, logits: HashMap::new(), taps: Vec::new(), words: sampled_rows }
    }

    /// Where the tokens go.
    pub fn tokens(&self) -> Range<usize> {
        0..self.sampled_rows
    }

    /// The size of all results so far.
    pub fn words(&self) -> usize {
        self.words
    }

    /// Makes room for something that only the backend reads.
    pub fn reserve(&mut self, words: usize) -> Range<usize> {
        self.words += words;
        self.words - words..self.words
    }

    /// Makes room for one output row's logits.
    pub fn reserve_logits(&mut self, output_row: usize, vocabulary: usize) -> Range<usize> {
        let words = self.reserve(vocabulary);
        self.logits.insert(output_row, words.clone());
        words
    }

    /// Makes room for the next tap, whose rows are padded.
    pub fn reserve_tap(&mut self, height: usize, width: usize, padded_width: usize) -> Range<usize> {
        let words = self.reserve(height * padded_width);
        self.taps.push(Tap { words: words.clone(), width, padded_width });
        words
    }

    /// The output that these words hold.
    pub fn decode(&self, words: &[u32]) -> Output {
        let floats = |range: &Range<usize>| bytemuck::cast_slice::<u32, f32>(&words[range.clone()]);
        let row_outputs = words[self.tokens()].iter().enumerate().map(|(index, &token)| RowOutput {
            token: (token != NONE).then_some(TokenId(token)),
            logits: self.logits.get(&index).map(|range| floats(range).to_vec()),
        });
        let unpad = |tap: &Tap| {
            floats(&tap.words).chunks(tap.padded_width).flat_map(|row| &row[..tap.width]).copied().collect()
        };
        Output { row_outputs: row_outputs.collect(), taps: self.taps.iter().map(unpad).collect() }
    }
}
