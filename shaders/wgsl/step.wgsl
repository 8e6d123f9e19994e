// A step's inputs, as core's `gpu` module packs them, and the numerics that all kernels share.
//
// Values are f32 rows, padded with zeros to whole blocks of 32. WGSL may assume that no NaN or infinity occurs, so masks
// are finite and NaN is tested by its bits.

const PAGE_TOKENS = 32u;
const NONE = 0xFFFFFFFFu;
const LARGEST = 1e37f;
// Marks a token that an earlier step samples. The other bits are its slot in the ring of sampled tokens.
const PENDING = 0x80000000u;

struct Step {
    // The heights of values with a row for each token, and for each output row.
    heights: vec2u,
    // Where each table starts in `words`. There is one of `pages` for each pool, and one of `tasks` and `splits` for each
    // attention plan.
    places: u32,
    pages: u32,
    tasks: u32,
    splits: u32,
    leases: u32,
    // The spans that DeltaNet takes a token at a time, the others, and how `delta_chunked.wgsl` cuts those.
    recurrent_spans: u32,
    chunked_spans: u32,
    bands: u32,
    // The length of each attention plan's tables.
    task_count: u32,
    split_count: u32,
    // Rope's cosines and sines, as `[rotary][row][pair]`. A GPU's own are only accurate within half a turn.
    cos_sin: u32,
    // The most that any penalty stretches a difference of logits.
    steepest_penalty: f32,
    words: array<u32>,
}

@group(0) @binding(1) var<storage> inputs: Step;

fn word(at: u32) -> u32 { return inputs.words[at]; }

fn number(at: u32) -> f32 { return bitcast<f32>(inputs.words[at]); }

struct Place {
    token: u32,
    position: u32,
    // The row that output row number `row` is gathered from.
    output_source: u32,
}

fn place_of(row: u32) -> Place {
    let at = inputs.places + 3 * row;
    return Place(word(at), word(at + 1), word(at + 2));
}

struct Lease {
    // Of the row's span.
    first_row: u32,
    read_slot: u32,
    // It takes the state after the row.
    write_slot: u32,
    adapter: u32,
}

fn lease_of(row: u32) -> Lease {
    let at = inputs.leases + 4 * row;
    return Lease(word(at), word(at + 1), word(at + 2), word(at + 3));
}

fn padded(width: u32) -> u32 { return (width + 31) & ~31u; }

fn are_finite(x: vec4f) -> bool { return all((bitcast<vec4u>(x) & vec4u(0x7F800000)) != vec4u(0x7F800000)); }

// x ⊗ y, with a column for each component of `x`.
fn outer(x: vec4f, y: vec4f) -> mat4x4f { return mat4x4f(x.x * y, x.y * y, x.z * y, x.w * y); }

// Some drivers' `exp` gives NaN where it should overflow.
fn one_plus_exp(x: vec4f) -> vec4f { return 1 + exp(min(x, vec4f(80))); }

// `min` may drop a NaN, so what is not finite is passed on.
fn sigmoid(x: f32) -> f32 { return select(x, 1 / one_plus_exp(vec4f(-x)).x, are_finite(vec4f(x))); }

// SiLU or GELU, by the `coefficients` of core's `Glu`.
fn activation(x: vec4f, coefficients: vec2f) -> vec4f {
    return x / one_plus_exp(-x * (coefficients.x + coefficients.y * x * x));
}

// What an RMS norm multiplies by. An overflow is passed on, where the root would turn it into zeros.
fn norm_factor(squares: f32, width: u32, epsilon: f32) -> f32 {
    return select(squares, inverseSqrt(squares / f32(width) + epsilon), are_finite(vec4f(squares)));
}
