// `gemv` multiplies in f32, and each thread loads its own activations.

// One k-block's sums. `inputs` has a component for each row.
struct Dots { first: mat4x4f, second: mat4x4f, inputs: vec4f }

// Eight activations of one row, with the gains. `start` is the row's first sixteen.
fn gained(start: u32, k_block: u32, eighth: u32) -> mat2x4f {
    let at = 2 * k_block + eighth / 2;
    let low = eighth % 2 * 2;
    let x = mat2x4f(input[start + at][low], input[start + at][low + 1]);
    if NORMED { return mat2x4f(x[0] * gains[at][low], x[1] * gains[at][low + 1]); }
    return x;
}

// One row of int4 has no instruction to spare, so the second level of each four is not shifted. Where it lies, its offset
// is 64, and the sums start from what cancels the excess.
const SKIPS_A_SHIFT = ROWS == 1 && BITS == 4;
const UNSHIFTED_EXCESS = 64 - f32(LEVEL_OFFSET);

fn load_operand(quad: u32, k_block: u32, eighth: u32) -> Eight {
    var eight = load_eight(op.matrix, quad, k_block, eighth);
    if SKIPS_A_SHIFT {
        let words = load_plane(op.matrix, quad, eighth, k_block);
        let unshifted = unpack_pairs((words & vec4u(0x00F000F0)) | vec4u(0x54005400));
        eight.low[1] = unshifted[0];
        eight.high[1] = unshifted[1];
    }
    return eight;
}

fn add_eight(dots: Dots, quad: u32, k_block: u32, eighth: u32, starts: vec4u) -> Dots {
    let a = gained(starts.x, k_block, eighth);
    let b = gained(starts.y, k_block, eighth);
    let c = gained(starts.z, k_block, eighth);
    let d = gained(starts.w, k_block, eighth);
    let low = mat4x4f(a[0], b[0], c[0], d[0]);
    let high = mat4x4f(a[1], b[1], c[1], d[1]);
    let first = load_operand(quad, k_block, eighth);
    let second = load_operand(quad + 2, k_block, eighth);
    return Dots(
        fma_tile(fma_tile(dots.first, first.low, low), first.high, high),
        fma_tile(fma_tile(dots.second, second.low, low), second.high, high),
        dots.inputs + vec4f(1) * (low + high));
}

fn one_row_dots(quad: u32, k_block: u32, starts: vec4u) -> Dots {
    let x = gained(starts.x, k_block, 0u) + gained(starts.x, k_block, 1u)
        + (gained(starts.x, k_block, 2u) + gained(starts.x, k_block, 3u));
    let sums_by_place = x[0] + x[1];
    var dots = Dots();
    if SKIPS_A_SHIFT {
        dots.first[0] = vec4f(-UNSHIFTED_EXCESS * sums_by_place[1]);
        dots.second = dots.first;
    }
    dots = add_eight(dots, quad, k_block, 0u, starts);
    dots = add_eight(dots, quad, k_block, 1u, starts);
    dots = add_eight(dots, quad, k_block, 2u, starts);
    dots = add_eight(dots, quad, k_block, 3u, starts);
    return Dots(dots.first, dots.second, vec4f(dot(sums_by_place, vec4f(1))));
}

fn k_block_dots(quad: u32, k_block: u32, starts: vec4u) -> Dots {
    if ROWS == 1 { return one_row_dots(quad, k_block, starts); }
    var dots = Dots();
    // Unrolled, four rows would hold 128 activations in registers. So the compiler is not shown that the bound is 4.
    for (var eighth = 0u; eighth < min(4, 4 * op.matrix.k_blocks); eighth++) {
        dots = add_eight(dots, quad, k_block, eighth, starts);
    }
    return dots;
}

fn squares_at(at: u32) -> f32 { return dot(add_squares(vec4f(), input[at]), vec4f(1)); }

// The thread's sums for `quad` and the quad two further on.
fn accumulate(tile: Tile, thread: u32, quad: u32) -> Sums {
    let starts = 2 * vec4u(first_k_block_of(tile, 0u), first_k_block_of(tile, 1u),
        first_k_block_of(tile, 2u), first_k_block_of(tile, 3u));
    var sums = Sums();
    for (var k_block = thread / ACROSS; k_block < op.matrix.k_blocks; k_block += K_LANES) {
        let dots = k_block_dots(quad, k_block, starts);
        if IS_QUANTIZED {
            sums.first = add_group(sums.first, dots.first, dots.inputs, group_of(op.matrix, quad, k_block));
            sums.second = add_group(sums.second, dots.second, dots.inputs, group_of(op.matrix, quad + 2, k_block));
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
