// Chooses a row's experts from the router's logits. A warp owns the row, and lane l its logits l, l + 32, ...
#pragma once
#include "activations.cuh"
#include "rows.cuh"
#include "step.cuh"

constexpr u32 MAX_EXPERTS = 512;
constexpr u32 MAX_TOP_K = 16;

struct Choice {
    u32 expert;
    float weight;
};

INLINE u32 warp_max(u32 x) {
#if TURING
    return warp_reduce(x, Max());
#else
    asm volatile("redux.sync.max.u32 %0, %0, 0xFFFFFFFF;" : "+r"(x));
    return x;
#endif
}

// Bits that order as the floats do. Adding 0 makes −0 tie with it.
INLINE u32 to_ordered(float x) {
    const u32 bits = __float_as_uint(x + 0.0f);
    return bits ^ (int(bits) >> 31 | 1u << 31);
}

INLINE float from_ordered(u32 bits) { return __uint_as_float(bits ^ (int(~bits) >> 31 | 1u << 31)); }

struct Router {
    // A shared expert's logit follows the others.
    Rows logits;
    // How many rows the step has. Any beyond only pad a CUDA graph's batch, and take no expert.
    const u32* live_rows;
    u32 experts;
    u32 top_k;
    u32 renormalizes;
    u32 unused;

    __device__ float shared_weight(u32 row) const { return sigmoid(logits.floats(row)[experts]); }

    // Lane j gets the row's choice number j, as far as `top_k`. If a logit is not finite, the experts are real ones and
    // their weights are NaN.
    __device__ __forceinline__ Choice choose(u32 row) const {
        constexpr int LANE_LOGITS = MAX_EXPERTS / 32;
        // A row is padded to whole k-blocks, so a lane has this many logits of each.
        constexpr int BLOCK_LOGITS = K_BLOCK / 32;
        const u32 lane = threadIdx.x % 32;
        const float* const source = logits.floats(row);
        // 0 stands for an expert that is taken, or does not exist.
        u32 keys[LANE_LOGITS];
        bool is_sound = is_finite(source[logits.width - 1]);
#pragma unroll
        for (int i = 0; i < LANE_LOGITS; i++) {
            const float logit = source[min(lane + 32 * i, experts - 1)];
            is_sound &= is_finite(logit);
            keys[i] = lane + 32 * i < experts ? max(to_ordered(logit), 1u) : 0;
        }

        u32 own_expert = 0;
        u32 own_key = 0;
#pragma unroll 1
        for (u32 rank = 0; rank < top_k; rank++) {
            u32 best_key = 0;
            u32 best = 0;
#pragma unroll
            for (int i = 0; i < LANE_LOGITS; i++) {
                if (i % BLOCK_LOGITS == 0 && 32 * i >= experts) break;
                best = keys[i] > best_key ? i : best;
                best_key = max(best_key, keys[i]);
            }
            const u32 key = warp_max(best_key);
            const u32 expert = ~warp_max(best_key == key ? ~(lane + 32 * best) : 0);
#pragma unroll
            for (int i = 0; i < LANE_LOGITS; i++) {
                if (i % BLOCK_LOGITS == 0 && 32 * i >= experts) break;
                keys[i] = expert - lane == 32 * i ? 0 : keys[i];
            }
            own_expert = lane == rank ? expert : own_expert;
            own_key = lane == rank ? key : own_key;
        }

        const float row_max = from_ordered(__shfl_sync(ALL_LANES, own_key, 0));
        const auto share = [&](u32 key) { return key ? exp2_approx(LOG2_E * (from_ordered(key) - row_max)) : 0; };
        float total = share(own_key);
        if (!renormalizes) {
#pragma unroll
            for (int i = 0; i < LANE_LOGITS; i++) total += share(keys[i]);
        }
        const float weight = share(own_key) * rcp_approx(warp_reduce(total, Sum()));
        return {own_expert, __all_sync(ALL_LANES, is_sound) ? weight : __uint_as_float(0x7FC00000)};
    }
};

// Rows of one expert that a GEMM multiplies together. A row is there once for each of its experts, and in the order of
// these groups it is a sorted row.
struct alignas(16) Group {
    u32 expert;
    // 0 in the entries that a step has no use for.
    u32 rows;
    u32 first_sorted_row;
    // Where the experts' lists name these rows.
    u32 first_listed;
};
