// Ops that move whole rows. Each is bound by its launch; a block of threads owns one row.
#include "matrix.cuh"
#include "step.cuh"

constexpr int THREADS = 256;

struct Embed {
    // A table is [token][input] as `load_float` takes `kind`; only `data` counts. A head has the layout of matrix.cuh.
    Matrix table;
    Rows output;
    const Place* places;
    u32 kind, is_head;
};

KERNEL(THREADS) embed(const Embed op) {
    const u32 token = op.places[blockIdx.x].token;
    const Output in_head(op.table, token);
    for (u32 i = threadIdx.x; i < op.output.width; i += THREADS) {
        op.output.floats(blockIdx.x)[i] = op.is_head ? load_float(&in_head.halves(i / 8 * 8), i % 8, 1)
                                                     : load_float(op.table.data, u64(token) * op.output.width + i, op.kind);
    }
}

struct Move {
    Rows input, output;
    Norm norm;
    const Place* places;
};

KERNEL(THREADS) gather(const Move op) {
    const float4* from = reinterpret_cast<const float4*>(op.input.floats(op.places[blockIdx.x].picked_row));
    float4* into = reinterpret_cast<float4*>(op.output.floats(blockIdx.x));
    for (u32 i = threadIdx.x; i < op.input.padded() / 4; i += THREADS) into[i] = from[i];
}

// Readies rows for a tiled product.
KERNEL(THREADS) narrow(const Move op) { narrow_row<THREADS>(op.input, blockIdx.x, op.norm, op.output.halves(blockIdx.x)); }
