// Ops on whole rows. Each is bound by its launch; a block of threads owns one row, or a slice of one.
//
// module rows for sm_75 sm_90
#include "activations.cuh"
#include "matrix.cuh"
#include "step.cuh"

constexpr int THREADS = 256;

struct Embed {
    // A table is [token][input] as `load_float` takes `kind`; only `data` counts. A head has the layout of matrix.cuh.
    Matrix table;
    Rows output;
    const Place* places;
    // The ring of sampled tokens.
    const u32* tokens;
    u32 kind;
    u32 is_head;
    float scale;
    // The numbers from one row of a table to the next.
    u32 stride;
};

// A thread takes one number, so that the row comes from memory in one round trip.
KERNEL(THREADS) embed(const Embed op) {
    wait_for_previous_kernel();
    u32 token = op.places[blockIdx.x].token;
    if (token & PENDING) token = op.tokens[token - PENDING];
    // A failed sample must not index the table. The host drops this row's result.
    if (token == NONE) token = 0;
    const WeightRow in_head(op.table, token);
    const u32 i = blockIdx.y * THREADS + threadIdx.x;
    if (i >= op.output.width) return;
    const float x = op.is_head ? load_float(&in_head.halves(i / 8 * 8), i % 8, 1)
                               : load_float(op.table.data, u64(token) * op.stride + i, op.kind);
    op.output.floats(blockIdx.x)[i] = x * op.scale;
}

struct Move {
    Rows input;
    Rows output;
    Norm norm;
    const Place* places;
};

// The output is always f32.
KERNEL(THREADS) gather(const Move op) {
    wait_for_previous_kernel();
    const u32 source = op.places[blockIdx.x].output_source;
    if (op.input.is_half) {
        for (u32 i = threadIdx.x; i < op.input.padded(); i += THREADS) {
            op.output.floats(blockIdx.x)[i] = from_half(op.input.halves(source)[i]);
        }
        return;
    }
    const float4* from = reinterpret_cast<const float4*>(op.input.floats(source));
    float4* into = reinterpret_cast<float4*>(op.output.floats(blockIdx.x));
    for (u32 i = threadIdx.x; i < op.input.padded() / 4; i += THREADS) into[i] = from[i];
}

// Normalises rows and rounds them to f16, for a GEMM.
KERNEL(THREADS) to_f16(const Move op) {
    wait_for_previous_kernel();
    row_to_half<THREADS>(op.input, blockIdx.x, op.norm, op.output.halves(blockIdx.x));
}

enum Function : u32 { LAYER_NORM, GELU, ADD, ADD_SCALED, COPY, PERMUTE, ADD_NORMED, GATE, GLU, FAST_GELU, RMS_NORM };

INLINE bool adds(u32 function) { return function == ADD || function == ADD_SCALED || function == ADD_NORMED; }

struct Map {
    Rows input;
    Rows output;
    // Its gains are those of any function that has some, or the order of a permutation.
    Norm norm;
    const float* bias;
    // Null unless the output has the step's output rows, and the input a row for each token.
    const Place* places;
    u32 function;
    u32 skip;
    u32 column;
    u32 unused;
    Glu glu;
};

// The normal distribution's tail is from Abramowitz and Stegun's 7.1.26, which is within 1e-7 of it.
INLINE float gelu(float x) {
    const float t = __fdividef(1, 1 + 0.2316419f * fabsf(x));
    const float series = t * (0.2548296f + t * (-0.28449674f + t * (1.4214137f + t * (-1.453152f + t * 1.0614054f))));
    return fmaxf(x, 0) - 0.5f * fabsf(x) * series * __expf(-0.5f * x * x);
}

// A few rows are each cut among several blocks, which all work out the norm.
KERNEL(THREADS) map(const Map op) {
    wait_for_previous_kernel();
    const u32 row = blockIdx.x;
    const u32 width = op.function == PERMUTE || op.function == GLU ? op.output.width : op.input.width;
    const float* x = op.input.floats((op.places ? op.places[row].output_source : row) + op.skip);
    float mean = 0;
    float factor = 1;
    if (op.function == LAYER_NORM) {
        float sum = 0;
        for (u32 i = threadIdx.x; i < width; i += THREADS) sum += x[i];
        mean = block_reduce<THREADS>(sum, Sum()) / width;
    }
    if (op.function == LAYER_NORM || op.function == ADD_NORMED || op.function == RMS_NORM) {
        float squares = 0;
        for (u32 i = threadIdx.x; i < width; i += THREADS) squares += (x[i] - mean) * (x[i] - mean);
        factor = op.norm.factor(block_reduce<THREADS>(squares, Sum()), width);
    }
#pragma unroll 1
    for (u32 i = blockIdx.y * THREADS + threadIdx.x; i < width; i += gridDim.y * THREADS) {
        const float gain = op.norm.gains ? op.norm.gains[i] : 1;
        float y = x[op.function == PERMUTE ? u32(gain) : i];
        if (op.function == LAYER_NORM) y = (y - mean) * factor * gain + op.bias[i];
        else if (op.function == GELU) y = gelu(y);
        else if (op.function == GATE) y = op.output.load(row, i) * sigmoid(y);
        else if (op.function == GLU) y = op.glu(y, x[width + i]);
        else if (op.function == FAST_GELU) y = op.glu(y, 1);
        else if (op.function == RMS_NORM) y *= factor * gain;
        else if (adds(op.function)) y = op.output.floats(row)[i] + y * factor * gain;
        op.output.store(row, op.column + i, y);
    }
}
