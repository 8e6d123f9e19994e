// Warp and thread block reductions. The order is fixed, so results repeat, and every thread gets the result.
#pragma once
#include "instructions.cuh"

struct Sum {
    template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};

struct Max {
    template <class T> __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

struct Min {
    template <class T> __device__ T operator()(T a, T b) const { return a < b ? a : b; }
};

// A butterfly reduction within each aligned group of LANES lanes.
template <int LANES = 32, class T, class Op> INLINE T warp_reduce(T x, Op op) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) x = op(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
}

template <int THREADS, class T, class Op> INLINE T block_reduce(T x, Op op) {
    __shared__ T per_warp[THREADS / 32];
    x = warp_reduce(x, op);
    if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = x;
    __syncthreads();
    x = per_warp[threadIdx.x % (THREADS / 32)];
    __syncthreads();
    return warp_reduce<THREADS / 32>(x, op);
}
