// Products of many rows, bound by multiplying.
//
// A workgroup owns 64 rows of four strips. It dequantizes DEPTH inputs at a time into workgroup memory, beside the rows'
// activations. A thread owns two quads of four adjacent rows: 12 loads feed 128 multiply-adds.

const TILE = 64u;

// `[input][strip's first or second pair of quads][strip][quad of the pair]`.
var<workgroup> weight_tile: array<Staged, DEPTH * TILE / 4>;
// `[input / 4][row % 4][row / 4]`, so that neither writing nor reading meets a bank twice.
var<workgroup> input_tile: array<Staged, DEPTH * TILE / 4>;
var<workgroup> half_row_squares: array<f32, THREADS>;

// Rows are staged with a root mean square of 1: for the norm, and without one so that f16 cannot overflow.
fn rescales() -> bool { return NORMED || STAGES_F16; }

fn place_in_tile(row: u32) -> u32 { return row % 4 * 16 + row / 4; }

fn factor_at(place: u32) -> f32 {
    if !rescales() { return 1; }
    let squares = half_row_squares[place] + half_row_squares[TILE + place];
    return norm_factor(squares, op.matrix.inputs, select(1e-30, op.epsilon, NORMED));
}

fn stage_four(at: u32, levels: mat4x4f, group: Group) {
    let offsets = -group.zeros * group.scales;
    let down = unshifts();
    weight_tile[at] = Staged(fma(levels[0], group.scales * down.x, offsets));
    weight_tile[at + 16] = Staged(fma(levels[1], group.scales * down.y, offsets));
    weight_tile[at + 32] = Staged(fma(levels[2], group.scales * down.z, offsets));
    weight_tile[at + 48] = Staged(fma(levels[3], group.scales * down.w, offsets));
}

fn stage_weights(thread: u32, first_n_tile: u32, first_input: u32) {
    let column = thread % 16;
    let quad = 4 * min(first_n_tile + column % 8 / 2, op.matrix.n_tiles - 1) + column / 8 * 2 + column % 2;
    let eighth = first_input / 8 + thread / 16;
    var group = Group(vec4f(1), vec4f());
    if is_quantized() { group = group_of(op.matrix, quad, eighth / 4); }
    let levels = eight(op.matrix, quad, eighth / 4, eighth % 4);
    stage_four(thread / 16 * 128 + column, levels.low, group);
    stage_four(thread / 16 * 128 + 64 + column, levels.high, group);
}

fn staged_weights(at: u32) -> mat4x4f {
    return mat4x4f(vec4f(weight_tile[at]), vec4f(weight_tile[at + 16]), vec4f(weight_tile[at + 32]), vec4f(weight_tile[at + 48]));
}

fn staged_inputs(at: u32) -> mat4x4f {
    return mat4x4f(vec4f(input_tile[at]), vec4f(input_tile[at + 16]), vec4f(input_tile[at + 32]), vec4f(input_tile[at + 48]));
}

// Column by column, so that every term is a fused multiply-add onto the sum.
fn onto(sum: vec4f, w: mat4x4f, x: vec4f) -> vec4f {
    return fma(w[3], vec4f(x.w), fma(w[2], vec4f(x.z), fma(w[1], vec4f(x.y), fma(w[0], vec4f(x.x), sum))));
}

fn add_product(sums: mat4x4f, w: mat4x4f, x: mat4x4f) -> mat4x4f {
    return mat4x4f(onto(sums[0], w, x[0]), onto(sums[1], w, x[1]), onto(sums[2], w, x[2]), onto(sums[3], w, x[3]));
}

fn finish_row(id: vec3u, thread: u32, index: u32, first: vec4f, second: vec4f) {
    let row = thread / 8 * 4 + index;
    let factor = select(1 / factor_at(place_in_tile(row)), 1, NORMED);
    finish(TILE * id.x + row, 4 * id.y + thread % 8 / 2, thread % 2, first * factor, second * factor);
}

@compute @workgroup_size(THREADS)
fn gemm(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    // Two threads stage each row.
    let place = thread % TILE;
    let start = row_start(TILE * id.x + place % 16 * 4 + place / 16);
    let half = thread / TILE;
    if rescales() {
        var squares = vec4f();
        for (var at = half * 4 * op.matrix.k_blocks; at < (half + 1) * 4 * op.matrix.k_blocks; at++) {
            squares = fma(input[start + at], input[start + at], squares);
        }
        half_row_squares[thread] = dot(squares, vec4f(1));
        workgroupBarrier();
    }
    let factor = factor_at(place);

    var first = mat4x4f();
    var second = mat4x4f();
    for (var first_input = 0u; first_input < 32 * op.matrix.k_blocks; first_input += DEPTH) {
        if thread < 2 * DEPTH { stage_weights(thread, 4 * id.y, first_input); }
        for (var index = 0u; index < DEPTH / 8; index++) {
            let four = half * DEPTH / 8 + index;
            var x = input[start + first_input / 4 + four] * factor;
            if NORMED { x *= gains[first_input / 4 + four]; }
            input_tile[TILE * four + place] = Staged(x);
        }
        workgroupBarrier();
        if TILE * id.x + thread / 8 * 4 < height() {
            for (var at = 0u; at < DEPTH * TILE / 4; at += TILE) {
                let x = staged_inputs(at + thread / 8);
                first = add_product(first, staged_weights(at + thread % 8), x);
                second = add_product(second, staged_weights(at + 8 + thread % 8), x);
            }
        }
        workgroupBarrier();
    }
    finish_row(id, thread, 0u, first[0], second[0]);
    finish_row(id, thread, 1u, first[1], second[1]);
    finish_row(id, thread, 2u, first[2], second[2]);
    finish_row(id, thread, 3u, first[3], second[3]);
}
