// gemv: the matmul for decode, and for prompts too short to fill a GPU with `gemm`'s tiles. With one row it is bound by
// reading the weights, which have the layout of `matrix.wgsl`.
//
// A workgroup owns two n-tiles of ROWS rows, which the host defines as 1 or 4, and its threads split K. A thread owns
// two quads and every 32nd k-block, so each activation serves eight outputs, and each weight all rows. Dequant is factored
// out: scales and zero points apply once a k-block, from the sum of its activations, and the norm's factor once at the
// end. `accumulate` is in `variants/`.
//
// A `mat4x4f` of sums has a column for each row. With one row, the compiler drops the other three.

// Threads that share a k-block.
const ACROSS = 4u;
const K_LANES = THREADS / ACROSS;

// Sixteen numbers to a load, so that a browser checks few indices.
@group(0) @binding(3) var<storage> input: array<mat4x4f>;
@group(0) @binding(4) var<storage> gains: array<mat4x4f>;

// A thread's share. `squares` has a component for each row, and all threads' add up to the rows' sums of squares.
struct Sums { first: mat4x4f, second: mat4x4f, squares: vec4f }

// `[column][thread]`.
var<workgroup> partial_sums: array<vec4f, 4 * THREADS>;

// Sums up to four columns over the threads that have the same quads. Thread ACROSS × c + a gets column c of threads a.
fn sum_over_k(lane: Lane, x: mat4x4f, columns: u32) -> vec4f {
    let thread = thread_of(lane);
    partial_sums[thread] = subgroup_sum(lane, x[0]);
    if columns > 1 { partial_sums[THREADS + thread] = subgroup_sum(lane, x[1]); }
    if columns > 2 { partial_sums[2 * THREADS + thread] = subgroup_sum(lane, x[2]); }
    if columns > 3 { partial_sums[3 * THREADS + thread] = subgroup_sum(lane, x[3]); }
    workgroupBarrier();
    var sum = vec4f();
    if thread < ACROSS * columns {
        for (var other = thread % ACROSS; other < THREADS; other += subgroup_sum_width(lane)) {
            sum += partial_sums[thread / ACROSS * THREADS + other];
        }
    }
    return sum;
}

// Hands what `sum_over_k` returns to the threads that run the epilogue.
var<workgroup> totals: array<vec4f, 3 * ACROSS>;

@compute @workgroup_size(THREADS)
fn gemv(lane: Lane, @builtin(workgroup_id) id: vec3u) {
    let tile = tile_of(id, ROWS, 2u);
    if is_idle(tile) { return; }
    let thread = thread_of(lane);
    let n_tile = thread % ACROSS / 2;
    let half = thread % 2;
    let sums = accumulate(tile, thread, first_quad_of(tile, n_tile) + half);

    var first: vec4f;
    var second: vec4f;
    var squares_at = 0u;
    if ROWS == 1 {
        let sum = sum_over_k(lane, mat4x4f(sums.first[0], sums.second[0], sums.squares, vec4f()), 2 + u32(NORMED));
        if thread < 3 * ACROSS { totals[thread] = sum; }
        workgroupBarrier();
        first = sum;
        second = totals[ACROSS + thread % ACROSS];
        squares_at = 2 * ACROSS;
    } else {
        first = sum_over_k(lane, sums.first, 4u);
        workgroupBarrier();
        second = sum_over_k(lane, sums.second, 4u);
        if NORMED {
            workgroupBarrier();
            let sum = sum_over_k(lane, mat4x4f(sums.squares, vec4f(), vec4f(), vec4f()), 1u);
            if thread < ACROSS { totals[thread] = sum; }
            workgroupBarrier();
        }
    }

    if thread >= ACROSS * ROWS { return; }
    let row = thread / ACROSS;
    var factor = 1f;
    if NORMED {
        let squares = totals[squares_at] + totals[squares_at + 1] + totals[squares_at + 2] + totals[squares_at + 3];
        factor = norm_factor(squares[row], op.matrix.inputs, op.epsilon);
    }
    epilogue(tile, row, n_tile, half, first * factor, second * factor);
}
