// A decoded token's or a draft's whole attention, in one kernel: rope, the append to the cache, split-k attention and the
// merge. Bound by KV bytes, and at small batches by its round trips to memory.
//
// A block owns 16 queries over some pages, and warp w owns slice w of each page. Each warp has its own ring of cp.async
// stages and its own softmax, so the main loop has no barrier. The last of the parts also takes the span's new tokens.
//
// No block reads a slot that this step writes: new keys and values go from `qkv` to shared memory, and from there to mma
// and to the cache. Nor does another span write to these pages, since the engine shares a page only with later steps. So
// the first pages are requested while the kernel before this one still runs.
#pragma once
#include "attention.cuh"

namespace decode {

constexpr int WARPS = PAGE_SLICES;
constexpr int THREADS = 32 * WARPS;
// Four blocks means 128 registers, so two leave half of an SM to the next kernel. The other head sizes would spill.
constexpr int BLOCKS_PER_SM = DIM == 64 || DIM == 128 ? 4 : 2;
constexpr u32 QUERIES = 16;
// A span has at most 16 rows.
constexpr u32 NEW_SLICES = 2;
// At heads of 64 and 128, 16 to 33 KiB of pages in flight. Turing's copies cannot run in the background.
constexpr int STAGES = TURING ? 1 : sizeof(Slice) < 3072 ? 4 : 2;
// The parts that the last block loads in one round trip.
constexpr int MERGE_BATCH = 16;

// What rope leaves in shared memory.
struct Rotated {
    // Queries 0 to 7 lie where keys would, and 8 to 15 where values would.
    F16Slice queries;
    Slice new_tokens[NEW_SLICES];
};

// One warp's result for one query. Its size puts the next query's on other banks.
struct alignas(16) WarpResult {
    float acc[DIM / 8][8];
    float row_max;
    float row_sum;
    float padding[6];
};

// `lower/attention.rs` has the size.
union Shared {
    struct {
        Slice ring[STAGES][WARPS];
        Rotated rotated;
    } inputs;
    WarpResult results[WARPS][QUERIES / 2];
};

// One query's output over the keys of one task.
struct Part {
    uint4 halves[DIM / 8];
    // log₂ of the sum of its weights, had no maximum been taken off.
    float log_sum;
};

INLINE bool takes_new_tokens(const Task& task) { return task.part == task.parts - 1; }

INLINE u32 count_queries(const Attention& op, const Task& task) { return min(task.rows * op.group - task.first_query, QUERIES); }

// Rotates the task's queries, and the span's keys and values if it takes those. One pass has room for 16 heads.
// It waits for the previous kernel.
INLINE void rotate(Rotated& into, const Attention& op, const Work& task, u32 queries, u32 warp) {
    const u32 heads = queries + (takes_new_tokens(task) ? 2 * task.rows : 0);
    constexpr u32 WARP_HEADS = 32 / HEAD_LANES;
    if (warp * WARP_HEADS >= heads) return wait_for_previous_kernel();
#pragma unroll 1
    for (u32 first = warp * WARP_HEADS; first < heads; first += THREADS / HEAD_LANES) {
        const u32 own = first + threadIdx.x % 32 / HEAD_LANES;
        const Query query(op, task, own);
        const bool is_query = own < queries && query.exists;
        const bool is_new = own >= queries && own < heads;
        // Lanes with no head go through the motions on the first row.
        const u32 token = is_query ? query.token : is_new ? (own - queries) / 2 : 0;
        const u32 side = (own - queries) % 2;
        const u32 index = is_query ? query.head : op.rope.query_heads + side * op.rope.cache.kv_heads + blockIdx.x;
        const Head head(op.rope, task.first_row + token, index, task.first_position + token);
        const u32 grid = head.grid();
        if (is_query) head.store(into.queries, own / SLICE_TOKENS, own % SLICE_TOKENS);
        if (is_new) head.store(into.new_tokens[token / SLICE_TOKENS], side, token % SLICE_TOKENS, grid);
        if (is_query && task.part == 0 && op.rope.queries.data) head.store(op.rope.queries, query.row, query.head);
    }
}

// A warp copies the new tokens of one slice to their slots in the cache.
INLINE void append(const Cache& cache, const Task& task, const Slice& from, u32 first_token) {
    const u32 lane = threadIdx.x % 32;
    const u32 token = first_token + lane % SLICE_TOKENS;
    if (token >= task.rows) return;
    const u32 slot = task.first_position % PAGE_TOKENS + token;
    const u32 page = slot < PAGE_TOKENS ? task.new_pages[0] : task.new_pages[1];
    Slice& into = *cache.slice(page, blockIdx.x, slot / SLICE_TOKENS % PAGE_SLICES);
    uint4* chunks = &into.chunks[lane / SLICE_TOKENS][slot % SLICE_TOKENS];
#pragma unroll
    for (int i = 0; i < Slice::CHUNKS / 2; i++) chunks[32 * i] = (from.chunks[0] + lane)[32 * i];
#if INT8
    if (lane < SLICE_TOKENS) into.grids[slot % SLICE_TOKENS] = from.grids[lane];
#endif
}

// Adds a slice to a warp's result. `sees(r, column)` is the mask.
template <class Sees>
INLINE void attend(OnlineSoftmax<1>& softmax, const F16Slice& queries, const Slice& slice, float scale, Sees sees) {
    const u32 lane = threadIdx.x % 32;
    const u32 query_row = address_in_shared(&queries.chunks[lane / 8 % 2 * F16Slice::CHUNKS + lane / 16][lane % 8]);
    const SliceReader<KEYS> keys(slice);
    // Two sums halve the chain of mma that wait for each other.
    float sums[2][4] = {};
#pragma unroll
    for (int first = 0; first < DIM; first += 32) {
        u32 b[4];
        keys.read(b, first);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            u32 a[4];
            load_fragments<false>(a, query_row + (first / 8 + 2 * i) * MATRIX_BYTES);
            mma(sums[i], a, b[2 * i], b[2 * i + 1]);
        }
    }
    float scores[1][1][4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        scores[0][0][i] = sees(i / 2, lane % 4 * 2 + i % 2) ? sums[0][i] + sums[1][i] : -infinity();
    }
    u32 weights[1][1][2];
    softmax.weigh(weights, scores, scale);

    const SliceReader<VALUES> values(slice);
#pragma unroll
    for (int first = 0; first < DIM; first += 32) {
        u32 b[4];
        values.read(b, first);
#pragma unroll
        for (int i = 0; i < 4; i++) mma_k8(softmax.acc[0][first / 8 + i], weights[0][0], b[i]);
    }
}

// The results of the task and its fellows, as [part][query].
INLINE Part* parts_of(const Attention& op, const Task& task) {
    return static_cast<Part*>(op.parts) + (task.first_part * op.rope.cache.kv_heads + blockIdx.x * task.parts) * QUERIES;
}

// A warp shares its results for queries 0 to 7, or for 8 to 15.
INLINE void share(WarpResult (&results)[QUERIES / 2], const OnlineSoftmax<1>& softmax, bool lower) {
    WarpResult& result = results[threadIdx.x % 32 / 4];
    float2* pairs = reinterpret_cast<float2*>(result.acc) + threadIdx.x % 4;
#pragma unroll
    for (int n = 0; n < DIM / 8; n++) {
        const float(&acc)[4] = softmax.acc[0][n];
        pairs[4 * n] = {lower ? acc[2] : acc[0], lower ? acc[3] : acc[1]};
    }
    const float row_sum = warp_reduce<4>(lower ? softmax.row_sum[0][1] : softmax.row_sum[0][0], Sum());
    if (threadIdx.x % 4 != 0) return;
    result.row_max = lower ? softmax.row_max[0][1] : softmax.row_max[0][0];
    result.row_sum = row_sum;
}

// Eight numbers of a query's output, as a weighted sum.
struct Chunk {
    float acc[8] = {};
    float row_sum = 0;

    __device__ __forceinline__ uint4 rounded(float factor) const {
        return {to_halves(acc[0] * factor, acc[1] * factor), to_halves(acc[2] * factor, acc[3] * factor),
                to_halves(acc[4] * factor, acc[5] * factor), to_halves(acc[6] * factor, acc[7] * factor)};
    }
};

// Merges the warps' results for `count` queries from `first` on, into the output or the task's part. A thread owns a chunk.
INLINE void merge_warps(const Shared& shared, const Attention& op, const Work& task, u32 first, u32 count) {
#pragma unroll 1
    for (u32 item = threadIdx.x; item < count * (DIM / 8); item += THREADS) {
        const u32 own = item / (DIM / 8);
        const u32 chunk = item % (DIM / 8);
        float row_max = NO_SCORE;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) row_max = fmaxf(row_max, shared.results[warp][own].row_max);
        Chunk sum;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            const WarpResult& result = shared.results[warp][own];
            const float weight = exp2_approx(result.row_max - row_max);
            sum.row_sum += weight * result.row_sum;
#pragma unroll
            for (int i = 0; i < 8; i++) sum.acc[i] += weight * result.acc[chunk][i];
        }
        // Under a window, a part may hold no key that this query sees.
        const uint4 halves = sum.rounded(sum.row_sum == 0 && task.parts > 1 ? 0 : __fdividef(1, sum.row_sum));
        if (task.parts == 1) {
            store_output(op, Query(op, task, first + own).output(op), chunk, halves);
            continue;
        }
        Part& part = parts_of(op, task)[task.part * QUERIES + first + own];
        part.halves[chunk] = halves;
        if (chunk == 0) part.log_sum = row_max + __log2f(sum.row_sum);
    }
}

// Merges all the parts, in their order. A thread owns a chunk.
INLINE void merge_parts(const Attention& op, const Work& task, u32 queries) {
#pragma unroll 1
    for (u32 item = threadIdx.x; item < queries * (DIM / 8); item += THREADS) {
        const u32 own = item / (DIM / 8);
        const u32 chunk = item % (DIM / 8);
        const Part* parts = parts_of(op, task) + own;
        Chunk sum;
        float row_max = NO_SCORE;
#pragma unroll 1
        for (u32 first = 0; first < task.parts; first += MERGE_BATCH) {
            float log_sums[MERGE_BATCH];
            uint4 halves[MERGE_BATCH];
            // A batch past the end loads the last part again, since a guard on each load could make them wait in turn. The
            // sums are needed first and loaded last, so the first wait finds every load on its way.
            const auto part = [&](int i) { return parts + min(first + i, task.parts - 1) * QUERIES; };
#pragma unroll
            for (int i = 0; i < MERGE_BATCH; i++) halves[i] = load_volatile(part(i)->halves + chunk);
#pragma unroll
            for (int i = 0; i < MERGE_BATCH; i++) log_sums[i] = load_volatile(&part(i)->log_sum);
            float new_max = row_max;
#pragma unroll
            for (int i = 0; i < MERGE_BATCH; i++) new_max = fmaxf(new_max, log_sums[i]);
            const float factor = exp2_approx(row_max - new_max);
            row_max = new_max;
            sum.row_sum *= factor;
#pragma unroll
            for (int j = 0; j < 8; j++) sum.acc[j] *= factor;
#pragma unroll
            for (int i = 0; i < MERGE_BATCH; i++) {
                const float weight = first + i < task.parts ? exp2_approx(log_sums[i] - row_max) : 0;
                const u32 pairs[4] = {halves[i].x, halves[i].y, halves[i].z, halves[i].w};
                sum.row_sum += weight;
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    const float2 pair = widen_pair(pairs[j]);
                    sum.acc[2 * j] += weight * pair.x;
                    sum.acc[2 * j + 1] += weight * pair.y;
                }
            }
        }
        store_output(op, Query(op, task, own).output(op), chunk, sum.rounded(__fdividef(1, sum.row_sum)));
    }
}

KERNEL(THREADS, BLOCKS_PER_SM) attention_decode(const Attention op) {
    extern __shared__ uint4 memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const u32 warp = uniform_warp();
    const u32 lane = threadIdx.x % 32;
    const Work task(op);
    // ptxas moves no load of the task down past this, where it would cost a round trip of its own.
    __syncwarp();
    // At heads of 128 before sm_90, leaving here would make ptxas load the task in two round trips.
    constexpr bool LEAVES_EARLY = DIM != 128 || __CUDA_ARCH__ >= 900;
    if (LEAVES_EARLY && task.rows == 0) return wait_for_previous_kernel();

    // Every call commits a group, even an empty one, so that the wait for a page is always the same.
    const auto request = [&](u32 page, u32 id) {
        const bool is_live = task.reads(task.page_start(page) + warp * SLICE_TOKENS + lane % SLICE_TOKENS);
        if (page < task.pages) {
            request_slice(&shared.inputs.ring[page % STAGES][warp], op.rope.cache.slice(id, blockIdx.x, warp), is_live);
        }
        cp_async_commit();
    };
#pragma unroll
    for (int page = 0; page < STAGES; page++) request(page, task.first_pages[page]);
    // Each lane holds the id of one of the next 32 pages to request.
    const auto ids_from = [&](u32 page) {
        return page + lane < task.pages ? load_volatile(op.step + task.page_table + page + lane) : 0;
    };
    u32 ids = ids_from(STAGES);
    if (!LEAVES_EARLY && task.rows == 0) return;

    Rotated& rotated = shared.inputs.rotated;
#pragma unroll
    for (u32 first = 0; first < sizeof(Rotated) / sizeof(uint4); first += THREADS) {
        if (first + threadIdx.x < sizeof(Rotated) / sizeof(uint4)) reinterpret_cast<uint4*>(&rotated)[first + threadIdx.x] = {};
    }
    const u32 queries = count_queries(op, task);
    const u32 last_keys[2] = {Query(op, task, lane / 4).last_key, Query(op, task, lane / 4 + 8).last_key};
    __syncthreads();
    rotate(rotated, op, task, queries, warp);
    __syncthreads();

    // The first warps attend to the new tokens, so the last ones append them.
    const bool appends = takes_new_tokens(task) && task.first_query == 0 && warp >= WARPS - NEW_SLICES;
    if (appends) append(op.rope.cache, task, rotated.new_tokens[warp % NEW_SLICES], warp % NEW_SLICES * SLICE_TOKENS);
    const bool has_new_slice = takes_new_tokens(task) && warp * SLICE_TOKENS < task.rows;

    const float scale = op.softmax_scale * LOG2_E;
    OnlineSoftmax<1> softmax;
#pragma unroll 1
    for (u32 page = 0; page < task.pages + has_new_slice; page++) {
        const bool is_new = page == task.pages;
        const u32 start = (is_new ? task.first_position : task.page_start(page)) + warp * SLICE_TOKENS;
        const u32 end = is_new ? NONE : task.first_position;
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        const Slice& slice = is_new ? rotated.new_tokens[warp] : shared.inputs.ring[page % STAGES][warp];
        attend(softmax, rotated.queries, slice, scale,
               [&](int r, u32 column) { return start + column < end && last_keys[r] - (start + column) < op.window; });
        __syncwarp();
        request(page + STAGES, __shfl_sync(ALL_LANES, ids, page));
        if (page % 32 == 31) ids = ids_from(page + 1 + STAGES);
    }

#pragma unroll 1
    for (u32 first = 0; first < queries; first += QUERIES / 2) {
        __syncthreads();
        share(shared.results[warp], softmax, first > 0);
        __syncthreads();
        merge_warps(shared, op, task, first, min(queries - first, QUERIES / 2));
    }
    if (task.parts == 1) return;
    u32* arrivals = op.arrivals + task.first_part * op.rope.cache.kv_heads + blockIdx.x;
    // Keeping `queries` until here would make the merge spill on sm_120.
    if (is_last_to_arrive(arrivals, task.parts)) merge_parts(op, task, count_queries(op, task));
}

}  // namespace decode
