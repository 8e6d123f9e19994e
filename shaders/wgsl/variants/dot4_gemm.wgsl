// gemm for quantized weights, in place of `gemm.wgsl`. It multiplies as `dot4.wgsl` says, which is what bounds it.
//
// A workgroup owns a tile of 64 rows by four n-tiles, and a thread two quads of four adjacent rows. Weights go straight to
// registers. Each k-block has its own scale, so the norm's factor can wait for the epilogue.

const ROWS = 64u;

@group(0) @binding(3) var<storage> input: array<mat4x4f>;
@group(0) @binding(4) var<storage> gains: array<mat4x4f>;

// Two threads stage each row.
var<workgroup> half_row_squares: array<f32, THREADS>;

fn row_epilogue(tile: Tile, thread: u32, index: u32, first: vec4f, second: vec4f) {
    let row = thread / 8 * 4 + index;
    var factor = 1f;
    if NORMED { factor = norm_factor(half_row_squares[2 * row] + half_row_squares[2 * row + 1], op.matrix.inputs, op.epsilon); }
    epilogue(tile, row, thread % 8 / 2, thread % 2, first * factor, second * factor);
}

@compute @workgroup_size(THREADS)
fn gemm(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let tile = tile_of(id, ROWS, 4u);
    if is_idle(tile) { return; }
    let quad = first_quad_of(tile, thread % 8 / 2) + thread % 2;
    let rows = thread / 8 * 4 + vec4u(0, 1, 2, 3);
    let has_rows = rows.x < tile.rows;
    let start = first_k_block_of(tile, thread / 2);
    var first = mat4x4f();
    var second = mat4x4f();
    var squares = 0f;
    for (var k_block = 0u; k_block < op.matrix.k_blocks; k_block += STAGED_K_BLOCKS) {
        let staged = min(op.matrix.k_blocks - k_block, STAGED_K_BLOCKS);
        if thread % 2 < staged { squares += stage(thread, start, k_block + thread % 2); }
        workgroupBarrier();
        for (var slot = 0u; slot < select(0, staged, has_rows); slot++) {
            first = add_quad(first, quad, k_block + slot, rows * STAGED_K_BLOCKS + slot);
            second = add_quad(second, quad + 2, k_block + slot, rows * STAGED_K_BLOCKS + slot);
        }
        workgroupBarrier();
    }
    if NORMED {
        half_row_squares[thread] = squares;
        workgroupBarrier();
    }
    row_epilogue(tile, thread, 0u, first[0], second[0]);
    row_epilogue(tile, thread, 1u, first[1], second[1]);
    row_epilogue(tile, thread, 2u, first[2], second[2]);
    row_epilogue(tile, thread, 3u, first[3], second[3]);
}
