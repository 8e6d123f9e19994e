// The layout of weights: already in the order of mma's 16-row operand, so they go from memory to registers directly.
//
//   matrix = strips of 16 outputs       strip = blocks of 128 inputs
//   block  = BITS / 2 vectors of 32 lanes × 16 bytes, then GROUPS × 8 rows × {scale, scale, zero, zero} in f16
//
// Lane 4g + t holds two outputs, an upper (row g) and a lower (row g + 8). In a gated matrix they are a gate and its up
// projection. A block is four steps of 32 inputs, of which the lane holds inputs 8t to 8t + 7; each half of those is one
// mma's worth.
//
//   f16   two vectors a step: the upper's eight numbers, then the lower's
//   int8  one vector a step: upper 0–3, lower 0–3, upper 4–7, lower 4–7
//   int4  a word for each mma: the upper's four levels in nibbles 0, 4, 2, 6 and the lower's in 1, 5, 3, 7
//
// A level is set into the mantissa of 1024.0, so subtracting a stored 1024 + zero gives level − zero exactly. The lower's
// nibbles sit four bits up, so that they need no shift: they are divided by 16 and their stored zero is 64 + zero.
#pragma once
#include "rows.cuh"

constexpr u32 VECTOR_BYTES = 512;
constexpr u32 GROUP_BYTES = 64;

struct Matrix {
    u8* data;
    // The numbers written for each row: half of the outputs, if gated.
    u32 width;
    u32 gated;
    u32 k_blocks;
    u32 bits;
    // In each block. 0 for f16.
    u32 groups;
    u32 n_tiles;
};

// Where one output's weights are, for code that is not built for one format.
struct WeightRow {
    u8* strip;
    u32 g, lower, vector_bytes, block_bytes, groups;

    __device__ WeightRow(const Matrix& matrix, u32 output) : groups(matrix.groups) {
        lower = matrix.gated ? output >= matrix.width : output / 8 % 2;
        u32 column = matrix.gated && lower ? output - matrix.width : output;
        g = column % 8;
        vector_bytes = matrix.bits / 2 * VECTOR_BYTES;
        block_bytes = vector_bytes + groups * GROUP_BYTES;
        strip = matrix.data + u64(column / (matrix.gated ? 8 : 16)) * matrix.k_blocks * block_bytes;
    }

    // The 16 bytes, in one vector of a block, of the lane that holds `input`.
    __device__ u32* lane(u32 input, u32 vector) const {
        return reinterpret_cast<u32*>(strip + input / K_BLOCK * block_bytes + vector * VECTOR_BYTES) + 4 * (4 * g + input / 8 % 4);
    }

    // Eight f16 weights, from a multiple of eight.
    __device__ uint4& halves(u32 input) const { return *reinterpret_cast<uint4*>(lane(input, input / 32 % 4 * 2 + lower)); }

    // Four int8 levels, from a multiple of four.
    __device__ void set_bytes(u32 input, u32 levels) const { lane(input, input / 32 % 4)[input / 4 % 2 * 2 + lower] = levels; }

    // Eight int4 levels, from a multiple of eight, into zeroed memory. The other output shares these words.
    __device__ void set_nibbles(u32 input, u32 levels) const {
        u32* words = lane(input, input / 64 % 2) + input / 32 % 2 * 2;
        for (int half = 0; half < 2; half++, levels >>= 16) {
            atomicOr(words + half, ((levels & 0x0F0F) | (levels & 0xF0F0) << 12) << (4 * lower));
        }
    }

    // The scale and the zero point of the group that starts at `input`.
    __device__ void set_group(u32 input, u16 scale, u32 zero, bool nibbles) const {
        u8* group = strip + input / K_BLOCK * block_bytes + vector_bytes + input % K_BLOCK * groups / K_BLOCK * GROUP_BYTES;
        u16* halves = reinterpret_cast<u16*>(group) + 4 * g + lower;
        halves[0] = scale;
        halves[2] = nibbles && lower ? 0xD400 | zero << 4 : 0xE400 | zero;
    }
};

// One lane's share of a block, in registers.
template <int BITS, int GROUPS> struct Block {
    static constexpr int VECTORS = BITS / 2;
    static constexpr u32 BYTES = VECTORS * VECTOR_BYTES + GROUPS * GROUP_BYTES;

    uint4 vectors[VECTORS];
    uint2 groups[GROUPS ? GROUPS : 1];

    // Where this lane's share of some block is.
    struct Cursor {
        const u8 *vectors, *groups;

        Cursor() = default;
        __device__ Cursor(const Matrix& matrix, u32 strip, u32 block) {
            const u8* start = matrix.data + (u64(strip) * matrix.k_blocks + block) * BYTES;
            vectors = start + threadIdx.x % 32 * 16;
            groups = start + (VECTORS * VECTOR_BYTES + threadIdx.x % 32 / 4 * 8);
        }

        __device__ Cursor ahead(int k_blocks) const {
            Cursor moved = *this;
            moved.vectors += k_blocks * BYTES, moved.groups += k_blocks * BYTES;
            return moved;
        }
    };

    // Loads whatever `step` is the last to use, so that a loop can refill each register as soon as it is free.
    __device__ __forceinline__ void refill(int step, Cursor from) {
#pragma unroll
        for (int i = step * VECTORS / 4; i < (step + 1) * VECTORS / 4; i++) load_streaming(vectors[i], from.vectors + i * VECTOR_BYTES);
#pragma unroll
        for (int i = step * GROUPS / 4; i < (step + 1) * GROUPS / 4; i++) load_streaming(groups[i], from.groups + i * GROUP_BYTES);
    }

    __device__ __forceinline__ void load(Cursor from) {
#pragma unroll
        for (int step = 0; step < 4; step++) refill(step, from);
    }

    // The f16 operand of one of a step's two mma.
    __device__ __forceinline__ void dequant(int step, int half, u32 (&a)[4]) const {
        if constexpr (BITS == 16) {
            uint4 upper = vectors[2 * step], lower = vectors[2 * step + 1];
            a[0] = half ? upper.z : upper.x, a[2] = half ? upper.w : upper.y;
            a[1] = half ? lower.z : lower.x, a[3] = half ? lower.w : lower.y;
        } else {
            constexpr u32 BOTH_1024 = 0x64006400, BOTH_SIXTEENTH = 0x2C002C00, LOW = 0x1010, HIGH = 0x3232;
            uint2 group = groups[step * GROUPS / 4];
            u32 upper_zero = __byte_perm(group.y, 0, LOW), lower_zero = __byte_perm(group.y, 0, HIGH);
#pragma unroll
            for (int pair = 0; pair < 2; pair++) {
                u32 upper, lower;
                if constexpr (BITS == 4) {
                    uint4 four = vectors[step / 2];
                    u32 word = (step % 2 ? (half ? four.w : four.z) : (half ? four.y : four.x)) >> (8 * pair);
                    upper = add_halves(mask_and_set(word, 0x000F000F, BOTH_1024), upper_zero);
                    lower = fma_halves(mask_and_set(word, 0x00F000F0, BOTH_1024), BOTH_SIXTEENTH, lower_zero);
                } else {
                    uint4 four = vectors[step];
                    u32 bytes = pair ? 0x5352 : 0x5150;
                    upper = add_halves(__byte_perm(half ? four.z : four.x, BOTH_1024, bytes), upper_zero);
                    lower = add_halves(__byte_perm(half ? four.w : four.y, BOTH_1024, bytes), lower_zero);
                }
                a[2 * pair] = mul_halves(upper, __byte_perm(group.x, 0, LOW));
                a[2 * pair + 1] = mul_halves(lower, __byte_perm(group.x, 0, HIGH));
            }
        }
    }
};
