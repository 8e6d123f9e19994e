//! DeltaNet's slots and chunks, as `delta_net.wgsl` and `delta_chunked.wgsl` have them.

use halfbyte_core::gpu::Inputs;
use halfbyte_core::graph::StateShape;
use halfbyte_core::step::Step;

/// No chunk crosses a multiple of this many rows.
pub const BAND_ROWS: usize = 16;

/// The numbers that the convolution gives one value head: its query, key and value.
fn head_channels(shape: &StateShape) -> usize {
    2 * shape.key_dim + shape.value_dim
}

/// One layer's. It exceeds [`StateShape::bytes`] where value heads share a key, since each keeps its past.
pub fn slot_bytes(shape: &StateShape) -> usize {
    let head = shape.key_dim * shape.value_dim + (StateShape::TAPS - 1) * head_channels(shape);
    shape.value_heads * head * size_of::<f32>()
}

/// What `delta_prepare` leaves for `delta_scan`: the convolution's results, T, P and four factors.
pub fn prepared_bytes(shape: &StateShape, rows: usize) -> usize {
    let head = head_channels(shape) + 2 * BAND_ROWS + 4;
    rows.next_multiple_of(BAND_ROWS) * shape.value_heads * head * size_of::<f32>()
}

/// Where a step's table of chunked spans starts.
pub fn chunked_spans_offset(Inputs { shape, .. }: &Inputs) -> usize {
    shape.spans_offset() + 2 * shape.recurrent_spans
}

/// A word for each band. Its low half marks the rows that end a chunk, and its high half the rows of chunked spans.
pub fn bands(step: &Step, inputs: &Inputs) -> Vec<u32> {
    let mut bands = vec![1 << (BAND_ROWS - 1); inputs.shape.rows.div_ceil(BAND_ROWS)];
    for (row, (span, position)) in step.places().enumerate() {
        let ends_chunk = position + 1 == span.positions.end || span.state.written_at(position).is_some();
        bands[row / BAND_ROWS] |= u32::from(ends_chunk) << (row % BAND_ROWS);
    }
    let (spans, _) = inputs.words[chunked_spans_offset(inputs)..].as_chunks();
    for &[first_row, rows] in &spans[..inputs.shape.chunked_spans] {
        for row in first_row as usize..(first_row + rows) as usize {
            bands[row / BAND_ROWS] |= 1 << (BAND_ROWS + row % BAND_ROWS);
        }
    }
    bands
}
