// QK norm and rope, and the rounding of keys and values for the cache. Bound by the bytes of the f32 rows that it reads.
//
// Eight lanes own one head of one row. Lane l of them has numbers l, l + 8, ... of the padded head, so it holds both
// numbers of each of its pairs.
#pragma once
#include "kv_cache.cuh"
#include "rows.cuh"
#include "step.cuh"

constexpr u32 HEAD_LANES = 8;
constexpr int LANE_NUMBERS = DIM / HEAD_LANES;
constexpr int LANE_PAIRS = LANE_NUMBERS / 2;

// A rotated query in f16, as `attention_prefill` loads it: of each 32 numbers, a chunk holds one lane's fragments.
struct PackedQuery {
    uint4 chunks[DIM / 32][4];
};

struct Rope {
    Rows qkv;
    // The rotated queries in f32, for a graph that reads them outside attention. Otherwise `data` is null.
    Rows queries;
    Norm query_norm;
    Norm key_norm;
    Cache cache;
    // [row][query head], for prefill.
    PackedQuery* packed_queries;
    // For a rope with axes, each row's angles instead, which the host works out since decode has no registers to.
    const float* frequencies;
    float gain;
    float log_gain;
    u32 query_heads;
    // The angles of a row, or 0 if all rows share the frequencies.
    u32 row_angles;
};

// The hardware's sine is good to 1e-6 within a half turn, and positions reach thousands of turns. A turn is split into an
// f32 and the rest, and an fma does not round its product.
INLINE float within_half_a_turn(float angle) {
    constexpr double TURN = 6.283185307179586;
    const float turns = rintf(angle * float(1 / TURN));
    return fmaf(turns, -float(TURN - float(TURN)), fmaf(turns, -float(TURN), angle));
}

// One lane's share of a head. Whole warps construct it, and call `grid`.
struct Head {
    float numbers[LANE_NUMBERS];
    int lane = threadIdx.x % HEAD_LANES;
    // Where the second half starts in the head as `qkv` has it, and how far each half goes on from the lane's first number.
    int middle;
    int lengths[2];

    // Where number `i` is, from the lane's first in its half.
    static __device__ int offset(int i) { return i % LANE_PAIRS * HEAD_LANES; }
    __device__ bool is_padding(int i) const { return offset(i) >= lengths[i / LANE_PAIRS]; }

    __device__ __forceinline__ void load(float (&into)[LANE_NUMBERS], const float* head, bool exists, float otherwise) const {
#pragma unroll
        for (int i = 0; i < LANE_NUMBERS; i++) {
            const int half = i / LANE_PAIRS;
            into[i] = load_within(head + (half * middle + lane), offset(i), exists ? lengths[half] : 0, otherwise);
        }
    }

    // Head `index` of a row of `qkv`, normed and rotated. A value goes the same way, with angles of 0 and gains of 1.
    // It waits for the previous kernel itself, once it has worked out all that does not depend on `qkv`.
    __device__ __forceinline__ Head(const Rope& op, u32 row, u32 index, u32 position) {
        const int head_dim = op.cache.head_dim;
        const bool is_query = index < op.query_heads;
        const bool is_value = index >= op.query_heads + op.cache.kv_heads;
        middle = is_value ? DIM / 2 : head_dim / 2;
        lengths[0] = min(middle, head_dim) - lane;
        lengths[1] = head_dim - middle - lane;

        const Norm norm = {is_query ? op.query_norm.gains : op.key_norm.gains,
                           is_query ? op.query_norm.epsilon : op.key_norm.epsilon};
        const bool is_normed = norm.gains && !is_value;
        float gains[LANE_NUMBERS];
        float frequencies[LANE_PAIRS];
        load(gains, norm.gains, is_normed, 1);
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++) {
            frequencies[i] = load_within(op.frequencies + (row * op.row_angles + lane), offset(i), is_value ? 0 : lengths[0], 0);
        }
        float cos[LANE_PAIRS];
        float sin[LANE_PAIRS];
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++) {
            // The angle is an f32 product because upstream's is.
            const float angle = within_half_a_turn(__fmul_rn(op.row_angles ? 1 : position, frequencies[i]));
            // A pair that does not turn gets no gain either, so its cosine undoes that of `factor`. Its sine is 0.
            cos[i] = frequencies[i] == 0 && !is_value ? rcp_approx(op.gain) : __cosf(angle);
            sin[i] = __sinf(angle);
#if __CUDA_ARCH__ >= 900
            // Keeps the compiler from putting them off until after the wait.
            asm volatile("" ::"f"(cos[i]), "f"(sin[i]));
#endif
        }
        float factor = is_value ? 1 : op.gain;
        if (is_query) factor *= fmaxf(1, __log2f(position + 1) * op.log_gain);

        wait_for_previous_kernel();
        load(numbers, op.qkv.floats(row) + index * head_dim, true, 0);
        if (op.query_norm.gains || op.key_norm.gains) {
            float squares = 0;
#pragma unroll
            for (int i = 0; i < LANE_NUMBERS; i++) squares += numbers[i] * numbers[i];
            squares = warp_reduce<HEAD_LANES>(squares, Sum());
            if (is_normed) factor *= norm.factor(squares, head_dim);
        }
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++) {
            const float x = numbers[i] * factor * gains[i];
            const float y = numbers[i + LANE_PAIRS] * factor * gains[i + LANE_PAIRS];
            numbers[i] = x * cos[i] - y * sin[i];
            numbers[i + LANE_PAIRS] = y * cos[i] + x * sin[i];
        }
    }

    // The int8 grid that spans the head, as `Grid::of` in the core crate defines it. An f16 cache has none.
    __device__ __forceinline__ u32 grid() const {
        if (!INT8) return 0;
        constexpr float LEAST_NORMAL_HALF = 1.0f / (1 << 14);
        constexpr u32 NAN_HALF = 0x7E00;
        float least = MAX_FLOAT;
        float greatest = -MAX_FLOAT;
#pragma unroll
        for (int i = 0; i < LANE_NUMBERS; i++) {
            least = is_padding(i) ? least : fminf(least, numbers[i]);
            // `fmaxf` would drop a NaN.
            greatest = is_padding(i) ? greatest : fmaxf(greatest, is_finite(numbers[i]) ? numbers[i] : infinity());
        }
        least = warp_reduce<HEAD_LANES>(least, Min());
        greatest = warp_reduce<HEAD_LANES>(greatest, Max());
        const u16 center = to_half(0.5f * (least + greatest));
        const float radius = fmaxf(greatest - from_half(center), from_half(center) - least);
        const u16 scale = to_half(fmaxf(radius * (1.0f / 127), LEAST_NORMAL_HALF));
        return u32(center) << 16 | (is_finite(from_half(center) + from_half(scale)) ? scale : NAN_HALF);
    }

    __device__ __forceinline__ void store(F16Slice& slice, u32 side, u32 token, u32 /* grid */ = 0) const {
        u16* first = reinterpret_cast<u16*>(&slice.chunks[side * F16Slice::CHUNKS][token]) + lane;
#pragma unroll
        for (int i = 0; i < LANE_NUMBERS; i++) first[i * MATRIX_BYTES / sizeof(u16)] = to_half(numbers[i]);
    }

    // The padding gets any level: a query's is zeros, and an output's is dropped.
    __device__ __forceinline__ void store(Int8Slice& slice, u32 side, u32 token, u32 grid) const {
        const float inverse_scale = __frcp_rn(from_half(grid));
        const float center = from_half(grid >> 16);
        // An f32 between 2²³ and 2²⁴ is a whole number, whose low byte is the low byte of its bits.
        const auto byte = [&](float x) { return __float_as_uint(__fadd_rn((x - center) * inverse_scale, (3 << 22) + 128)); };
        u16* first = reinterpret_cast<u16*>(&slice.chunks[side * Int8Slice::CHUNKS][token]) + lane;
#pragma unroll
        for (int i = 0; i < LANE_NUMBERS / 2; i++) {
            first[i * MATRIX_BYTES / sizeof(u16)] = __byte_perm(byte(numbers[2 * i]), byte(numbers[2 * i + 1]), 0x40);
        }
        if (lane == 0) reinterpret_cast<u32*>(slice.grids + token)[side] = grid;
    }

    __device__ __forceinline__ void store(PackedQuery& query) const {
        u16* first = reinterpret_cast<u16*>(&query.chunks[0][lane / 2]) + lane % 2;
#pragma unroll
        for (int i = 0; i < LANE_NUMBERS; i++) first[i / 4 * 32 + i % 4 * 2] = to_half(numbers[i]);
    }

    // A query, without its padding.
    __device__ __forceinline__ void store(const Rows& rows, u32 row, u32 index) const {
        float* first = rows.floats(row) + (index * 2 * middle + lane);
#pragma unroll
        for (int i = 0; i < LANE_PAIRS; i++) {
            if (is_padding(i)) break;
            first[offset(i)] = numbers[i];
            (first + middle)[offset(i)] = numbers[i + LANE_PAIRS];
        }
    }
};

struct RopeRows {
    Rope rope;
    const Place* places;
    // Each row's page in the cache's pool. NONE for a row that `attention_decode` takes, or that only pads the step.
    const u32* pages;
    u32 rows;
    u32 unused;
};

constexpr u32 ROPE_ROWS = 16;

// A block owns one head of 16 rows, whose chunks are neighbours in the cache.
KERNEL(ROPE_ROWS * HEAD_LANES) rope(const RopeRows op) {
    const u32 own_row = blockIdx.x * ROPE_ROWS + threadIdx.x / HEAD_LANES;
    const u32 row = min(own_row, op.rows - 1);
    const u32 position = op.places[row].position;
    const u32 page = own_row < op.rows ? op.pages[row] : NONE;
    if (__all_sync(ALL_LANES, page == NONE)) return wait_for_previous_kernel();

    const Head head(op.rope, row, blockIdx.y, position);
    if (blockIdx.y < op.rope.query_heads) {
        if (page == NONE) return;
        head.store(op.rope.packed_queries[row * op.rope.query_heads + blockIdx.y]);
        if (op.rope.queries.data) head.store(op.rope.queries, row, blockIdx.y);
        return;
    }
    const Cache& cache = op.rope.cache;
    const u32 index = blockIdx.y - op.rope.query_heads;
    const u32 side = index < cache.kv_heads ? KEYS : VALUES;
    const u32 grid = head.grid();
    if (page == NONE) return;
    Slice* slice = cache.slice(page, index - side * cache.kv_heads, position % PAGE_TOKENS / SLICE_TOKENS);
    head.store(*slice, side, position % SLICE_TOKENS, grid);
}
