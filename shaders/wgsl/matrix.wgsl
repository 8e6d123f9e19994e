// The layout of weights. Each buffer holds whole n-tiles, and a large matrix has several buffers.
//
// An n-tile is 16 outputs, in four quads of 4; a gated n-tile has two quads of gates, then their up projections. A k-block
// is 32 inputs. An n-tile is BITS planes of `[k-block][quad]` vectors, so that threads which take adjacent quads and
// k-blocks make coalesced loads. A quantized vector is one word from each output of its quad. A dense one is four words of
// a single output, so that a row can be read alone. After the planes come `[group][quad]` vectors of f16 scales and zero
// points, the latter plus LEVEL_OFFSET.
//
// The host defines BITS, BF16, LEVEL_OFFSET, and GROUP_K_BLOCKS: the k-blocks in a quantization group.

const IS_QUANTIZED = BITS <= 8;

struct Matrix {
    first_n_tile: u32,
    n_tiles: u32,
    n_tile_vectors: u32,
    k_blocks: u32,
    inputs: u32,
    // The numbers written for each row: half of the outputs, if gated.
    width: u32,
    gated: u32,
    unused: u32,
}

// A vector's index in the buffer. `quad` counts from the buffer's first quad.
fn vector_at(matrix: Matrix, quad: u32, plane: u32, k_block: u32) -> u32 {
    return quad / 4 * matrix.n_tile_vectors + (plane * matrix.k_blocks + k_block) * 4 + quad % 4;
}

// An output's slot: its index within this buffer, in the layout's order. For an output of an earlier buffer it wraps to
// a huge number, which `holds` refuses.
fn slot_of(matrix: Matrix, output: u32) -> u32 {
    let column = output % matrix.width;
    let slot = select(output, column / 8 * 16 + output / matrix.width * 8 + column % 8, matrix.gated != 0);
    return slot - 16 * matrix.first_n_tile;
}

fn holds(matrix: Matrix, slot: u32) -> bool { return slot < 16 * matrix.n_tiles; }
