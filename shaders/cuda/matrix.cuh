// The layout of weights: already in the order of mma's 16-row fragment, so they go from memory to registers directly.
//
//   matrix  = n-tiles of 16 outputs       n-tile = k-blocks of 128 inputs
//   k-block = BITS / 2 vectors of 32 lanes × 16 bytes, then GROUPS × 8 rows × {scale, scale, zero, zero} in f16
//
// Lane 4g + t holds two outputs, an upper (row g) and a lower (row g + 8). In a gated matrix they are a gate and its up
// projection. A k-block is four k-steps of 32 inputs, of which the lane holds inputs 8t to 8t + 7; each half of those is
// one mma's worth.
//
//   f16   two vectors a k-step: the upper's eight numbers, then the lower's
//   int8  one vector a k-step: upper 0–3, lower 0–3, upper 4–7, lower 4–7
//   int4  a word for each mma: the upper's four levels in nibbles 0, 4, 2, 6 and the lower's in 1, 5, 3, 7
//
// Dequant needs no conversion instruction. A level is set into the mantissa of 1024.0, and adding a stored
// −(1024 + zero) gives level − zero exactly. The lower's nibbles sit four bits up, so that they need no shift: they are
// divided by 16, and their stored zero is −(64 + zero).
#pragma once
#include "rows.cuh"

constexpr u32 VECTOR_BYTES = 512;
constexpr u32 GROUP_BYTES = 64;
constexpr int K_STEPS = 4;

struct Matrix {
    u8* data;
    // The numbers written for each row: half of the outputs, if gated.
    u32 width;
    u32 gated;
    u32 k_blocks;
    u32 bits;
    // Quantization groups in each k-block. 0 for f16.
    u32 groups;
    u32 n_tiles;
};

// Addresses one output's weights, for code that is not built for one format.
struct WeightRow {
    u8* n_tile;
    u32 g;
    u32 lower;
    // Of one k-block: without its groups, and with them.
    u32 vector_bytes;
    u32 k_block_bytes;
    u32 groups;

    __device__ WeightRow(const Matrix& matrix, u32 output) : groups(matrix.groups) {
        lower = matrix.gated ? output >= matrix.width : output / 8 % 2;
        u32 column = matrix.gated && lower ? output - matrix.width : output;
        g = column % 8;
        vector_bytes = matrix.bits / 2 * VECTOR_BYTES;
        k_block_bytes = vector_bytes + groups * GROUP_BYTES;
        n_tile = matrix.data + u64(column / (matrix.gated ? 8 : 16)) * matrix.k_blocks * k_block_bytes;
    }

    // The 16 bytes, in one vector of a k-block, of the lane that holds `input`.
    __device__ u32* lane(u32 input, u32 vector) const {
        u8* start = n_tile + input / K_BLOCK * k_block_bytes + vector * VECTOR_BYTES;
        return reinterpret_cast<u32*>(start) + 4 * (4 * g + input / 8 % 4);
    }

    // Eight f16 weights, from a multiple of eight.
    __device__ uint4& halves(u32 input) const {
        return *reinterpret_cast<uint4*>(lane(input, input / 32 % 4 * 2 + lower));
    }

    // Writes four int8 levels, from a multiple of four.
    __device__ void set_bytes(u32 input, u32 levels) const {
        lane(input, input / 32 % 4)[input / 4 % 2 * 2 + lower] = levels;
    }

    // Writes eight int4 levels, from a multiple of eight, into zeroed memory. The lane's other output shares the words.
    __device__ void set_nibbles(u32 input, u32 levels) const {
        u32* words = lane(input, input / 64 % 2) + input / 32 % 2 * 2;
        for (int half = 0; half < 2; half++, levels >>= 16) {
            atomicOr(words + half, ((levels & 0x0F0F) | (levels & 0xF0F0) << 12) << (4 * lower));
        }
    }

    // Writes the scale and the zero point of the group that starts at `input`.
    __device__ void set_group(u32 input, u16 scale, u32 zero, bool is_int4) const {
        constexpr u32 MINUS_64 = 0xD400;
        constexpr u32 MINUS_1024 = 0xE400;
        u8* first_group = n_tile + input / K_BLOCK * k_block_bytes + vector_bytes;
        u8* group = first_group + input % K_BLOCK * groups / K_BLOCK * GROUP_BYTES;
        u16* halves = reinterpret_cast<u16*>(group) + 4 * g + lower;
        halves[0] = scale;
        halves[2] = is_int4 && lower ? MINUS_64 | zero << 4 : MINUS_1024 | zero;
    }
};

// One lane's share of a k-block, in registers and still quantized.
template <int BITS, int GROUPS> struct WeightFragment {
    static constexpr int VECTORS = BITS / 2;
    static constexpr u32 K_BLOCK_BYTES = VECTORS * VECTOR_BYTES + GROUPS * GROUP_BYTES;

    uint4 vectors[VECTORS];
    // x is the upper's and the lower's scale, and y their zero points.
    uint2 groups[GROUPS ? GROUPS : 1];

    // Where this lane's share of a k-block is in memory.
    struct Cursor {
        const u8* vectors;
        const u8* groups;

        Cursor() = default;
        __device__ Cursor(const Matrix& matrix, u32 n_tile, u32 k_block) {
            const u8* start = matrix.data + (u64(n_tile) * matrix.k_blocks + k_block) * K_BLOCK_BYTES;
            vectors = start + threadIdx.x % 32 * 16;
            groups = start + (VECTORS * VECTOR_BYTES + threadIdx.x % 32 / 4 * 8);
        }

        __device__ Cursor ahead(int k_blocks) const {
            Cursor moved = *this;
            moved.vectors += k_blocks * K_BLOCK_BYTES;
            moved.groups += k_blocks * K_BLOCK_BYTES;
            return moved;
        }
    };

    // Loads the registers that `k_step` is the last to use, so that a loop can refill each as soon as it is free.
    __device__ __forceinline__ void refill(int k_step, Cursor from) {
#pragma unroll
        for (int i = k_step * VECTORS / K_STEPS; i < (k_step + 1) * VECTORS / K_STEPS; i++) {
            load_streaming(vectors[i], from.vectors + i * VECTOR_BYTES);
        }
#pragma unroll
        for (int i = k_step * GROUPS / K_STEPS; i < (k_step + 1) * GROUPS / K_STEPS; i++) {
            load_streaming(groups[i], from.groups + i * GROUP_BYTES);
        }
    }

    __device__ __forceinline__ void load(Cursor from) {
#pragma unroll
        for (int k_step = 0; k_step < K_STEPS; k_step++) refill(k_step, from);
    }

    // Makes the f16 A fragment for one of a k-step's two mma.
    __device__ __forceinline__ void dequant(int k_step, int half, u32 (&a)[4]) const {
        if constexpr (BITS == 16) {
            uint4 upper = vectors[2 * k_step];
            uint4 lower = vectors[2 * k_step + 1];
            a[0] = half ? upper.z : upper.x;
            a[2] = half ? upper.w : upper.y;
            a[1] = half ? lower.z : lower.x;
            a[3] = half ? lower.w : lower.y;
        } else {
            constexpr u32 BOTH_1024 = 0x64006400;
            constexpr u32 BOTH_SIXTEENTH = 0x2C002C00;
            // `__byte_perm` selectors that copy one f16 of a pair to both places.
            constexpr u32 BOTH_LOW = 0x1010;
            constexpr u32 BOTH_HIGH = 0x3232;
            uint2 group = groups[k_step * GROUPS / K_STEPS];
            u32 upper_zero = __byte_perm(group.y, 0, BOTH_LOW);
            u32 lower_zero = __byte_perm(group.y, 0, BOTH_HIGH);
#pragma unroll
            for (int pair = 0; pair < 2; pair++) {
                u32 upper;
                u32 lower;
                if constexpr (BITS == 4) {
                    uint4 words = vectors[k_step / 2];
                    u32 word = (k_step % 2 ? (half ? words.w : words.z) : (half ? words.y : words.x)) >> (8 * pair);
                    upper = hadd2(lop3_and_or(word, 0x000F000F, BOTH_1024), upper_zero);
                    lower = hfma2(lop3_and_or(word, 0x00F000F0, BOTH_1024), BOTH_SIXTEENTH, lower_zero);
                } else {
                    uint4 words = vectors[k_step];
                    // Puts two levels each under the high byte of 1024.0.
                    u32 selector = pair ? 0x5352 : 0x5150;
                    upper = hadd2(__byte_perm(half ? words.z : words.x, BOTH_1024, selector), upper_zero);
                    lower = hadd2(__byte_perm(half ? words.w : words.y, BOTH_1024, selector), lower_zero);
                }
                a[2 * pair] = hmul2(upper, __byte_perm(group.x, 0, BOTH_LOW));
                a[2 * pair + 1] = hmul2(lower, __byte_perm(group.x, 0, BOTH_HIGH));
            }
        }
    }
};
