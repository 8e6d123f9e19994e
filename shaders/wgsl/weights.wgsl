// Loads weights from the layout of `matrix.wgsl`, eight inputs at a time. `eighth` numbers the eights of a k-block, 0 to 3.

@group(0) @binding(2) var<storage> weights: array<vec4u>;

fn widen(low: u32, high: u32) -> vec4f {
    if BF16 { return bitcast<vec4f>(vec4u(low << 16, low & 0xFFFF0000, high << 16, high & 0xFFFF0000)); }
    return vec4f(unpack2x16float(low), unpack2x16float(high));
}

// Eight weights of one dense output.
fn dense_eight(matrix: Matrix, slot: u32, k_block: u32, eighth: u32) -> mat2x4f {
    let plane = BITS / 4 * eighth + slot % 4;
    let first = weights[vector_at(matrix, slot / 4, plane, k_block)];
    if BITS == 16 { return mat2x4f(widen(first.x, first.y), widen(first.z, first.w)); }
    return mat2x4f(bitcast<vec4f>(first), bitcast<vec4f>(weights[vector_at(matrix, slot / 4, plane + 4, k_block)]));
}

// Dequant masks levels where they lie in their word, which saves a shift for each. These factors stand for the shifts.
fn unshift_factors() -> vec4f {
    if BITS == 4 { return 1 / vec4f(1, 0x10, 0x100, 0x1000); }
    if BITS == 8 { return 1 / vec4f(1, 0x100, 1, 0x100); }
    return vec4f(1);
}

fn masked(words: vec4u, mask: u32) -> vec4f { return vec4f(vec4i(words & vec4u(mask))); }

fn nibbles(words: vec4u) -> mat4x4f {
    return mat4x4f(masked(words, 0xFu), masked(words, 0xF0u), masked(words, 0xF00u), masked(words, 0xF000u));
}

fn bytes(words: vec4u) -> mat4x4f {
    let high = words >> vec4u(16);
    return mat4x4f(masked(words, 0xFFu), masked(words, 0xFF00u), masked(high, 0xFFu), masked(high, 0xFF00u));
}

// A quad's weights or shifted levels, with a column for each input.
struct Eight { low: mat4x4f, high: mat4x4f }

fn load_eight(matrix: Matrix, quad: u32, k_block: u32, eighth: u32) -> Eight {
    if is_quantized() {
        let words = weights[vector_at(matrix, quad, BITS / 4 * eighth, k_block)];
        if BITS == 4 { return Eight(nibbles(words), nibbles(words >> vec4u(16))); }
        return Eight(bytes(words), bytes(weights[vector_at(matrix, quad, 2 * eighth + 1, k_block)]));
    }
    let a = dense_eight(matrix, 4 * quad, k_block, eighth);
    let b = dense_eight(matrix, 4 * quad + 1, k_block, eighth);
    let c = dense_eight(matrix, 4 * quad + 2, k_block, eighth);
    let d = dense_eight(matrix, 4 * quad + 3, k_block, eighth);
    return Eight(transpose(mat4x4f(a[0], b[0], c[0], d[0])), transpose(mat4x4f(a[1], b[1], c[1], d[1])));
}

struct Group { scales: vec4f, zeros: vec4f }

fn group_of(matrix: Matrix, quad: u32, k_block: u32) -> Group {
    let words = weights[vector_at(matrix, quad, BITS, k_block / matrix.group_k_blocks)];
    let pairs = transpose(mat4x2f(
        unpack2x16float(words.x), unpack2x16float(words.y), unpack2x16float(words.z), unpack2x16float(words.w)));
    return Group(pairs[0], pairs[1]);
}
