// What `gemv.wgsl` and `gemm.wgsl` share: the bindings, and the epilogue of bias, GLU and residual add. Both fuse the
// RMS norm before the matmul. Accumulators are f32, and are reduced in a fixed order.
//
// The host defines NORMED. `dense_tiles.wgsl` or `expert_tiles.wgsl` says which tile a workgroup has.

const THREADS = 128u;

struct Linear {
    matrix: Matrix,
    // Which of the step's heights is the input's.
    height: u32,
    epsilon: f32,
    biased: u32,
    residual: u32,
    glu: vec2f,
    // Of a stack of experts, whose `matrix.width` is one expert's: the n-tiles in each, where its routes start, and how many
    // pairs share a row of the input.
    expert_n_tiles: u32,
    list: u32,
    pairs_per_input: u32,
}

@group(0) @binding(0) var<uniform> op: Linear;
@group(0) @binding(5) var<storage> bias: array<f32>;
@group(0) @binding(6) var<storage, read_write> output: array<vec4f>;

// A workgroup's rows and n-tiles, which kernels count from 0. Those past the end are clamped to the last, and the epilogue
// drops their results.
struct Tile {
    // What `input_row` and `output_row` find its rows by.
    start: u32,
    rows: u32,
    // Within this buffer of the matrix.
    first_n_tile: u32,
    n_tiles: u32,
    // Where the first goes in a row of the output.
    output_n_tile: u32,
}

// A row's first k-block in the input.
fn first_k_block_of(tile: Tile, row: u32) -> u32 { return input_row(tile, min(row, tile.rows - 1)) * op.matrix.k_blocks; }

fn first_quad_of(tile: Tile, n_tile: u32) -> u32 { return 4 * (tile.first_n_tile + min(n_tile, tile.n_tiles - 1)); }

// sum + w · x, column by column, so that every term is a fused multiply-add onto the sum.
fn fma_row(sum: vec4f, w: mat4x4f, x: vec4f) -> vec4f {
    return fma(w[3], vec4f(x.w), fma(w[2], vec4f(x.z), fma(w[1], vec4f(x.y), fma(w[0], vec4f(x.x), sum))));
}

// The same for four rows.
fn fma_tile(acc: mat4x4f, w: mat4x4f, x: mat4x4f) -> mat4x4f {
    return mat4x4f(fma_row(acc[0], w, x[0]), fma_row(acc[1], w, x[1]), fma_row(acc[2], w, x[2]), fma_row(acc[3], w, x[3]));
}

fn add_squares(sum: vec4f, x: mat4x4f) -> vec4f {
    return fma(x[3], x[3], fma(x[2], x[2], fma(x[1], x[1], fma(x[0], x[0], sum))));
}

// acc + scales × (dots − zeros × Σ x), with a component of `input_sums` for each row.
fn add_group(acc: mat4x4f, dots: mat4x4f, input_sums: vec4f, group: Group) -> mat4x4f {
    return mat4x4f(
        fma(group.scales, fma(group.zeros, vec4f(-input_sums.x), dots[0]), acc[0]),
        fma(group.scales, fma(group.zeros, vec4f(-input_sums.y), dots[1]), acc[1]),
        fma(group.scales, fma(group.zeros, vec4f(-input_sums.z), dots[2]), acc[2]),
        fma(group.scales, fma(group.zeros, vec4f(-input_sums.w), dots[3]), acc[3]));
}

fn with_bias(acc: vec4f, first: u32) -> vec4f {
    if op.biased == 0 { return acc; }
    return acc + vec4f(bias[first], bias[first + 1], bias[first + 2], bias[first + 3]);
}

// Zeroes the columns past the width, because the next matmul reads the padding.
fn store_output(row: u32, column: u32, x: vec4f) {
    let at = (row * padded(op.matrix.width) + column) / 4;
    var result = x;
    if op.residual != 0 { result += output[at]; }
    output[at] = select(vec4f(), result, column + vec4u(0, 1, 2, 3) < vec4u(op.matrix.width));
}

// `first` and `second` are the accumulators of an n-tile's quads `half` and `half + 2`: if gated, gates and their ups.
fn epilogue(tile: Tile, tile_row: u32, n_tile: u32, half: u32, first: vec4f, second: vec4f) {
    if tile_row >= tile.rows || n_tile >= tile.n_tiles { return; }
    let row = output_row(tile, tile_row);
    let column = (tile.output_n_tile + n_tile) * select(16u, 8u, op.matrix.gated != 0) + 4 * half;
    if op.matrix.gated != 0 {
        let gate = activation(with_bias(first, column), op.glu);
        store_output(row, column, gate * with_bias(second, op.matrix.width + column));
    } else {
        store_output(row, column, with_bias(first, column));
        store_output(row, column + 8, with_bias(second, column + 8));
    }
}
