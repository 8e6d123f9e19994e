// Matrix products, built once for each weight format: WEIGHT_BITS is 4, 8 or 16, with BLOCK_GROUPS groups in 128 inputs.
//
// Weights are mma's 16-row operand and tokens its 8-column one, so a single token wastes little. Every weight is read by
// one lane, in a 16-byte load straight to registers, and unpacked there. Sums are f32 and are joined in a fixed order.
#include "matrix.cuh"

typedef Block<WEIGHT_BITS, BLOCK_GROUPS> Weights;

// 16-byte chunks in a block of f16 activations.
constexpr int CHUNKS = K_BLOCK / 8;

struct Linear {
    Matrix matrix;
    Rows input, output;
    Norm norm;
    // Null if there is none.
    const float* bias;
    // For `gemm`, where several blocks share a tile: their sums, and how many have arrived. Counts start and end at 0.
    float4* partial_sums;
    u32* arrivals;
    u32 rows;
    u32 residual;
};

INLINE void write(const Linear& op, u32 row, u32 column, float x) {
    op.output.store(row, column, op.residual ? x + op.output.floats(row)[column] : x);
}

// Bias, SwiGLU and the residual add, for the two outputs that a lane holds.
INLINE void finish(const Linear& op, u32 row, u32 strip, u32 g, float upper, float lower) {
    u32 width = op.matrix.width, column = strip * (op.matrix.gated ? 8 : 16) + g;
    if (row >= op.rows || column >= width) return;
    if (op.bias) {
        upper += op.bias[column];
        // Vectors are padded, so this is in bounds even where the lower output does not exist.
        lower += op.bias[column + (op.matrix.gated ? width : 8)];
    }
    write(op, row, column, op.matrix.gated ? __fdividef(upper, 1 + __expf(-upper)) * lower : upper);
    if (!op.matrix.gated && column + 8 < width) write(op, row, column + 8, lower);
}

// Up to four rows: bound by weight bytes, and by launches, so the norm is fused in.
//
// A block of threads normalises the rows into shared memory once, then takes strip after strip. Its eight warps split a
// strip's inputs, so that even a 3584-row matrix gives every SM work with no sums passing between blocks. The next
// weights are always requested before the barrier that joins the last.
constexpr int FEW_WARPS = 8, FEW_ROWS = 4;
constexpr int DEPTH = WEIGHT_BITS == 4 && BLOCK_GROUPS == 1 ? 4 : WEIGHT_BITS == 16 ? 1 : 2;

KERNEL(32 * FEW_WARPS, 2) gemv(const Linear op) {
    extern __shared__ uint4 inputs[];
    // Two sets, so that one barrier a strip is enough.
    __shared__ float2 warp_sums[2][FEW_WARPS][FEW_ROWS][8];
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, k_blocks = op.matrix.k_blocks;
    // The extra 64 bytes put neighbouring rows in different banks.
    const u32 stride = k_blocks * CHUNKS + 4;

    Weights weights[DEPTH];
    auto request = [&](u32 strip, u32 first) {
        const Weights::Cursor start(op.matrix, strip, first + warp);
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            if (first + warp + i * FEW_WARPS < k_blocks) weights[i].load(start.ahead(i * FEW_WARPS));
        }
    };
    request(blockIdx.x, 0);
#pragma unroll 1
    for (u32 row = 0; row < op.rows; row++) row_to_half<32 * FEW_WARPS>(op.input, row, op.norm, inputs + row * stride);
    __syncthreads();

    const uint4* own_inputs = inputs + min(g, op.rows - 1) * stride + t;
    for (u32 strip = blockIdx.x, set = 0; strip < op.matrix.n_tiles; strip += gridDim.x, set ^= 1) {
        float sums[4] = {};
#pragma unroll 1
        for (u32 first = 0; first < k_blocks;) {
            const uint4* chunks = own_inputs + (first + warp) * CHUNKS;
#pragma unroll
            for (int i = 0; i < DEPTH; i++) {
                if (first + warp + i * FEW_WARPS >= k_blocks) break;
#pragma unroll
                for (int step = 0; step < 4; step++) {
                    uint4 x = chunks[i * FEW_WARPS * CHUNKS + 4 * step];
                    u32 a[4];
                    weights[i].dequant(step, 0, a);
                    mma(sums, a, x.x, x.y);
                    weights[i].dequant(step, 1, a);
                    mma(sums, a, x.z, x.w);
                }
            }
            first += DEPTH * FEW_WARPS;
            u32 next = first < k_blocks ? strip : strip + gridDim.x;
            if (next < op.matrix.n_tiles) request(next, first < k_blocks ? first : 0);
        }

        if (2 * t < FEW_ROWS) {
            warp_sums[set][warp][2 * t][g] = {sums[0], sums[2]};
            warp_sums[set][warp][2 * t + 1][g] = {sums[1], sums[3]};
        }
        __syncthreads();
        if (warp == 0) {
            float upper = 0, lower = 0;
#pragma unroll
            for (int other = 0; other < FEW_WARPS; other++) {
                float2 pair = warp_sums[set][other][lane / 8][lane % 8];
                upper += pair.x, lower += pair.y;
            }
            finish(op, lane / 8, strip, lane % 8, upper, lower);
        }
    }
}

// More rows: bound by weight bytes up to about 32, then by tensor cores. The input is f16, normalised beforehand.
//
// A block of threads computes 8 × OCTETS rows by 32 × WARPS outputs; a warp owns two strips. Activations pass through
// three stages of shared memory, where odd rows swap their 64-byte halves so that no two lanes meet in a bank. The grid
// is (row tiles, output tiles, parts of the inputs); the last part to arrive adds them all, in order.
constexpr int STAGES = 3, STRIPS = 2;

// Adds up the parts' sums. Only the block that arrives last gets true, and the total.
template <int OCTETS> INLINE bool join_parts(const Linear& op, float (&sums)[OCTETS][STRIPS][4]) {
    const u32 tile = blockIdx.y * gridDim.x + blockIdx.x, part_size = OCTETS * STRIPS * blockDim.x;
    float4* parts = op.partial_sums + u64(tile) * gridDim.z * part_size + threadIdx.x;
#pragma unroll
    for (int i = 0; i < OCTETS * STRIPS; i++) {
        float(&own)[4] = sums[i / STRIPS][i % STRIPS];
        parts[blockIdx.z * part_size + i * blockDim.x] = {own[0], own[1], own[2], own[3]};
        own[0] = own[1] = own[2] = own[3] = 0;
    }
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(op.arrivals + tile, 1) == gridDim.z - 1)) return false;
    __threadfence();
    if (threadIdx.x == 0) op.arrivals[tile] = 0;
#pragma unroll 1
    for (u32 part = 0; part < gridDim.z; part++) {
#pragma unroll
        for (int i = 0; i < OCTETS * STRIPS; i++) {
            float(&own)[4] = sums[i / STRIPS][i % STRIPS];
            float4 x = load_fresh(parts + part * part_size + i * blockDim.x);
            own[0] += x.x, own[1] += x.y, own[2] += x.z, own[3] += x.w;
        }
    }
    return true;
}

template <int OCTETS, int WARPS> INLINE void gemm(const Linear& op) {
    constexpr int STAGE = 8 * OCTETS * CHUNKS, THREADS = 32 * WARPS, COPIES = STAGE / THREADS;
    __shared__ uint4 inputs[STAGES * STAGE];
    const u32 lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const u32 first_row = blockIdx.x * 8 * OCTETS, first_strip = (blockIdx.y * WARPS + threadIdx.x / 32) * STRIPS;
    const u32 begin = op.matrix.k_blocks * blockIdx.z / gridDim.z;
    const u32 count = op.matrix.k_blocks * (blockIdx.z + 1) / gridDim.z - begin;

    // Past the edges, the last row and the last strip stand in. `finish` drops their results.
    const uint4* sources[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; i++) {
        u32 row = min(first_row + (threadIdx.x + i * THREADS) / CHUNKS, op.rows - 1);
        sources[i] = reinterpret_cast<const uint4*>(op.input.halves(row)) + begin * CHUNKS + threadIdx.x % CHUNKS;
    }
    uint4* const target = inputs + (threadIdx.x ^ (threadIdx.x / CHUNKS % 2 * 4));
    auto copy_next = [&](bool wanted, u32 stage) {
#pragma unroll
        for (int i = 0; i < COPIES; i++) {
            if (wanted) start_copy(target + stage + i * THREADS, sources[i]);
            sources[i] += CHUNKS;
        }
        commit_copies();
    };
    Weights weights[STRIPS];
    Weights::Cursor next[STRIPS];
#pragma unroll
    for (int s = 0; s < STRIPS; s++) {
        next[s] = {op.matrix, min(first_strip + s, op.matrix.n_tiles - 1), begin};
        weights[s].load(next[s]);
    }
#pragma unroll
    for (int stage = 0; stage < STAGES - 1; stage++) copy_next(stage < count, stage * STAGE);

    float sums[OCTETS][STRIPS][4] = {};
    const u32 own_chunk = g * CHUNKS + g % 2 * 4 + t;
    u32 stage = 0, free_stage = (STAGES - 1) * STAGE;
#pragma unroll 1
    for (u32 left = count; left > 0; left--) {
        await_copies<STAGES - 2>();
        __syncthreads();
        copy_next(left >= STAGES, free_stage);
#pragma unroll
        for (int s = 0; s < STRIPS; s++) next[s] = next[s].ahead(1);
        const uint4* const for_parity[2] = {inputs + (stage + own_chunk), inputs + (stage + (own_chunk ^ 4))};
#pragma unroll
        for (int step = 0; step < 4; step++) {
            u32 a[STRIPS][2][4];
#pragma unroll
            for (int i = 0; i < 2 * STRIPS; i++) weights[i / 2].dequant(step, i % 2, a[i / 2][i % 2]);
            if (left > 1) {
#pragma unroll
                for (int s = 0; s < STRIPS; s++) weights[s].refill(step, next[s]);
            }
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) {
                uint4 x = for_parity[step % 2][8 * octet * CHUNKS + step / 2 * 8];
#pragma unroll
                for (int s = 0; s < STRIPS; s++) mma(sums[octet][s], a[s][0], x.x, x.y);
#pragma unroll
                for (int s = 0; s < STRIPS; s++) mma(sums[octet][s], a[s][1], x.z, x.w);
            }
        }
        free_stage = stage;
        stage = stage == (STAGES - 1) * STAGE ? 0 : stage + STAGE;
    }
    if (gridDim.z > 1 && !join_parts(op, sums)) return;

    // Registers cannot be indexed, so they shift down instead: that keeps the epilogue's code to one copy.
#pragma unroll 1
    for (u32 row = first_row + 2 * t; row < first_row + 8 * OCTETS; row += 8) {
#pragma unroll
        for (int i = 0; i < 2 * STRIPS; i++) {
            finish(op, row + i % 2, first_strip + i / 2, g, sums[0][i / 2][i % 2], sums[0][i / 2][i % 2 + 2]);
        }
#pragma unroll
        for (int i = 0; i < (OCTETS - 1) * STRIPS * 4; i++) sums[i / 8][i / 4 % 2][i % 4] = sums[i / 8 + 1][i / 4 % 2][i % 4];
    }
}

KERNEL(128, WEIGHT_BITS == 16 ? 2 : 3) gemm_16(const Linear op) { gemm<2, 4>(op); }
KERNEL(128, 2) gemm_32(const Linear op) { gemm<4, 4>(op); }
KERNEL(256, 1) gemm_64(const Linear op) { gemm<8, 8>(op); }
