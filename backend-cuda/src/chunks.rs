//! Cuts the long spans of a step into the chunks of `delta_chunked.cuh`.

use halfbyte_core::gpu::Inputs;
use halfbyte_core::step::Step;

/// The most rows in a chunk.
pub const CHUNK_ROWS: usize = 32;
/// A chunk's first row, and how many it has. A span's entry is the same.
const ENTRY_WORDS: usize = 2;

/// Where a step's chunks are listed, in words.
#[derive(Clone, Copy, Default)]
pub struct Chunks {
    pub count: usize,
    pub offset: usize,
    /// Each span's first chunk, and then `count`.
    pub firsts_offset: usize,
}

impl Chunks {
    /// At worst every row is a chunk, and there are fewer spans than that.
    pub fn max_words(rows: usize) -> usize {
        (ENTRY_WORDS + 1) * rows
    }

    /// Adds the lists to the packed `step`. A state exists only between chunks, so one ends at each row that saves it.
    pub fn append(inputs: &mut Inputs, step: &Step) -> Self {
        let shape = inputs.shape;
        if shape.chunked_spans == 0 {
            return Self::default();
        }
        let saves = Vec::from_iter(step.places().map(|(span, position)| span.state.written_at(position).is_some()));
        let (spans, _) = inputs.words[shape.spans_offset()..].as_chunks::<ENTRY_WORDS>();
        let mut chunks = Vec::new();
        let mut firsts = vec![0];
        for &[mut first_row, rows] in &spans[shape.recurrent_spans..][..shape.chunked_spans] {
            let runs = saves[first_row as usize..][..rows as usize].split_inclusive(|&saves| saves);
            for chunk in runs.flat_map(|run| run.chunks(CHUNK_ROWS)) {
                chunks.push([first_row, chunk.len() as u32]);
                first_row += chunk.len() as u32;
            }
            firsts.push(chunks.len() as u32);
        }
        Self {
            count: chunks.len(),
            offset: inputs.append(chunks.into_flattened()) as usize,
            firsts_offset: inputs.append(firsts) as usize,
        }
    }
}
