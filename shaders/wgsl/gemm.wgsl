// gemm: the matmul for prefill and large batches. Bound by multiply-adds. Weights have the layout of `matrix.wgsl`.
//
// A workgroup owns a tile of 64 rows by four n-tiles (64 outputs). It dequantizes TILE_K inputs at a time into workgroup
// memory, beside the rows' activations. A thread's register tile is two quads by four adjacent rows: 12 loads feed 128
// multiply-adds.

const TILE = 64u;

@group(0) @binding(3) var<storage> input: array<vec4f>;
@group(0) @binding(4) var<storage> gains: array<vec4f>;

// `[input][n-tile's first or second pair of quads][n-tile][quad of the pair]`.
var<workgroup> weight_tile: array<Staged, TILE_K * TILE / 4>;
// `[input / 4][row % 4][row / 4]`: swizzled, so that neither writing nor reading has bank conflicts.
var<workgroup> input_tile: array<Staged, TILE_K * TILE / 4>;
var<workgroup> half_row_squares: array<f32, THREADS>;

// Whether rows are staged with an RMS of 1. The norm needs that, and without a norm it keeps f16 from overflowing.
fn rescales() -> bool { return NORMED || STAGES_F16; }

fn swizzle(row: u32) -> u32 { return row % 4 * 16 + row / 4; }

// What the row at this swizzled place is multiplied by as it is staged.
fn factor_at(place: u32) -> f32 {
    if !rescales() { return 1; }
    let squares = half_row_squares[place] + half_row_squares[TILE + place];
    return norm_factor(squares, op.matrix.inputs, select(1e-30, op.epsilon, NORMED));
}

// Dequantizes four inputs of a quad into the tile.
fn dequant_four(at: u32, levels: mat4x4f, group: Group) {
    let offsets = -group.zeros * group.scales;
    weight_tile[at] = Staged(fma(levels[0], group.scales, offsets));
    weight_tile[at + 16] = Staged(fma(levels[1], group.scales, offsets));
    weight_tile[at + 32] = Staged(fma(levels[2], group.scales, offsets));
    weight_tile[at + 48] = Staged(fma(levels[3], group.scales, offsets));
}

fn stage_weights(tile: Tile, thread: u32, first_input: u32) {
    let column = thread % 16;
    let quad = first_quad_of(tile, column % 8 / 2) + column / 8 * 2 + column % 2;
    let eighth = first_input / 8 + thread / 16;
    var group = Group(vec4f(1), vec4f());
    if IS_QUANTIZED { group = group_of(op.matrix, quad, eighth / 4); }
    let levels = load_eight(op.matrix, quad, eighth / 4, eighth % 4);
    dequant_four(thread / 16 * 128 + column, levels.low, group);
    dequant_four(thread / 16 * 128 + 64 + column, levels.high, group);
}

fn staged_weights(at: u32) -> mat4x4f {
    return mat4x4f(
        vec4f(weight_tile[at]), vec4f(weight_tile[at + 16]), vec4f(weight_tile[at + 32]), vec4f(weight_tile[at + 48]));
}

fn staged_inputs(at: u32) -> mat4x4f {
    return mat4x4f(
        vec4f(input_tile[at]), vec4f(input_tile[at + 16]), vec4f(input_tile[at + 32]), vec4f(input_tile[at + 48]));
}

// Undoes the staging factor, unless it is the norm's own, and runs the epilogue on one of the thread's rows.
fn row_epilogue(tile: Tile, thread: u32, index: u32, first: vec4f, second: vec4f) {
    let row = thread / 8 * 4 + index;
    let factor = select(1 / factor_at(swizzle(row)), 1, NORMED);
    epilogue(tile, row, thread % 8 / 2, thread % 2, first * factor, second * factor);
}

@compute @workgroup_size(THREADS)
fn gemm(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let tile = tile_of(id, TILE, 4u);
    if is_idle(tile) { return; }
    // Two threads stage each row.
    let place = thread % TILE;
    let start = 8 * first_k_block_of(tile, place % 16 * 4 + place / 16);
    let half = thread / TILE;
    if rescales() {
        var squares = vec4f();
        for (var index = 0u; index < op.matrix.k_blocks; index++) {
            let at = start + 4 * (half * op.matrix.k_blocks + index);
            squares = add_squares(squares, mat4x4f(input[at], input[at + 1], input[at + 2], input[at + 3]));
        }
        half_row_squares[thread] = dot(squares, vec4f(1));
        workgroupBarrier();
    }
    let factor = factor_at(place);

    var first = mat4x4f();
    var second = mat4x4f();
    for (var first_input = 0u; first_input < 32 * op.matrix.k_blocks; first_input += TILE_K) {
        if thread < 2 * TILE_K { stage_weights(tile, thread, first_input); }
        for (var index = 0u; index < TILE_K / 8; index++) {
            let four = half * TILE_K / 8 + index;
            var x = input[start + first_input / 4 + four] * factor;
            if NORMED { x *= gains[first_input / 4 + four]; }
            input_tile[TILE * four + place] = Staged(x);
        }
        workgroupBarrier();
        let has_rows = thread / 8 * 4 < tile.rows;
        if has_rows {
            for (var at = 0u; at < TILE_K * TILE / 4; at += TILE) {
                let x = staged_inputs(at + thread / 8);
                first = fma_tile(first, staged_weights(at + thread % 8), x);
                second = fma_tile(second, staged_weights(at + 8 + thread % 8), x);
            }
        }
        workgroupBarrier();
    }
    row_epilogue(tile, thread, 0u, first[0], second[0]);
    row_epilogue(tile, thread, 1u, first[1], second[1]);
    row_epilogue(tile, thread, 2u, first[2], second[2]);
    row_epilogue(tile, thread, 3u, first[3], second[3]);
}
