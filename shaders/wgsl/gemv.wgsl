// gemv: the matmul for decode, one or four rows to a workgroup. Bound by reading the weights, which have the layout of
// `matrix.wgsl`.
//
// A workgroup owns one n-tile, and its threads split K. A thread owns one quad and every 32nd k-block, so each activation
// that it loads serves four outputs, and each weight all rows. Dequant is factored out of the inner loop: scales and zero
// points apply once a k-block, from the sum of its activations, and the norm's factor once at the end. Each `mat4x4f` has
// a column for each row; with one row, the compiler drops the other three.

// `[row][thread]` accumulators, then each thread's sums of squares.
override PARTIAL_SUMS = (ROWS + 1) * THREADS;
var<workgroup> partial_sums: array<vec4f, PARTIAL_SUMS>;

// A thread's sums within one k-block. The squares carry on from one k-block to the next.
struct Sums {
    dots: mat4x4f,
    // These two have a component for each row.
    inputs: vec4f,
    squares: vec4f,
}

fn add_four(sums: ptr<function, Sums>, levels: mat4x4f, starts: vec4u, at: u32) {
    var x = mat4x4f(input[starts.x + at], vec4f(), vec4f(), vec4f());
    if ROWS > 1 { x = mat4x4f(x[0], input[starts.y + at], input[starts.z + at], input[starts.w + at]); }
    if NORMED {
        (*sums).squares += vec4f(dot(x[0], x[0]), dot(x[1], x[1]), dot(x[2], x[2]), dot(x[3], x[3]));
        x = scale_columns(x, gains[at]);
    }
    (*sums).inputs += vec4f(1) * x;
    (*sums).dots += levels * scale_columns(x, unshift_factors());
}

fn scale_columns(x: mat4x4f, factors: vec4f) -> mat4x4f {
    return mat4x4f(x[0] * factors, x[1] * factors, x[2] * factors, x[3] * factors);
}

fn add_eight(sums: ptr<function, Sums>, levels: Eight, starts: vec4u, at: u32) {
    add_four(sums, levels.low, starts, at);
    add_four(sums, levels.high, starts, at + 1);
}

@compute @workgroup_size(THREADS)
fn gemv(lane: Lane, @builtin(workgroup_id) id: vec3u) {
    let thread = thread_of(lane);
    let quad = 4 * id.y + thread % 4;
    let first_row = ROWS * id.x;
    let starts =
        vec4u(row_start(first_row), row_start(first_row + 1), row_start(first_row + 2), row_start(first_row + 3));

    var acc = mat4x4f();
    var squares = vec4f();
    for (var k_block = thread / 4; k_block < op.matrix.k_blocks; k_block += THREADS / 4) {
        var sums = Sums(mat4x4f(), vec4f(), squares);
        add_eight(&sums, load_eight(op.matrix, quad, k_block, 0u), starts, 8 * k_block);
        add_eight(&sums, load_eight(op.matrix, quad, k_block, 1u), starts, 8 * k_block + 2);
        add_eight(&sums, load_eight(op.matrix, quad, k_block, 2u), starts, 8 * k_block + 4);
        add_eight(&sums, load_eight(op.matrix, quad, k_block, 3u), starts, 8 * k_block + 6);
        if is_quantized() {
            let group = group_of(op.matrix, quad, k_block);
            let x = sums.inputs;
            let offsets = mat4x4f(group.zeros * x.x, group.zeros * x.y, group.zeros * x.z, group.zeros * x.w);
            sums.dots = scale_columns(sums.dots - offsets, group.scales);
        }
        acc += sums.dots;
        squares = sums.squares;
    }

    partial_sums[thread] = subgroup_sum(lane, acc[0]);
    if ROWS > 1 {
        partial_sums[THREADS + thread] = subgroup_sum(lane, acc[1]);
        partial_sums[2 * THREADS + thread] = subgroup_sum(lane, acc[2]);
        partial_sums[3 * THREADS + thread] = subgroup_sum(lane, acc[3]);
    }
    if NORMED { partial_sums[ROWS * THREADS + thread] = subgroup_sum(lane, squares); }
    workgroupBarrier();

    // Two threads for each row finish the reduction over K, with two quads each.
    if thread >= 2 * ROWS { return; }
    let row = thread / 2;
    var first = vec4f();
    var second = vec4f();
    var all_squares = 0f;
    for (var other = thread % 2; other < THREADS; other += subgroup_sum_width(lane)) {
        first += partial_sums[row * THREADS + other];
        second += partial_sums[row * THREADS + other + 2];
        if NORMED { all_squares += partial_sums[ROWS * THREADS + other][row]; }
    }
    var factor = 1f;
    if NORMED { factor = norm_factor(all_squares, op.matrix.inputs, op.epsilon); }
    epilogue(first_row + row, id.y, thread % 2, first * factor, second * factor);
}
