// What `gemv` and `gemm` share. Each multiplies M rows (tokens) by a matrix of N outputs and K inputs, and is built once
// for each weight format: WEIGHT_BITS is 4, 8 or 16, and K_BLOCK_GROUPS is the number of quantization groups in a k-block.
//
// Weights are mma's 16-row operand and tokens its 8-column one, so a single token wastes little. `g` and `t` are a lane's
// coordinates in an mma fragment. Accumulators are f32, and are added in a fixed order.
#pragma once
#include "activations.cuh"
#include "matrix.cuh"

// A chunk is 16 bytes: eight f16 activations, or what a lane copies at once.
constexpr int INPUT_CHUNKS = K_BLOCK / 8;
constexpr int VECTORS = WEIGHT_BITS / 2;
constexpr int WEIGHT_CHUNKS = (VECTORS * VECTOR_BYTES + K_BLOCK_GROUPS * GROUP_BYTES) / 16;

struct Linear {
    Matrix matrix;
    Rows input;
    Rows output;
    // Null if the layer has no bias.
    const float* bias;
    u32 rows;
    u32 residual;
    Glu glu;

    __device__ const uint4* k_block(u32 n_tile, u32 index) const {
        return reinterpret_cast<const uint4*>(matrix.data) + (u64(n_tile) * matrix.k_blocks + index) * WEIGHT_CHUNKS;
    }

    __device__ u32 first_column(u32 n_tile) const { return n_tile * (matrix.gated ? 8 : 16); }

    // Of the upper and the lower output. The vector is padded, so both reads are in bounds in any n-tile that exists.
    __device__ float2 biases(u32 n_tile, u32 g) const {
        if (!bias) return {0, 0};
        const u32 column = first_column(min(n_tile, matrix.n_tiles - 1)) + g;
        return {__ldg(bias + column), __ldg(bias + column + (matrix.gated ? matrix.width : 8))};
    }
};

// A warp's room for k-blocks of weights in shared memory, from one lane's view. Each is named by its offset in bytes.
struct WeightStages {
    static constexpr u32 BYTES = 16 * WEIGHT_CHUNKS;
    SharedBase<uint4> vectors;
    SharedBase<uint2> groups;

    __device__ WeightStages(const uint4* first)
        : vectors(first + threadIdx.x % 32), groups(reinterpret_cast<const uint2*>(first + 32 * VECTORS) + threadIdx.x % 32 / 4) {}

    // Starts copying one k-block of one n-tile. `source` is already offset by the lane.
    __device__ __forceinline__ void fetch(bool exists, u32 stage, const uint4* source) const {
#pragma unroll
        for (int i = 0; i < VECTORS; i++) cp_async_if(exists, vectors + stage, source, 32 * i);
        const bool copies_groups = int(threadIdx.x % 32) < WEIGHT_CHUNKS - 32 * VECTORS;
        if (K_BLOCK_GROUPS > 0) cp_async_if(exists & copies_groups, vectors + stage, source, 32 * VECTORS);
    }
};

// One lane's share of a k-block, in registers and still quantized.
struct Weights {
    uint4 vectors[VECTORS];
    // x is the upper's and the lower's scale, and y their zero points.
    uint2 groups[K_BLOCK_GROUPS ? K_BLOCK_GROUPS : 1];

    __device__ __forceinline__ Weights(const WeightStages& stages, u32 stage, int index = 0) {
#pragma unroll
        for (int i = 0; i < VECTORS; i++) vectors[i] = load_shared(stages.vectors + stage, index * WEIGHT_CHUNKS + 32 * i);
#pragma unroll
        for (int i = 0; i < K_BLOCK_GROUPS; i++) groups[i] = (stages.groups + stage)[2 * index * WEIGHT_CHUNKS + 8 * i];
    }

    // The A fragment for one of a k-step's two mma, with each level set into the mantissa of an f16 of `BASE`. The
    // lower's int4 levels sit four bits up. f16 weights are as they are.
    template <u32 BASE> __device__ __forceinline__ void levels(int k_step, int half, u32 (&a)[4]) const {
        constexpr u32 BOTH = BASE << 16 | BASE;
#pragma unroll
        for (int pair = 0; pair < 2; pair++) {
            u32& upper = a[2 * pair];
            u32& lower = a[2 * pair + 1];
            if constexpr (WEIGHT_BITS == 4) {
                const u32 nibbles = word(vectors[k_step / 2], k_step % 2 * 2 + half) >> (8 * pair);
                upper = lop3_and_or(nibbles, 0x000F000F, BOTH);
                lower = lop3_and_or(nibbles, 0x00F000F0, BOTH);
            } else if constexpr (WEIGHT_BITS == 8) {
                // Puts two levels each under the high byte of `BASE`.
                const u32 selector = pair ? 0x5352 : 0x5150;
                upper = __byte_perm(word(vectors[k_step], 2 * half), BOTH, selector);
                lower = __byte_perm(word(vectors[k_step], 2 * half + 1), BOTH, selector);
            } else {
                upper = word(vectors[2 * k_step], 2 * half + pair);
                lower = word(vectors[2 * k_step + 1], 2 * half + pair);
            }
        }
    }

    // The same fragment as true weights.
    __device__ __forceinline__ void dequant(int k_step, int half, u32 (&a)[4]) const {
        constexpr u32 HALF_1024 = 0x6400;
        levels<HALF_1024>(k_step, half, a);
#if WEIGHT_BITS < 16
        constexpr u32 BOTH_SIXTEENTH = 0x2C002C00;
        const uint2 group = groups[k_step * K_BLOCK_GROUPS / K_STEPS];
        const u32 upper_zero = both<false>(group.y);
        const u32 lower_zero = both<true>(group.y);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            const u32 lower = WEIGHT_BITS == 4 ? hfma2(a[i + 1], BOTH_SIXTEENTH, lower_zero) : hadd2(a[i + 1], lower_zero);
            a[i] = hmul2(hadd2(a[i], upper_zero), both<false>(group.x));
            a[i + 1] = hmul2(lower, both<true>(group.x));
        }
#endif
    }

    INLINE u32 word(uint4 words, int index) {
        return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
    }
};
