// Chooses each pick's token from its logits, as core's `sampling` defines it. Bound by one SM's reading of the row, so it
// reads the row twice: once to find a floor that all useful tokens reach, and once to list those.
//
// A block of threads owns one pick. With a screened head the logits are int4 scores; each plus a margin is a ceiling on
// the true logit, and listed tokens are rescored from the f16 head. The list's order varies from run to run, so sums
// over it are integers.
#include "matrix.cuh"
#include "step.cuh"

constexpr int THREADS = 512;
// The row is dealt into this many hands. The k-th best of the hands' best is a floor for the k best of all.
constexpr int HANDS = 128;
constexpr int TOKEN_BITS = 22;
constexpr u32 TOKEN_MASK = (1 << TOKEN_BITS) - 1;
constexpr float MARGIN_DEVIATIONS = 6;

struct Select {
    Rows logits, input;
    Norm norm;
    Matrix head;
    // Each token's rounding step, padded as a row is. Null if the logits are exact.
    const float* steps;
    const u32* step;
    const Choice* choices;
    // Room for a padded row of candidates for each pick.
    u64* lists;
    // NONE if a logit is not finite or no token is allowed.
    u32* tokens;
};

// A candidate is one integer that sorts by logit, then lowest token first. 0 is no candidate.
INLINE u64 candidate(float logit, u32 token) {
    u32 bits = __float_as_uint(logit + 0.0f);
    return u64(bits >> 31 ? ~bits : bits | 0x80000000) << TOKEN_BITS | (~token & TOKEN_MASK);
}

INLINE u32 token_of(u64 candidate) { return ~u32(candidate) & TOKEN_MASK; }

INLINE float logit_of(u64 candidate) {
    u32 bits = candidate >> TOKEN_BITS;
    return __uint_as_float(bits >> 31 ? bits & 0x7FFFFFFF : ~bits);
}

INLINE float penalize(const Penalty& penalty, float logit) {
    float scaled = logit > 0 ? logit / penalty.repetition : logit * penalty.repetition;
    return fminf(fmaxf(scaled + penalty.offset, -MAX_FLOAT), MAX_FLOAT);
}

// The highest cut that leaves at least `wanted` of weight at or above it, or the lowest candidate if none does.
template <class Weigh> INLINE u64 cut(const u64* list, u32 count, u64 wanted, Weigh weigh) {
    if (count <= 2 * HANDS) {
        u64 own = threadIdx.x < count ? list[threadIdx.x] : ~0ull, above = 0;
#pragma unroll 1
        for (u32 i = 0; i < count && threadIdx.x < count; i++) above += list[i] > own ? weigh(list[i]) : 0;
        return block_reduce<THREADS>(above < wanted ? own : ~0ull, Min());
    }
    u64 found = 0;
#pragma unroll 1
    for (int bit = 31 + TOKEN_BITS; bit >= 0; bit--) {
        u64 trial = found | 1ull << bit, weight = 0;
#pragma unroll 1
        for (u32 i = threadIdx.x; i < count; i += THREADS) weight += list[i] >= trial ? weigh(list[i]) : 0;
        weight = block_reduce<THREADS>(weight, Sum());
        if (weight >= wanted) found = trial;
        if (weight == wanted) break;
    }
    return found;
}

INLINE u64 greatest(const u64* list, u32 count) {
    u64 best = 0;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count; i += THREADS) best = max(best, list[i]);
    return block_reduce<THREADS>(best, Max());
}

// Gumbel noise from SplitMix64. It works from 1 − u, where f32 has the precision that winners need.
INLINE float noise(u64 key, u32 token) {
    u64 bits = key + (token + 1ull) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    float rest = (float(~u32((bits ^ bits >> 31) >> 32)) + 0.5f) * 0x1p-32f;
    return -logf(-log1pf(-fminf(rest, 0x1.FFFFFEp-1f)));
}

// One pick's logits, as its choice sees them.
struct Row {
    const Select& op;
    const Choice choice;
    float* logits;
    // The normalised input, if screened.
    const uint4* input;
    float margin;

    __device__ const Penalty* penalties() const { return reinterpret_cast<const Penalty*>(op.step + choice.penalties); }

    // Penalties act on ceilings, and `scan` adds the margin again.
    __device__ void apply_penalties() const {
#pragma unroll 1
        for (u32 i = threadIdx.x; i < choice.penalty_count; i += THREADS) {
            const Penalty penalty = penalties()[i];
            if (penalty.token >= op.logits.width || !is_finite(logits[penalty.token])) continue;
            float slack = op.steps ? margin * op.steps[penalty.token] : 0;
            logits[penalty.token] = penalize(penalty, logits[penalty.token] + slack) - slack;
        }
        __syncthreads();
    }

    // Visits this thread's allowed tokens with their ceilings. Returns whether all of its logits are finite.
    template <class Visit> __device__ __forceinline__ bool scan(Visit visit) const {
        bool finite = true;
#pragma unroll 4
        for (u32 first = 4 * threadIdx.x; first < op.logits.width; first += 4 * THREADS) {
            float4 x = *reinterpret_cast<const float4*>(logits + first);
            float4 step = op.steps ? __ldg(reinterpret_cast<const float4*>(op.steps + first)) : float4{0, 0, 0, 0};
            u32 word = first / 32;
            u32 allowed = choice.mask == NONE ? ~0u : word < choice.mask_words ? __ldg(op.step + choice.mask + word) : 0;
            // Explicitly fused, so that both scans round alike.
            float ceilings[4] = {fmaf(margin, step.x, x.x), fmaf(margin, step.y, x.y), fmaf(margin, step.z, x.z),
                                 fmaf(margin, step.w, x.w)};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                finite &= is_finite(ceilings[i]);
                if (first + i < op.logits.width && allowed >> (first % 32 + i) & 1) visit(first + i, ceilings[i]);
            }
        }
        return finite;
    }

    // Gives the listed candidates from `lowest` up their true logits, a warp to each. The rest become the highest
    // possible integer, so that they drop out of a minimum.
    __device__ __forceinline__ void rescore(u64* list, u32 count, u64 lowest) const {
#pragma unroll 1
        for (u32 i = threadIdx.x / 32; i < count; i += THREADS / 32) {
            const u64 old = list[i];
            const u32 token = token_of(old);
            const WeightRow weights(op.head, token);
            float sum = 0;
#pragma unroll 2
            for (u32 at = threadIdx.x % 32; old >= lowest && at < op.input.padded() / 8; at += 32) {
                float w[8], x[8];
                from_halves(__ldg(&weights.halves(8 * at)), w);
                from_halves(input[at], x);
#pragma unroll
                for (int j = 0; j < 8; j++) sum += w[j] * x[j];
            }
            sum = warp_reduce(sum, Sum());
            __syncwarp();
            if (threadIdx.x % 32 == 0) list[i] = old >= lowest ? candidate(with_penalty(token, sum), token) : ~0ull;
        }
        __syncthreads();
    }

    __device__ float with_penalty(u32 token, float logit) const {
        u32 low = 0;
        for (u32 high = choice.penalty_count; low < high;) {
            u32 middle = (low + high) / 2;
            if (penalties()[middle].token < token) low = middle + 1;
            else high = middle;
        }
        return low < choice.penalty_count && penalties()[low].token == token ? penalize(penalties()[low], logit) : logit;
    }
};

// The margin for a rounding step of 1. Rounding errors are spread evenly, so their deviation is 1 / √12.
INLINE float margin_for(const uint4* input, u32 padded) {
    float squares = 0, x[8];
#pragma unroll 1
    for (u32 at = threadIdx.x; at < padded / 8; at += THREADS) {
        from_halves(input[at], x);
#pragma unroll
        for (int i = 0; i < 8; i++) squares += x[i] * x[i];
    }
    return MARGIN_DEVIATIONS * sqrtf(block_reduce<THREADS>(squares, Sum()) / 12);
}

INLINE u32 choose(const Select& op) {
    extern __shared__ uint4 input[];
    __shared__ u64 hands[HANDS];
    __shared__ u32 listed;
    Row row = {op, op.choices[blockIdx.x], op.logits.floats(blockIdx.x), input, 0};
    const Choice& choice = row.choice;
    if (op.steps) {
        row_to_half<THREADS>(op.input, blockIdx.x, op.norm, input);
        __syncthreads();
        row.margin = margin_for(input, op.input.padded());
    }
    row.apply_penalties();

    float own_best = -MAX_FLOAT;
    u32 own_token = NONE;
    const bool finite = row.scan([&](u32 token, float ceiling) {
        if (ceiling > own_best || own_token == NONE) own_best = ceiling, own_token = token;
    });
    const u64 of_hand = warp_reduce<THREADS / HANDS>(own_token == NONE ? 0 : candidate(own_best, own_token), Max());
    if (threadIdx.x % (THREADS / HANDS) == 0) hands[threadIdx.x / (THREADS / HANDS)] = of_hand;
    if (threadIdx.x == 0) listed = 0;
    if (__syncthreads_or(!finite)) return NONE;
    u64 best = greatest(hands, HANDS);
    if (best == 0) return NONE;
    if (choice.shortlist == 1 && !op.steps) return token_of(best);

    auto one = [](u64) { return 1ull; };
    auto log_odds = [&](float logit) { return (logit - logit_of(best)) / choice.temperature; };
    auto odds = [&](float logit) { return __float2ull_rn(__expf(log_odds(logit)) * 0x1p40f); };
    const bool nucleus_of_all = choice.shortlist == 0 && choice.top_p < 1;
    float floor = -MAX_FLOAT;
    if (nucleus_of_all) {
        // Tokens this unlikely cannot together fill the tail that is cut.
        floor = logit_of(best) + choice.temperature * __logf((1 - choice.top_p) / op.logits.width);
    } else if (choice.shortlist > 0 && choice.shortlist <= HANDS) {
        const u64 ceiling = cut(hands, HANDS, choice.shortlist, one);
        u64 lowest = ceiling;
        if (lowest != 0 && op.steps) {
            row.rescore(hands, HANDS, lowest);
            lowest = block_reduce<THREADS>(hands[threadIdx.x % HANDS], Min());
        }
        // Never above the ceiling that gave it, so the shortlist is full even if a margin fell short.
        if (lowest != 0) floor = fminf(logit_of(lowest), logit_of(ceiling));
    }

    u64* list = op.lists + u64(blockIdx.x) * op.logits.padded();
    u64 total = 0;
    row.scan([&](u32 token, float ceiling) {
        if (ceiling >= floor) list[atomicAdd(&listed, 1)] = candidate(ceiling, token);
        if (nucleus_of_all) total += odds(ceiling);
    });
    __syncthreads();
    const u32 count = listed;
    if (op.steps) {
        row.rescore(list, count, 0);
        best = greatest(list, count);
    }
    if (choice.shortlist == 1) return token_of(best);

    u64 lowest = choice.shortlist > 0 ? cut(list, count, choice.shortlist, one) : 0;
    if (choice.top_p < 1) {
        auto weigh = [&](u64 entry) { return entry >= lowest ? odds(logit_of(entry)) : 0; };
#pragma unroll 1
        for (u32 i = threadIdx.x; i < count && !nucleus_of_all; i += THREADS) total += weigh(list[i]);
        u64 wanted = __double2ull_ru(double(block_reduce<THREADS>(total, Sum())) * choice.top_p);
        lowest = max(lowest, cut(list, count, max(wanted, 1ull), weigh));
    }
    u64 winner = 0;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < count; i += THREADS) {
        const u32 token = token_of(list[i]);
        const float score = log_odds(logit_of(list[i]));
        if (list[i] >= lowest && score >= choice.log_min_p) winner = max(winner, candidate(score + noise(choice.key, token), token));
    }
    return token_of(block_reduce<THREADS>(winner, Max()));
}

KERNEL(THREADS, 1) select_token(const Select op) {
    const u32 token = choose(op);
    if (threadIdx.x == 0) op.tokens[blockIdx.x] = token;
}
