// What both matmuls share when they round activations to int8, with a scale for each k-block, and multiply four at a time
// with `dot4I8Packed`. Each thread rounds one k-block of one row into workgroup memory, for all to share. Only for
// quantized weights.

const STAGED_K_BLOCKS = THREADS / ROWS;
// What a level as `dot4I8Packed` reads it lacks of that level plus LEVEL_OFFSET. A byte is made signed by taking off 128.
const MISSING_OFFSET = f32(LEVEL_OFFSET + BITS / 8 * 128);

// Both are `[row][k-block]`. The levels come as the k-block's first sixteen for all threads, and then its last sixteen.
var<workgroup> staged_levels: array<vec4u, 2 * THREADS>;
// The scale, and the sum of the rounded activations.
var<workgroup> staged_scales: array<vec2f, THREADS>;

// An f32 between 2²³ and 2²⁴ is a whole number, whose low byte is the low byte of its bits. The 128 keeps each byte
// from borrowing from the next.
fn to_bytes(x: vec4f, inverse_scale: f32) -> u32 {
    let bits = bitcast<vec4u>(fma(x, vec4f(inverse_scale), vec4f(0x800080)));
    return (bits.x + (bits.y << 8) + (bits.z << 16) + (bits.w << 24) - 0x4B000000) ^ 0x80808080;
}

// In the order of the weights' bytes: masking a word of int4 gives its even inputs, or its odd ones.
fn to_levels(x: mat4x4f, inverse_scale: f32) -> vec4u {
    var y = x;
    if BITS == 4 {
        y = mat4x4f(vec4f(x[0].xz, x[1].xz), vec4f(x[0].yw, x[1].yw), vec4f(x[2].xz, x[3].xz), vec4f(x[2].yw, x[3].yw));
    }
    return vec4u(to_bytes(y[0], inverse_scale), to_bytes(y[1], inverse_scale),
        to_bytes(y[2], inverse_scale), to_bytes(y[3], inverse_scale));
}

fn multiply_columns(x: mat4x4f, y: mat4x4f) -> mat4x4f { return mat4x4f(x[0] * y[0], x[1] * y[1], x[2] * y[2], x[3] * y[3]); }

// As bits, which order as the magnitudes do, with a NaN on top.
fn peak_bits(x: mat4x4f) -> vec4u {
    let mask = vec4u(0x7FFFFFFF);
    return max(max(bitcast<vec4u>(x[0]) & mask, bitcast<vec4u>(x[1]) & mask),
        max(bitcast<vec4u>(x[2]) & mask, bitcast<vec4u>(x[3]) & mask));
}

fn level_sum(levels: vec4u) -> i32 {
    let ones = 0x01010101u;
    return dot4I8Packed(levels.x, ones) + dot4I8Packed(levels.y, ones) + dot4I8Packed(levels.z, ones) + dot4I8Packed(levels.w, ones);
}

// Returns the k-block's sum of squares. `start` is the row's first k-block.
fn stage(thread: u32, start: u32, k_block: u32) -> f32 {
    var low = input[2 * (start + k_block)];
    var high = input[2 * (start + k_block) + 1];
    let squares = dot(add_squares(add_squares(vec4f(), low), high), vec4f(1));
    if NORMED {
        low = multiply_columns(low, gains[2 * k_block]);
        high = multiply_columns(high, gains[2 * k_block + 1]);
    }
    let peaks = max(peak_bits(low), peak_bits(high));
    let scale = bitcast<f32>(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w))) * (1f / 127);
    let inverse_scale = 1 / max(scale, 1e-30);
    let low_levels = to_levels(low, inverse_scale);
    let high_levels = to_levels(high, inverse_scale);
    staged_levels[thread] = low_levels;
    staged_levels[THREADS + thread] = high_levels;
    staged_scales[thread] = vec2f(scale, scale * f32(level_sum(low_levels) + level_sum(high_levels)));
    return squares;
}

// A quad's levels for sixteen inputs, as signed bytes: a vector for each four.
alias Bytes = array<vec4u, 4>;

fn load_bytes(quad: u32, k_block: u32, part: u32) -> Bytes {
    let first_plane = BITS / 2 * part;
    let a = load_plane(op.matrix, quad, first_plane, k_block);
    let b = load_plane(op.matrix, quad, first_plane + 1, k_block);
    if BITS == 4 {
        let mask = vec4u(0x0F0F0F0F);
        return Bytes(a & mask, (a >> vec4u(4)) & mask, b & mask, (b >> vec4u(4)) & mask);
    }
    let c = load_plane(op.matrix, quad, first_plane + 2, k_block);
    let d = load_plane(op.matrix, quad, first_plane + 3, k_block);
    let sign = vec4u(0x80808080);
    return Bytes(a ^ sign, b ^ sign, c ^ sign, d ^ sign);
}

fn dot_quad(w: vec4u, x: u32) -> vec4i {
    return vec4i(dot4I8Packed(w.x, x), dot4I8Packed(w.y, x), dot4I8Packed(w.z, x), dot4I8Packed(w.w, x));
}

fn add_sixteen(sum: vec4i, w: Bytes, x: vec4u) -> vec4i {
    return sum + dot_quad(w[0], x.x) + dot_quad(w[1], x.y) + dot_quad(w[2], x.z) + dot_quad(w[3], x.w);
}

fn row_dots(low: Bytes, high: Bytes, slot: u32) -> vec4f {
    let dots = add_sixteen(add_sixteen(vec4i(), low, staged_levels[slot]), high, staged_levels[THREADS + slot]);
    return vec4f(dots) * staged_scales[slot].x;
}

// `slots` is where each row has the k-block.
fn add_quad(acc: mat4x4f, quad: u32, k_block: u32, slots: vec4u) -> mat4x4f {
    let low = load_bytes(quad, k_block, 0u);
    let high = load_bytes(quad, k_block, 1u);
    let dots = mat4x4f(row_dots(low, high, slots.x), row_dots(low, high, slots.y),
        row_dots(low, high, slots.z), row_dots(low, high, slots.w));
    let input_sums =
        vec4f(staged_scales[slots.x].y, staged_scales[slots.y].y, staged_scales[slots.z].y, staged_scales[slots.w].y);
    let group = group_of(op.matrix, quad, k_block);
    return add_group(acc, dots, input_sums, Group(group.scales, group.zeros - MISSING_OFFSET));
}
