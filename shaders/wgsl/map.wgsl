// Row-wise functions: norms, activations, gates, add, copy and permute. Bound by memory. Rows are f32, padded to whole
// k-blocks. A workgroup owns a row.

const THREADS = 256u;

const LAYER_NORM = 0u;
const GELU = 1u;
const ADD = 2u;
const ADD_SCALED = 3u;
const PERMUTE = 5u;
const ADD_NORMED = 6u;
const GATE = 7u;
const GLU = 8u;
const FAST_GELU = 9u;
const RMS_NORM = 10u;

struct Map {
    glu: vec2f,
    kind: u32,
    input_width: u32,
    output_width: u32,
    // Whether the input has a row for each token, of which only the output rows are taken.
    gathers: u32,
    skip: u32,
    column: u32,
    epsilon: f32,
}

@group(0) @binding(0) var<uniform> op: Map;
@group(0) @binding(2) var<storage> input: array<f32>;
// For PERMUTE, the source column of each output.
@group(0) @binding(3) var<storage> gains: array<f32>;
@group(0) @binding(4) var<storage> bias: array<f32>;
@group(0) @binding(5) var<storage, read_write> output: array<f32>;

// The normal distribution's tail is from Abramowitz and Stegun's 7.1.26, which is within 1e-7 of it.
fn gelu(x: f32) -> f32 {
    let t = 1 / (1 + 0.2316419 * abs(x));
    let series = t * (0.2548296 + t * (-0.28449674 + t * (1.4214137 + t * (-1.453152 + t * 1.0614054))));
    return max(x, 0) - 0.5 * abs(x) * series * exp(-min(0.5 * x * x, 80));
}

@compute @workgroup_size(THREADS)
fn map(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let start = (select(id.x, place_of(id.x).output_source, op.gathers != 0) + op.skip) * padded(op.input_width);
    let width = select(op.input_width, op.output_width, op.kind == PERMUTE || op.kind == GLU);
    var mean = 0f;
    var factor = 1f;
    if op.kind == LAYER_NORM {
        var sum = 0f;
        for (var at = thread; at < width; at += THREADS) { sum += input[start + at]; }
        mean = workgroup_sum(thread, sum) / f32(width);
    }
    if op.kind == LAYER_NORM || op.kind == ADD_NORMED || op.kind == RMS_NORM {
        var squares = 0f;
        for (var at = thread; at < width; at += THREADS) {
            squares += (input[start + at] - mean) * (input[start + at] - mean);
        }
        factor = norm_factor(workgroup_sum(thread, squares), width, op.epsilon);
    }
    for (var at = thread; at < width; at += THREADS) {
        let into = id.x * padded(op.output_width) + op.column + at;
        switch op.kind {
            case LAYER_NORM: { output[into] = (input[start + at] - mean) * factor * gains[at] + bias[at]; }
            case GELU: { output[into] = gelu(input[start + at]); }
            case ADD: { output[into] += input[start + at]; }
            case ADD_SCALED: { output[into] += input[start + at] * gains[at]; }
            case PERMUTE: { output[into] = input[start + u32(gains[at])]; }
            case ADD_NORMED: { output[into] += input[start + at] * factor * gains[at]; }
            case GATE: { output[into] *= sigmoid(input[start + at]); }
            case GLU: { output[into] = activation(vec4f(input[start + at]), op.glu).x * input[start + width + at]; }
            case FAST_GELU: { output[into] = activation(vec4f(input[start + at]), op.glu).x; }
            case RMS_NORM: { output[into] = input[start + at] * factor * gains[at]; }
            default: { output[into] = input[start + at]; }
        }
    }
}
