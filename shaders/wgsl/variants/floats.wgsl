// `gemv` multiplies in f32, and each thread loads its own activations.

// One k-block's sums.
struct Dots { first: mat4x4f, second: mat4x4f, inputs: mat4x4f }

fn gained(start: u32, at: u32) -> mat4x4f {
    if NORMED { return multiply_columns(input[start + at], gains[at]); }
    return input[start + at];
}

fn add_eight(dots: Dots, quad: u32, k_block: u32, eighth: u32, low: mat4x4f, high: mat4x4f) -> Dots {
    let first = load_eight(op.matrix, quad, k_block, eighth);
    let second = load_eight(op.matrix, quad + 2, k_block, eighth);
    return Dots(
        fma_tile(fma_tile(dots.first, first.low, low), first.high, high),
        fma_tile(fma_tile(dots.second, second.low, low), second.high, high),
        dots.inputs + low + high);
}

// `part` is 0 or 1, for the k-block's first or last sixteen inputs.
fn add_sixteen(dots: Dots, quad: u32, k_block: u32, part: u32, starts: vec4u) -> Dots {
    let at = 2 * k_block + part;
    let a = gained(starts.x, at);
    let b = gained(starts.y, at);
    let c = gained(starts.z, at);
    let d = gained(starts.w, at);
    let halfway =
        add_eight(dots, quad, k_block, 2 * part, mat4x4f(a[0], b[0], c[0], d[0]), mat4x4f(a[1], b[1], c[1], d[1]));
    return add_eight(halfway, quad, k_block, 2 * part + 1, mat4x4f(a[2], b[2], c[2], d[2]), mat4x4f(a[3], b[3], c[3], d[3]));
}

fn k_block_dots(quad: u32, k_block: u32, starts: vec4u) -> Dots {
    if ROWS == 1 { return add_sixteen(add_sixteen(Dots(), quad, k_block, 0u, starts), quad, k_block, 1u, starts); }
    // Four rows of a whole k-block would take 128 registers. No compiler unrolls a loop whose length it cannot see.
    var dots = Dots();
    for (var part = 0u; part < min(2, 2 * op.matrix.k_blocks); part++) { dots = add_sixteen(dots, quad, k_block, part, starts); }
    return dots;
}

fn squares_at(at: u32) -> f32 { return dot(add_squares(vec4f(), input[at]), vec4f(1)); }

// The thread's sums for `quad` and the quad two further on.
fn accumulate(thread: u32, quad: u32, first_row: u32) -> Sums {
    let starts = 2 * vec4u(first_k_block_of(first_row), first_k_block_of(first_row + 1),
        first_k_block_of(first_row + 2), first_k_block_of(first_row + 3));
    var sums = Sums();
    for (var k_block = thread / ACROSS; k_block < op.matrix.k_blocks; k_block += K_LANES) {
        let dots = k_block_dots(quad, k_block, starts);
        if IS_QUANTIZED {
            let input_sums = vec4f(1) * dots.inputs;
            sums.first = add_group(sums.first, dots.first, input_sums, group_of(op.matrix, quad, k_block));
            sums.second = add_group(sums.second, dots.second, input_sums, group_of(op.matrix, quad + 2, k_block));
        } else {
            sums.first += dots.first;
            sums.second += dots.second;
        }
    }
    // In a loop of their own, so that the threads which share a k-block do not each square it.
    if NORMED {
        for (var at = thread; at < 2 * op.matrix.k_blocks; at += THREADS) {
            sums.squares.x += squares_at(starts.x + at);
            if ROWS > 1 {
                sums.squares += vec4f(0, squares_at(starts.y + at), squares_at(starts.z + at), squares_at(starts.w + at));
            }
        }
    }
    return sums;
}
