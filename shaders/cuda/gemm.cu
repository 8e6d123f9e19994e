// Matmul for batched decode and prefill. It is bound by weight bytes up to about 32 rows, then by tensor cores. The input
// is f16, normalised beforehand.
//
// There is one thread block for each SM, which takes the tiles and parts of tiles that stream_k.cuh gives it. A tile that
// is split is finished by the last of its blocks to arrive, so no block waits for another.
//
// module gemm_int4_g32 for sm_75 sm_80 sm_90: WEIGHT_BITS=4 K_BLOCK_GROUPS=4
// module gemm_int4_g64 for sm_75 sm_80 sm_90: WEIGHT_BITS=4 K_BLOCK_GROUPS=2
// module gemm_int4_g128 for sm_75 sm_80 sm_90: WEIGHT_BITS=4 K_BLOCK_GROUPS=1
// module gemm_int8_g32 for sm_75 sm_80 sm_90: WEIGHT_BITS=8 K_BLOCK_GROUPS=4
// module gemm_int8_g64 for sm_75 sm_80 sm_90: WEIGHT_BITS=8 K_BLOCK_GROUPS=2
// module gemm_int8_g128 for sm_75 sm_80 sm_90: WEIGHT_BITS=8 K_BLOCK_GROUPS=1
// module gemm_f16 for sm_75 sm_80 sm_90: WEIGHT_BITS=16 K_BLOCK_GROUPS=0
#include "gemm.cuh"

template <class Tile> INLINE void run_job(const Gemm& gemm, const Job& job) {
    extern __shared__ uint4 shared[];
    Tile tile(gemm.linear, shared, job);
    tile.multiply();
    float2 biases[Tile::OWN_N_TILES];
#pragma unroll
    for (int n = 0; n < Tile::OWN_N_TILES; n++) biases[n] = gemm.linear.biases(tile.own_first_n_tile() + n, tile.lane / 4);
    tile.add_k_warps();
    if (job.parts == 1 || tile.join(gemm)) {
        tile.activate(biases);
        tile.store();
    }
    __syncthreads();
}

// The jobs are in registers, since three stages of int4 in groups of 128 take every byte of shared memory.
template <class Tile> INLINE void run(const Gemm& gemm) {
    Jobs jobs;
    jobs.start(gemm.schedule);
#pragma unroll 1
    for (;;) {
        jobs.advance(gemm.schedule, gemm.linear.matrix.k_blocks);
        if (jobs.current.k_blocks == 0) return;
        run_job<Tile>(gemm, jobs.current);
    }
}

// The jobs are in shared memory, for a tile whose main loop has a use for every register.
template <class Tile> INLINE void run_largest(const Gemm& gemm) {
    __shared__ Jobs jobs;
    if (threadIdx.x == 0) jobs.start(gemm.schedule);
#pragma unroll 1
    for (;;) {
        if (threadIdx.x == 0) jobs.advance(gemm.schedule, gemm.linear.matrix.k_blocks);
        __syncthreads();
        if (jobs.current.k_blocks == 0) return;
        run_job<Tile>(gemm, jobs.current);
    }
}

// Each is named for the rows in its tile. The two that decode batches leave room for another kernel on the SM.
KERNEL(THREADS, 2) gemm_16(const Gemm gemm) { run<Tile<16, 12>>(gemm); }
KERNEL(THREADS, 2) gemm_32(const Gemm gemm) { run<Tile<32, 6>>(gemm); }
KERNEL(THREADS, 1) gemm_64(const Gemm gemm) { run<Tile<64, 4>>(gemm); }
KERNEL(THREADS, 1) gemm_128(const Gemm gemm) { run_largest<Tile<128, 2>>(gemm); }
