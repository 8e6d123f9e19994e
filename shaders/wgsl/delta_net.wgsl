// What `delta_recurrent.wgsl` and `delta_chunked.wgsl` share: the slots, the convolution, the gates and the gated norm.
//
// A quad is four adjacent numbers. A value head's quads are those of its query, its key and its value, in that order. A
// slot holds for each value head its matrix as `[key][value quad]`, and then the convolution's past as `[3][quad]`. Heads
// that share a key each keep their own copy of its past, so no workgroup reads what another writes in place.
//
// The host defines KEY_HEADS, VALUE_HEADS, KEY_DIM and VALUE_DIM.

const KEY_QUADS = KEY_DIM / 4;
const VALUE_QUADS = VALUE_DIM / 4;
const FIRST_VALUE_QUAD = 2 * KEY_QUADS;
const HEAD_QUADS = FIRST_VALUE_QUAD + VALUE_QUADS;
const MATRIX_QUADS = KEY_DIM * VALUE_QUADS;
const OUTPUT_QUADS = VALUE_HEADS * VALUE_QUADS;
const CHANNEL_QUADS = KEY_HEADS * FIRST_VALUE_QUAD + OUTPUT_QUADS;
const INPUT_QUADS = CHANNEL_QUADS + OUTPUT_QUADS;
const UNIT_EPSILON = 1e-6f;
const SILU = vec2f(1, 0);

@group(0) @binding(0) var<uniform> epsilon: f32;
// Uniform, because a kernel may have only eight storage buffers.
@group(0) @binding(2) var<uniform> a_log: array<vec4f, (VALUE_HEADS + 3) / 4>;
@group(0) @binding(3) var<uniform> dt_bias: array<vec4f, (VALUE_HEADS + 3) / 4>;
@group(0) @binding(4) var<storage> qkvz: array<vec4f>;
@group(0) @binding(5) var<storage> gates: array<f32>;
// A column of taps for each channel of a quad.
@group(0) @binding(6) var<storage> convolution: array<mat4x4f>;
@group(0) @binding(7) var<storage> gains: array<vec4f>;
@group(0) @binding(8) var<storage, read_write> slots: array<vec4f>;
@group(0) @binding(9) var<storage, read_write> output: array<vec4f>;

struct Span { first_row: u32, end_row: u32 }

fn span_of(table: u32, index: u32) -> Span {
    let first_row = word(table + 2 * index);
    return Span(first_row, first_row + word(table + 2 * index + 1));
}

fn state_at(slot: u32, head: u32) -> u32 { return (slot * VALUE_HEADS + head) * (MATRIX_QUADS + 3 * HEAD_QUADS); }

// A block of the matrix has a column for each key of a quad, so `block * k` is its share of Sᵀk.
fn load_block(slot: u32, head: u32, key_quad: u32, value_quad: u32) -> mat4x4f {
    if slot == NONE { return mat4x4f(); }
    let at = state_at(slot, head) + key_quad * VALUE_DIM + value_quad;
    return mat4x4f(slots[at], slots[at + VALUE_QUADS], slots[at + 2 * VALUE_QUADS], slots[at + 3 * VALUE_QUADS]);
}

fn store_block(slot: u32, head: u32, key_quad: u32, value_quad: u32, block: mat4x4f) {
    let at = state_at(slot, head) + key_quad * VALUE_DIM + value_quad;
    slots[at] = block[0];
    slots[at + VALUE_QUADS] = block[1];
    slots[at + 2 * VALUE_QUADS] = block[2];
    slots[at + 3 * VALUE_QUADS] = block[3];
}

// The oldest input comes first.
fn load_past(slot: u32, head: u32, quad: u32) -> mat3x4f {
    if slot == NONE { return mat3x4f(); }
    let at = state_at(slot, head) + MATRIX_QUADS + quad;
    return mat3x4f(slots[at], slots[at + HEAD_QUADS], slots[at + 2 * HEAD_QUADS]);
}

fn store_past(slot: u32, head: u32, quad: u32, past: mat3x4f) {
    let at = state_at(slot, head) + MATRIX_QUADS + quad;
    slots[at] = past[0];
    slots[at + HEAD_QUADS] = past[1];
    slots[at + 2 * HEAD_QUADS] = past[2];
}

// Where a row of `qkvz` has one of a head's quads.
fn channel_of(head: u32, quad: u32) -> u32 {
    if quad >= FIRST_VALUE_QUAD { return (KEY_HEADS - 1) * FIRST_VALUE_QUAD + head * VALUE_QUADS + quad; }
    return (quad / KEY_QUADS * KEY_HEADS + head / (VALUE_HEADS / KEY_HEADS)) * KEY_QUADS + quad % KEY_QUADS;
}

fn shifted(past: mat3x4f, row: u32, channel: u32) -> mat3x4f {
    return mat3x4f(past[1], past[2], qkvz[row * INPUT_QUADS + channel]);
}

fn convolve(past: mat3x4f, row: u32, channel: u32) -> vec4f {
    let taps = transpose(convolution[channel]);
    let current = qkvz[row * INPUT_QUADS + channel];
    return activation(taps[0] * past[0] + taps[1] * past[1] + taps[2] * past[2] + taps[3] * current, SILU);
}

// What gives a key unit length, and what does so for a query and scales it.
fn unit_factors(key_squares: f32, query_squares: f32) -> vec2f {
    return vec2f(norm_factor(key_squares, 1u, UNIT_EPSILON), norm_factor(query_squares, 1u, UNIT_EPSILON) / sqrt(f32(KEY_DIM)));
}

// A GPU's `log` is coarse near 1, and a state would gather that error token by token. So ln(1 + e) is 2 atanh(e / (2 + e)).
fn softplus(x: f32) -> f32 {
    let e = exp(-min(abs(x), 80));
    let s = e / (2 + e);
    let t = s * s;
    return max(x, 0) + 2 * s * (1 + t * (1f / 3 + t * (1f / 5 + t * (1f / 7 + t * (1f / 9 + t * (1f / 11 + t / 13))))));
}

struct Gates { alpha: f32, beta: f32 }

fn gates_of(row: u32, head: u32) -> Gates {
    let at = row * padded(2 * VALUE_HEADS) + head;
    let a = gates[at + VALUE_HEADS] + dt_bias[head / 4][head % 4];
    let alpha = exp(-min(exp(a_log[head / 4][head % 4]) * softplus(a), 80));
    return Gates(select(a, alpha, are_finite(vec4f(a))), sigmoid(gates[at]));
}

fn output_at(row: u32, head: u32, value_quad: u32) -> u32 { return row * OUTPUT_QUADS + head * VALUE_QUADS + value_quad; }

// `squares` is the sum over the whole head.
fn store_gated(row: u32, head: u32, value_quad: u32, result: vec4f, squares: f32) {
    let z = qkvz[row * INPUT_QUADS + CHANNEL_QUADS + head * VALUE_QUADS + value_quad];
    let normed = result * norm_factor(squares, VALUE_DIM, epsilon) * gains[value_quad];
    output[output_at(row, head, value_quad)] = normed * activation(z, SILU);
}
