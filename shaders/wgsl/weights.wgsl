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

// A level is set into the mantissa of an f16 LEVEL_OFFSET, two at a time. That needs no conversion from an integer, which
// is slow on many GPUs, and several of them widen an f16 for free. Levels take the mantissa's top bits, which gives the
// smallest offset: a sum's rounding error grows with it.
fn offset_levels(words: vec4u) -> mat2x4f {
    var halves = (words & vec4u(0x03C003C0)) | vec4u(0x4C004C00);
    if BITS == 8 { halves = (words & vec4u(0x03FC03FC)) | vec4u(0x5C005C00); }
    return unpack_pairs(halves);
}

// The low halves, and the high ones.
fn unpack_pairs(words: vec4u) -> mat2x4f {
    return transpose(mat4x2f(
        unpack2x16float(words.x), unpack2x16float(words.y), unpack2x16float(words.z), unpack2x16float(words.w)));
}

// A quad's weights, or its levels plus LEVEL_OFFSET, with a column for each input.
struct Eight { low: mat4x4f, high: mat4x4f }

fn nibbles(words: vec4u) -> Eight {
    let a = offset_levels(words << vec4u(6));
    let b = offset_levels(words << vec4u(2));
    let c = offset_levels(words >> vec4u(2));
    let d = offset_levels(words >> vec4u(6));
    return Eight(mat4x4f(a[0], b[0], c[0], d[0]), mat4x4f(a[1], b[1], c[1], d[1]));
}

fn bytes(words: vec4u) -> mat4x4f {
    let even = offset_levels(words << vec4u(2));
    let odd = offset_levels(words >> vec4u(6));
    return mat4x4f(even[0], odd[0], even[1], odd[1]);
}

fn load_plane(matrix: Matrix, quad: u32, plane: u32, k_block: u32) -> vec4u {
    return weights[vector_at(matrix, quad, plane, k_block)];
}

fn load_eight(matrix: Matrix, quad: u32, k_block: u32, eighth: u32) -> Eight {
    if IS_QUANTIZED {
        let words = load_plane(matrix, quad, BITS / 4 * eighth, k_block);
        if BITS == 4 { return nibbles(words); }
        return Eight(bytes(words), bytes(load_plane(matrix, quad, 2 * eighth + 1, k_block)));
    }
    let a = dense_eight(matrix, 4 * quad, k_block, eighth);
    let b = dense_eight(matrix, 4 * quad + 1, k_block, eighth);
    let c = dense_eight(matrix, 4 * quad + 2, k_block, eighth);
    let d = dense_eight(matrix, 4 * quad + 3, k_block, eighth);
    return Eight(transpose(mat4x4f(a[0], b[0], c[0], d[0])), transpose(mat4x4f(a[1], b[1], c[1], d[1])));
}

// Zero points include LEVEL_OFFSET.
struct Group { scales: vec4f, zeros: vec4f }

fn group_of(matrix: Matrix, quad: u32, k_block: u32) -> Group {
    let pairs = unpack_pairs(load_plane(matrix, quad, BITS, k_block / GROUP_K_BLOCKS));
    return Group(pairs[0], pairs[1]);
}
