// What the two attention kernels share: their tasks, the mask and the online softmax.
//
// Queries are mma's rows, counted token by token and then head by head within a KV head's group, so a group shares each
// load. Block (x, y) takes task y for KV head x.
#pragma once
#include "rope.cuh"

// The row_max of a row that has seen no key. Finite, so that it subtracts to 0 and not to NaN.
constexpr float NO_SCORE = -1e30f;

// Some queries of one span, over some of its keys.
struct alignas(16) Task {
    // The span. No rows is no task. Under full attention, a chunk counts as its sequence's last.
    u32 first_row;
    u32 first_position;
    u32 rows;
    u32 first_query;
    // The positions that it reads from the cache, and how many pages they lie in.
    u32 first_key;
    u32 keys;
    u32 pages;
    // Where the ids of those pages are, in words from the start of the step's buffer.
    u32 page_table;
    // The first of those ids again, which saves a dependent load.
    u32 first_pages[4];

    // The rest is for decode. The task is number `part` of `parts` that have the same queries.
    u32 part;
    u32 parts;
    // Where the first of them puts its result.
    u32 first_part;
    // The ids of the pages of the span's first and last rows.
    u32 new_pages[2];
    u32 unused[3];

    // The position at which its page number `page` starts.
    __device__ u32 page_start(u32 page) const { return (first_key / PAGE_TOKENS + page) * PAGE_TOKENS; }
    __device__ bool reads(u32 position) const { return position - first_key < keys; }
};

struct Attention {
    Rope rope;
    Rows output;
    const u32* step;
    const Task* tasks;
    // The first query head of each KV head, and then the number of query heads.
    const u32* first_heads;
    // Decode's scratch: 16 `Part`s for each part and KV head, and a count of arrivals, which starts and ends at 0.
    void* parts;
    u32* arrivals;
    // The most query heads that a KV head has.
    u32 group;
    // How far past its own position a query sees, within its span.
    u32 lookahead;
    // A query sees keys less than this far behind its last. A later key's distance wraps to 2³¹ or more.
    u32 window;
    float softmax_scale;
};

// The block's task, and the query heads of its KV head: all in one round trip.
struct Work : Task {
    u32 first_head;
    u32 end_head;

    __device__ Work(const Attention& op) {
        uint4* chunks = reinterpret_cast<uint4*>(static_cast<Task*>(this));
        const uint4* from = reinterpret_cast<const uint4*>(op.tasks + blockIdx.y);
#pragma unroll
        for (int i = 0; i < sizeof(Task) / sizeof(uint4); i++) chunks[i] = load_volatile(from + i);
        first_head = load_volatile(op.first_heads + blockIdx.x);
        end_head = load_volatile(op.first_heads + blockIdx.x + 1);
    }
};

struct Query {
    // Within the span.
    u32 token;
    u32 row;
    u32 head;
    // The last position that it sees.
    u32 last_key;
    // One that is past the span's end, or past the heads of a small group, only fills a tile.
    bool exists;

    // The task's query number `index`.
    __device__ Query(const Attention& op, const Work& task, u32 index) {
        token = (task.first_query + index) / op.group;
        row = task.first_row + token;
        head = task.first_head + (task.first_query + index - token * op.group);
        last_key = task.first_position + min(token + op.lookahead, task.rows - 1);
        exists = token < task.rows && head < task.end_head;
    }

    // Where its output starts, in numbers, or NONE.
    __device__ u32 output(const Attention& op) const {
        return exists ? row * op.output.padded() + head * op.rope.cache.head_dim : NONE;
    }
};

// Writes 8 numbers of the output that starts at `start`, as far as the head goes.
INLINE void store_output(const Attention& op, u32 start, u32 chunk, uint4 halves) {
    const u32 head_dim = op.rope.cache.head_dim;
    if (start == NONE || 8 * chunk >= head_dim) return;
    const u32 at = start + 8 * chunk;
    if (op.output.is_half && head_dim % 8 == 0) {
        *reinterpret_cast<uint4*>(op.output.halves(0) + at) = halves;
        return;
    }
#pragma unroll 1
    for (u32 i = 0; i < min(8, head_dim - 8 * chunk); i += 2) {
        if (op.output.is_half) *reinterpret_cast<u32*>(op.output.halves(0) + at + i) = halves.x;
        else *reinterpret_cast<float2*>(op.output.floats(0) + at + i) = widen_pair(halves.x);
        halves = {halves.y, halves.z, halves.w, 0};
    }
}

// A warp's running result for M_TILES tiles of 16 queries. Of each tile a lane has rows g and g + 8, indexed by r.
template <int M_TILES> struct OnlineSoftmax {
    // Not yet divided by the sum.
    float acc[M_TILES][DIM / 8][4] = {};
    // In powers of two. It may trail the true maximum by up to `SLACK`.
    float row_max[M_TILES][2];
    // Over the lane's own columns.
    float row_sum[M_TILES][2] = {};

    // Weights of up to 2⁸ fit f16 as well as any. With that much slack, few pages need a rescale.
    static constexpr float SLACK = 8;

    __device__ OnlineSoftmax() {
#pragma unroll
        for (int i = 0; i < 2 * M_TILES; i++) row_max[i / 2][i % 2] = NO_SCORE;
    }

    // Turns the scores of N_TILES × 8 keys into weights, as mma's A operands. A masked score is minus infinity.
    template <int N_TILES>
    __device__ __forceinline__ void weigh(u32 (&weights)[M_TILES][N_TILES][2], const float (&scores)[M_TILES][N_TILES][4],
                                          float scale) {
        float lane_max[M_TILES][2];
        bool outgrows = false;
#pragma unroll
        for (int m = 0; m < M_TILES; m++) {
#pragma unroll
            for (int r = 0; r < 2; r++) {
                lane_max[m][r] = scores[m][0][2 * r];
#pragma unroll
                for (int i = 1; i < 2 * N_TILES; i++) lane_max[m][r] = fmaxf(lane_max[m][r], scores[m][i / 2][2 * r + i % 2]);
                outgrows |= fmaf(lane_max[m][r], scale, -row_max[m][r]) > SLACK;
            }
        }
        if (__builtin_expect(__any_sync(ALL_LANES, outgrows), false)) rescale(lane_max, scale);
#pragma unroll
        for (int m = 0; m < M_TILES; m++) {
#pragma unroll
            for (int i = 0; i < 2 * N_TILES; i++) {
                const int r = i % 2;
                const float low = exp2_approx(fmaf(scores[m][i / 2][2 * r], scale, -row_max[m][r]));
                const float high = exp2_approx(fmaf(scores[m][i / 2][2 * r + 1], scale, -row_max[m][r]));
                row_sum[m][r] += low + high;
                weights[m][i / 2][r] = to_halves(low, high);
            }
        }
    }

    __device__ __forceinline__ void rescale(const float (&lane_max)[M_TILES][2], float scale) {
        const auto greater = [](float a, float b) { return fmaxf(a, b); };
#pragma unroll
        for (int m = 0; m < M_TILES; m++) {
#pragma unroll
            for (int r = 0; r < 2; r++) {
                const float new_max = fmaxf(row_max[m][r], warp_reduce<4>(lane_max[m][r], greater) * scale);
                const float factor = exp2_approx(row_max[m][r] - new_max);
                row_max[m][r] = new_max;
                row_sum[m][r] *= factor;
#pragma unroll
                for (int i = 0; i < DIM / 4; i++) acc[m][i / 2][2 * r + i % 2] *= factor;
            }
        }
    }
};
