// What comes before and after `experts_gemm`: grouping rows by expert, and adding up each row's results. Both are bound
// by the bytes of their rows, and a thread block owns one row.
//
// Atomics hand out the places in the groups, so their order differs from run to run. No result does: a GEMM sums a row
// alike in any place, and a row's results are added in the order of its choices.
//
// module experts for sm_75 sm_80 sm_90
#include "router.cuh"

constexpr int THREADS = 256;

struct alignas(16) Assignment {
    Choice choice;
    // Among the expert's rows.
    u32 place;
};

struct Routes {
    // [row][choice].
    Assignment* assignments;
    // Each expert's first sorted row.
    u32* starts;
};

struct Route {
    Router router;
    Routes routes;
    Rows input;
    // The input, normalised and in f16.
    Rows normed;
    Norm norm;
    // Each expert's rows so far, and then the blocks that are done. All are 0 between launches.
    u32* counts;
    // [expert][place] of rows. An expert has room for all of the launch's.
    u32* lists;
    Group* groups;
    u32 max_groups;
    u32 group_rows;
};

// Cuts each expert's rows into groups.
INLINE void make_groups(const Route& op) {
    __shared__ u32 sorted_rows;
    __shared__ u32 groups;
    if (threadIdx.x == 0) sorted_rows = groups = 0;
    __syncthreads();
#pragma unroll 1
    for (u32 expert = threadIdx.x; expert < op.router.experts; expert += THREADS) {
        const u32 rows = op.counts[expert];
        op.counts[expert] = 0;
        const u32 start = atomicAdd(&sorted_rows, rows);
        op.routes.starts[expert] = start;
        Group* group = op.groups + atomicAdd(&groups, (rows + op.group_rows - 1) / op.group_rows);
#pragma unroll 1
        for (u32 place = 0; place < rows; place += op.group_rows) {
            *group++ = {expert, min(op.group_rows, rows - place), start + place, expert * gridDim.x + place};
        }
    }
    __syncthreads();
#pragma unroll 1
    for (u32 group = groups + threadIdx.x; group < op.max_groups; group += THREADS) op.groups[group] = {};
}

// The last block to arrive makes the groups.
KERNEL(THREADS) experts_route(const Route op) {
    const u32 row = blockIdx.x;
    const bool is_live = row < *op.router.live_rows;
    wait_for_previous_kernel();
    if (is_live && uniform_warp() == 0) {
        const Choice choice = op.router.choose(row);
        if (threadIdx.x < op.router.top_k) {
            const u32 place = atomicAdd(op.counts + choice.expert, 1);
            op.lists[choice.expert * gridDim.x + place] = row;
            op.routes.assignments[row * op.router.top_k + threadIdx.x] = {choice, place};
        }
    }
    if (is_live) row_to_half<THREADS>(op.input, row, op.norm, op.normed.halves(row));
    if (is_last_to_arrive(op.counts + MAX_EXPERTS, gridDim.x)) make_groups(op);
}

struct Combine {
    Router router;
    Routes routes;
    // By sorted row.
    Rows results;
    // What a shared expert gave. Without one, `data` is null.
    Rows shared;
    Rows output;
    u32 residual;
    u32 unused;
};

// A thread owns four numbers, and the grid's second axis goes along the row.
KERNEL(THREADS) experts_combine(const Combine op) {
    __shared__ const float4* results[MAX_TOP_K];
    __shared__ float weights[MAX_TOP_K];
    const u32 row = blockIdx.x;
    if (row >= *op.router.live_rows) return wait_for_previous_kernel();
    if (threadIdx.x < op.router.top_k) {
        const Assignment own = op.routes.assignments[row * op.router.top_k + threadIdx.x];
        results[threadIdx.x] = reinterpret_cast<const float4*>(op.results.floats(op.routes.starts[own.choice.expert] + own.place));
        weights[threadIdx.x] = own.choice.weight;
    }
    __syncthreads();
    wait_for_previous_kernel();

    const u32 i = blockIdx.y * THREADS + threadIdx.x;
    if (4 * i >= op.output.width) return;
    float4* const output = reinterpret_cast<float4*>(op.output.floats(row)) + i;
    const float4 residual = load_or_zero(output, op.residual);
    float4 sum = {};
    const auto add = [&](float4 x, float weight) {
        sum = {fmaf(weight, x.x, sum.x), fmaf(weight, x.y, sum.y), fmaf(weight, x.z, sum.z), fmaf(weight, x.w, sum.w)};
    };
    if (op.shared.data) add(reinterpret_cast<const float4*>(op.shared.floats(row))[i], op.router.shared_weight(row));
#pragma unroll 8
    for (u32 rank = 0; rank < op.router.top_k; rank++) add(results[rank][i], weights[rank]);
    add(residual, 1);
    *output = sum;
}
