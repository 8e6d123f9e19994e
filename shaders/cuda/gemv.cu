// Matmul for decode of up to eight rows. It is bound by weight bytes and by launches, so the norm is fused in, and the
// rings of gemv.cuh are filled before the previous kernel has ended.
//
// module gemv_int4_g32 for sm_75 sm_80 sm_90: WEIGHT_BITS=4 K_BLOCK_GROUPS=4
// module gemv_int4_g64 for sm_75 sm_80 sm_90: WEIGHT_BITS=4 K_BLOCK_GROUPS=2
// module gemv_int4_g128 for sm_75 sm_80 sm_90: WEIGHT_BITS=4 K_BLOCK_GROUPS=1
// module gemv_int8_g32 for sm_75 sm_80 sm_90: WEIGHT_BITS=8 K_BLOCK_GROUPS=4
// module gemv_int8_g64 for sm_75 sm_80 sm_90: WEIGHT_BITS=8 K_BLOCK_GROUPS=2
// module gemv_int8_g128 for sm_75 sm_80 sm_90: WEIGHT_BITS=8 K_BLOCK_GROUPS=1
// module gemv_f16 for sm_75 sm_80 sm_90: WEIGHT_BITS=16 K_BLOCK_GROUPS=0
#include "gemv.cuh"

struct Gemv {
    Linear linear;
    Norm norm;
};

// Walks a matrix in the order of its memory.
struct Cursor {
    const uint4* source;

    __device__ void seek(u32 k_blocks) { source += u64(k_blocks) * WEIGHT_CHUNKS + threadIdx.x % 32; }
    __device__ void advance() { source += WEIGHT_CHUNKS; }
};

struct Product {
    const Linear& op;
    float2 biases;
    LaneInputs lane_inputs;

    __device__ void start(u32 n_tile) { biases = op.biases(n_tile, threadIdx.x % 32 / 4); }
    __device__ InputFragment inputs(u32 k_block) const { return lane_inputs.at(k_block, k_block, k_block); }

    // Bias, the GLU and the residual add.
    __device__ __forceinline__ void finish(u32 n_tile, const float (&acc)[4]) const {
        const u32 column = op.first_column(n_tile) + threadIdx.x % 32 / 4;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const u32 row = threadIdx.x % 4 * 2 + r;
            if (row >= op.rows) break;
            const float upper = acc[r] * (1 / UPPER_UNIT) + biases.x;
            const float lower = acc[2 + r] * (1 / LOWER_UNIT) + biases.y;
            store_output(op, row, column, op.matrix.gated ? op.glu(upper, lower) : upper);
            if (!op.matrix.gated) store_output(op, row, column + 8, lower);
        }
    }
};

KERNEL(32 * WARPS, 2) gemv(const Gemv gemv) {
    extern __shared__ uint4 shared[];
    const Linear& op = gemv.linear;
    Stream<Cursor> stream(shared, {op.k_block(0, 0)}, op.matrix.n_tiles, op.matrix.k_blocks);
    const float2 biases = op.biases(stream.n_tile, threadIdx.x % 32 / 4);

    const Inputs inputs(shared, op.rows, op.matrix.k_blocks);
    const Stager stager(inputs);
    if (op.input.is_half) stager.copy_halves(op.input);
    else stager.normalize(op.input, gemv.norm);
    __syncthreads();

    Product product = {op, biases, inputs};
    stream.run(product, inputs);
}
