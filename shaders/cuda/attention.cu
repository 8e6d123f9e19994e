// Attention over the paged cache, built for each padded head size DIM. Decoding is bound by KV bytes, prompts by
// the L1 cache and tensor cores.
//
// A warp owns one task: 16 queries that share a KV head, over a range of pages, with an online softmax. Queries are
// mma's rows, so all the heads of a group share each load. Keys and values go from memory to registers in 16-byte loads,
// with no shared memory or barrier. A decoded token's pages are split over many tasks, which `join` then merges.
#include "rows.cuh"
#include "step.cuh"

constexpr int WARPS = 4;
// Finite, so that a row with nothing to see yet subtracts to 0 and not to NaN.
constexpr float NOTHING_YET = -1e30f;

// Queries of one span, counted token by token and then head by head.
struct Task {
    // A row sees as far as its position, which stops at the last.
    u32 first_row, first_position, last_position;
    u32 first_query, end_query;
    // Where the span's page table is, in words from the start of the step's buffer. An empty range is no task.
    u32 page_table, first_page, end_page;
    // Where its partial result goes, or NONE if it covers all pages.
    u32 part;
};

// A decoded row whose pages were split. No parts is no row.
struct Split {
    u32 row, first_part, parts;
};

// One head's result over some pages, not yet divided by `total`. Scores are in powers of two.
struct Part {
    float mix[DIM];
    float highest, total;
};

struct Attention {
    Rows queries, output;
    Cache cache;
    const u32* step;
    const Task* tasks;
    const Split* splits;
    // The first query head of each KV head, and then the number of query heads.
    const u32* first_heads;
    // [part][query head].
    Part* parts;
    u32 task_count;
    // The most query heads that a KV head has.
    u32 group;
};

KERNEL(32 * WARPS, 2) attend(const Attention op) {
    const u32 index = blockIdx.x * WARPS + threadIdx.x / 32, kv_head = blockIdx.y, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    if (index >= op.task_count) return;
    const Task task = op.tasks[index];
    if (task.first_page == task.end_page) return;
    const u32 head_dim = op.cache.head_dim;
    const u32 last_position = min(task.first_position + (task.end_query - 1) / op.group, task.last_position);

    // Index 0 is the lane's upper query and 1 its lower. Those that do not exist are zeros.
    u32 row[2], head[2], position[2], queries[DIM / 16][4];
    bool exists[2];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        u32 query = task.first_query + g + 8 * r;
        row[r] = task.first_row + query / op.group;
        position[r] = min(task.first_position + query / op.group, last_position);
        head[r] = op.first_heads[kv_head] + query % op.group;
        exists[r] = query < task.end_query && head[r] < op.first_heads[kv_head + 1];
        const float* numbers = op.queries.floats(row[r]) + head[r] * head_dim;
#pragma unroll
        for (int pair = 0; pair < DIM / 8; pair++) {
            u32 at = pair / 4 * 32 + 8 * t + pair % 4 * 2;
            float2 x = exists[r] && at < head_dim ? *reinterpret_cast<const float2*>(numbers + at) : float2{0, 0};
            queries[pair / 2][pair % 2 * 2 + r] = to_halves(x.x, x.y);
        }
    }

    const float scale = rsqrtf(float(head_dim)) * 1.4426950409f;
    float mix[DIM / 8][4] = {}, highest[2] = {NOTHING_YET, NOTHING_YET}, total[2] = {};
#pragma unroll 1
    for (u32 page = task.first_page; page < task.end_page; page++) {
        const uint4* keys = reinterpret_cast<const uint4*>(op.cache.keys(op.step[task.page_table + page], kv_head, DIM));
        const uint4* values = keys + PAGE_TOKENS * DIM / 8;

        // Columns are matched to tokens so that the lane ends up with the scores of tokens 8t to 8t + 7, in order.
        float scores[4][4] = {};
#pragma unroll
        for (int step = 0; step < DIM / 32; step++) {
#pragma unroll
            for (int pair = 0; pair < 4; pair++) {
                uint4 key = __ldg(keys + (g / 2 * 8 + 2 * pair + g % 2) * (DIM / 8) + 4 * step + t);
                mma(scores[pair], queries[2 * step], key.x, key.y);
                mma(scores[pair], queries[2 * step + 1], key.z, key.w);
            }
        }

        const u32 first_token = page * PAGE_TOKENS + 8 * t;
        u32 odds[2][4];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float x[8], best = highest[r];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                x[i] = first_token + i <= position[r] ? scores[i / 2][2 * r + i % 2] * scale : -MAX_FLOAT;
                best = fmaxf(best, x[i]);
            }
            best = warp_reduce<4>(best, Max());
            float fade = exp2_approx(highest[r] - best);
            highest[r] = best;
            total[r] *= fade;
#pragma unroll
            for (int i = 0; i < 8; i++) total[r] += x[i] = exp2_approx(x[i] - best);
#pragma unroll
            for (int pair = 0; pair < 4; pair++) odds[pair / 2][pair % 2 * 2 + r] = to_halves(x[2 * pair], x[2 * pair + 1]);
#pragma unroll
            for (int n = 0; n < DIM / 8; n++) mix[n][2 * r] *= fade, mix[n][2 * r + 1] *= fade;
        }

        // Slots past the last token may hold an earlier sequence's NaN, and zero times NaN is not zero.
        u32 live[4];
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            u32 token = first_token + 2 * pair;
            live[pair] = token < last_position ? 0xFFFFFFFF : token == last_position ? 0xFFFF : 0;
        }
#pragma unroll
        for (int n = 0; n < DIM / 8; n++) {
            uint4 value = __ldg(values + 32 * n + 4 * g + t);
            mma(mix[n], odds[0], value.x & live[0], value.y & live[1]);
            mma(mix[n], odds[1], value.z & live[2], value.w & live[3]);
        }
    }

#pragma unroll
    for (int r = 0; r < 2; r++) total[r] = warp_reduce<4>(total[r], Sum());
#pragma unroll
    for (int r = 0; r < 2; r++) {
        if (!exists[r]) continue;
        if (task.part != NONE) {
            Part& part = op.parts[task.part * op.first_heads[op.cache.kv_heads] + head[r]];
            if (t == 0) part.highest = highest[r], part.total = total[r];
#pragma unroll
            for (int n = 0; n < DIM / 8; n++) *reinterpret_cast<float2*>(part.mix + 8 * n + 2 * t) = {mix[n][2 * r], mix[n][2 * r + 1]};
            continue;
        }
        const float share = 1 / total[r];
#pragma unroll
        for (int n = 0; n < DIM / 8; n++) {
            const u32 at = 8 * n + 2 * t, column = head[r] * head_dim + at;
            const float2 x = {mix[n][2 * r] * share, mix[n][2 * r + 1] * share};
            if (at >= head_dim) break;
            if (op.output.is_half) *reinterpret_cast<u32*>(op.output.halves(row[r]) + column) = to_halves(x.x, x.y);
            else *reinterpret_cast<float2*>(op.output.floats(row[r]) + column) = x;
        }
    }
}

// A block of threads merges one head of one split row, which has at most 64 parts. A thread owns one number.
KERNEL(DIM) join(const Attention op) {
    __shared__ float shares[64];
    const Split split = op.splits[blockIdx.x];
    if (split.parts == 0) return;
    const u32 head = blockIdx.y, heads = gridDim.y, own = threadIdx.x;
    const Part* parts = op.parts + split.first_part * heads + head;
    if (own < 32) {
        float highest[2] = {NOTHING_YET, NOTHING_YET}, total[2] = {};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            u32 part = own + 32 * i;
            if (part < split.parts) highest[i] = parts[part * heads].highest, total[i] = parts[part * heads].total;
        }
        float best = warp_reduce(fmaxf(highest[0], highest[1]), Max());
        float fade[2] = {exp2_approx(highest[0] - best), exp2_approx(highest[1] - best)};
        float share = 1 / warp_reduce(total[0] * fade[0] + total[1] * fade[1], Sum());
        shares[own] = fade[0] * share, shares[own + 32] = fade[1] * share;
    }
    __syncthreads();
    float sum = 0;
#pragma unroll 8
    for (u32 part = 0; part < split.parts; part++) sum += parts[part * heads].mix[own] * shares[part];
    if (own < op.cache.head_dim) op.output.store(split.row, head * op.cache.head_dim + own, sum);
}
