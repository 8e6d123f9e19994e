// A matmul of up to eight rows, which is bound by weight bytes.
//
// There is one thread block for each SM. A block takes consecutive n-tiles, whose k-blocks form one run, and
// its warps cut that run into equal parts. Each warp streams its part through a cp.async ring of its own, which it fills
// before the inputs are there, and which runs on across n-tiles with no barrier. An n-tile that spans several warps is
// finished by the first of them.
//
// Levels are not dequantized. As bits they are subnormal f16, which mma takes as they are, and each group's product gets
// its zero point and scale afterwards: scale × (Σ level × x − zero × Σ x). That halves the instructions.
//
// Shared memory = the rings, each row's inputs in f16, each warp's partial n-tile, and each row's Σ x by group.
#pragma once
#include "linear.cuh"

constexpr int WARPS = 8;
// With one stage being read, 32 kB or more are in flight. Turing's copies are synchronous, so more would not help it.
constexpr int RING_BYTES = 64 << 10;
constexpr int STAGES = TURING ? 1 : RING_BYTES / (WARPS * WeightStages::BYTES);
// What a level of 1 is as a subnormal f16.
constexpr float UPPER_UNIT = WEIGHT_BITS == 16 ? 1 : 0x1p-24f;
constexpr float LOWER_UNIT = WEIGHT_BITS == 4 ? 16 * UPPER_UNIT : UPPER_UNIT;

// The rows in shared memory.
struct Inputs {
    u32 rows;
    u32 k_blocks;
    uint4* chunks;
    // [warp][row][g] of {upper, lower}.
    float2* partials;
    // In units of a level.
    float* group_sums;

    __device__ Inputs(uint4* shared, u32 rows, u32 k_blocks)
        : rows(rows), k_blocks(k_blocks), chunks(shared + WARPS * STAGES * WEIGHT_CHUNKS) {
        partials = reinterpret_cast<float2*>(row_chunks(rows));
        group_sums = reinterpret_cast<float*>(partials + WARPS * rows * 8);
    }

    // 64 bytes of padding put neighbouring rows in different banks.
    __device__ u32 row_stride() const { return k_blocks * INPUT_CHUNKS + 4; }
    __device__ uint4* row_chunks(u32 row) const { return chunks + row * row_stride(); }
    __device__ float* row_sums(u32 row) const { return group_sums + row * k_blocks * K_BLOCK_GROUPS; }
};

// One warp's share of copying the rows to shared memory: 32 chunks at a time, in turns with the row's other warps.
struct Stager {
    Inputs inputs;
    u32 row_warps;
    u32 row;
    u32 first_chunk;
    // 0 if the warp has no row.
    u32 end_chunk;

    __device__ Stager(const Inputs& inputs) : inputs(inputs) {
        const u32 rows = inputs.rows;
        const u32 warp = threadIdx.x / 32;
        row_warps = rows == 1 ? 8 : rows == 2 ? 4 : rows <= 4 ? 2 : 1;
        const u32 own_row = warp >> (31 - __clz(row_warps));
        row = min(own_row, rows - 1);
        first_chunk = (warp & (row_warps - 1)) * 32;
        end_chunk = own_row < rows ? inputs.k_blocks * INPUT_CHUNKS : 0;
    }

    __device__ u32 start(u32 turn) const { return first_chunk + turn * 32 * row_warps; }
    __device__ u32 chunk(u32 turn) const { return start(turn) + threadIdx.x % 32; }
    // Loads are clamped and not guarded, so that a batch of them is in flight together.
    __device__ u32 clamped_chunk(u32 turn) const { return min(chunk(turn), inputs.k_blocks * INPUT_CHUNKS - 1); }

    __device__ __forceinline__ void store(u32 turn, uint4 halves) const {
        if (chunk(turn) < end_chunk) inputs.row_chunks(row)[chunk(turn)] = halves;
#if WEIGHT_BITS < 16
        // A product with ones gives lane t the sums of the turn's k-steps 2t and 2t + 1.
        constexpr u32 BOTH_ONE = 0x3C003C00;
        const u32 ones[4] = {BOTH_ONE, BOTH_ONE, BOTH_ONE, BOTH_ONE};
        float sums[4] = {};
        mma(sums, ones, halves.x, halves.y);
        mma(sums, ones, halves.z, halves.w);
        if (K_BLOCK_GROUPS < 4) sums[0] += sums[1];
        if (K_BLOCK_GROUPS < 2) sums[0] = warp_reduce<2>(sums[0], Sum());
        constexpr u32 GROUP_CHUNKS = INPUT_CHUNKS / K_BLOCK_GROUPS;
        const u32 offset = 8 * (threadIdx.x % 32);
        const bool starts_group = offset < 32 && offset % GROUP_CHUNKS == 0 && start(turn) + offset < end_chunk;
        float* group_sums = inputs.row_sums(row) + (start(turn) + offset) / GROUP_CHUNKS;
        if (starts_group) group_sums[0] = sums[0] * UPPER_UNIT;
        if (starts_group && K_BLOCK_GROUPS == 4) group_sums[1] = sums[1] * UPPER_UNIT;
#endif
    }

    __device__ __forceinline__ void copy_halves(const Rows& rows) const {
        // Enough for one row of 20,480.
        constexpr int BATCH = 10;
        const uint4* source = reinterpret_cast<const uint4*>(rows.halves(row));
        wait_for_previous_kernel();
#pragma unroll 1
        for (u32 turn = 0; start(turn) < end_chunk; turn += BATCH) {
            uint4 halves[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) halves[i] = load_now(source + clamped_chunk(turn + i));
#pragma unroll
            for (int i = 0; i < BATCH; i++) store(turn + i, halves[i]);
        }
    }

    // Enough for one row of 8,192.
    static constexpr int FLOAT_BATCH = 4;

    // Null is a vector of ones.
    __device__ __forceinline__ void load_floats(float (&into)[FLOAT_BATCH][8], const float* source, u32 turn) const {
#pragma unroll
        for (int i = 0; i < 2 * FLOAT_BATCH; i++) {
            const float4* four = reinterpret_cast<const float4*>(source) + 2 * clamped_chunk(turn + i / 2) + i % 2;
            reinterpret_cast<float4*>(into[i / 2])[i % 2] = source ? *four : float4{1, 1, 1, 1};
        }
    }

    __device__ __forceinline__ void normalize(const Rows& rows, const Norm& norm) const {
        __shared__ float warp_squares[WARPS];
        const float* source = rows.floats(row);
        __builtin_assume(source);
        float x[FLOAT_BATCH][8];
        float gains[FLOAT_BATCH][8];
        load_floats(gains, norm.gains, 0);
        wait_for_previous_kernel();

        // The squares are summed backwards, which leaves the first batch, and often the only one, in registers.
        float squares = 0;
        u32 turn = 0;
#pragma unroll 1
        while (start(turn + FLOAT_BATCH) < end_chunk) turn += FLOAT_BATCH;
#pragma unroll 1
        for (;; turn -= FLOAT_BATCH) {
            load_floats(x, source, turn);
#pragma unroll
            for (int i = 0; i < FLOAT_BATCH; i++) {
                float chunk_squares = 0;
#pragma unroll
                for (int j = 0; j < 8; j++) chunk_squares += x[i][j] * x[i][j];
                squares += chunk(turn + i) < end_chunk ? chunk_squares : 0;
            }
            if (turn == 0) break;
        }
        squares = warp_reduce(squares, Sum());
        if (threadIdx.x % 32 == 0) warp_squares[threadIdx.x / 32] = squares;
        __syncthreads();
        squares = 0;
#pragma unroll
        for (u32 warp = 0; warp < WARPS; warp++) squares += warp - row * row_warps < row_warps ? warp_squares[warp] : 0;
        const float factor = norm.gains ? norm.factor(squares, rows.width) : 1;

#pragma unroll 1
        for (;;) {
#pragma unroll
            for (int i = 0; i < FLOAT_BATCH && start(turn + i) < end_chunk; i++) {
                auto pair = [&](int j) { return to_halves(x[i][j] * factor * gains[i][j], x[i][j + 1] * factor * gains[i][j + 1]); };
                store(turn + i, {pair(0), pair(2), pair(4), pair(6)});
            }
            turn += FLOAT_BATCH;
            if (start(turn) >= end_chunk) break;
            load_floats(x, source, turn);
            load_floats(gains, norm.gains, turn);
        }
    }
};

// One lane's share of a k-block of the inputs: as the B fragments of row g, and the group sums of rows 2t and 2t + 1.
struct InputFragment {
    uint4 chunks[K_STEPS];
    float group_sums[2][K_BLOCK_GROUPS ? K_BLOCK_GROUPS : 1];
};

// Where one lane finds its fragments.
struct LaneInputs {
    SharedBase<uint4> chunks;
    SharedBase<float> sums[2];

    __device__ LaneInputs(const Inputs& inputs, u32 g = threadIdx.x % 32 / 4, u32 t = threadIdx.x % 4)
        : chunks(inputs.row_chunks(min(g, inputs.rows - 1)) + t),
          sums{inputs.row_sums(min(2 * t, inputs.rows - 1)), inputs.row_sums(min(2 * t + 1, inputs.rows - 1))} {}

    // Rows g, 2t and 2t + 1 may each be at a k-block of their own.
    __device__ __forceinline__ InputFragment at(u32 of_g, u32 of_even, u32 of_odd) const {
        InputFragment x;
#pragma unroll
        for (int k_step = 0; k_step < K_STEPS; k_step++) x.chunks[k_step] = (chunks + of_g * 16 * INPUT_CHUNKS)[4 * k_step];
#pragma unroll
        for (int i = 0; i < 2 * K_BLOCK_GROUPS; i++) {
            x.group_sums[i % 2][i / 2] = (sums[i % 2] + (i % 2 ? of_odd : of_even) * 4 * K_BLOCK_GROUPS)[i / 2];
        }
        return x;
    }
};

INLINE void multiply(float (&acc)[4], const Weights& weights, const InputFragment& x) {
    constexpr int GROUP_STEPS = K_BLOCK_GROUPS ? K_STEPS / K_BLOCK_GROUPS : K_STEPS;
#pragma unroll
    for (int group = 0; group < K_STEPS / GROUP_STEPS; group++) {
        // Two chains, so that an mma need not wait for the one before.
        float products[2][4] = {};
#pragma unroll
        for (int k_step = group * GROUP_STEPS; k_step < (group + 1) * GROUP_STEPS; k_step++) {
            u32 a[4];
            weights.levels<0>(k_step, 0, a);
            mma(products[0], a, x.chunks[k_step].x, x.chunks[k_step].y);
            weights.levels<0>(k_step, 1, a);
            mma(products[1], a, x.chunks[k_step].z, x.chunks[k_step].w);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float product = products[0][i] + products[1][i];
#if WEIGHT_BITS == 16
            acc[i] += product;
#else
            // The stored −(1024 + zero) becomes −zero, and int4's lower −(64 + zero) becomes −16 × zero.
            const u32 zeros = hfma2(weights.groups[group].y, WEIGHT_BITS == 4 ? 0x4C003C00 : 0x3C003C00, 0x64006400);
            const float minus_zero = from_half(zeros >> (i / 2 * 16));
            const float scale = from_half(weights.groups[group].x >> (i / 2 * 16));
            acc[i] = fmaf(scale, fmaf(minus_zero, x.group_sums[i % 2][group], product), acc[i]);
#endif
        }
    }
}

// The residual add is an atomic because that needs no round trip. Each number gets one, so results repeat.
INLINE void store_output(const Linear& op, u32 row, u32 column, float x) {
    if (column >= op.matrix.width) return;
    if (op.residual) atomicAdd(op.output.floats(row) + column, x);
    else op.output.store(row, column, x);
}

// One warp's part of its block's run of k-blocks. A `Cursor` says where in memory each of them is.
template <class Cursor> struct Stream {
    const u32 warp = uniform_warp();
    const WeightStages ring;
    Cursor cursor;
    // Of an n-tile, of a warp's part, and of what remains of this warp's.
    u32 k_blocks;
    u32 part;
    u32 left;
    u32 n_tile;
    u32 k_block;

    // Fills the ring. A group is committed even past the end, so that every wait counts the same number of them.
    __device__ __forceinline__ Stream(uint4* shared, const Cursor& start, u32 n_tiles, u32 k_blocks)
        : ring(shared + warp * STAGES * WEIGHT_CHUNKS), cursor(start), k_blocks(k_blocks) {
        const u32 first_n_tile = n_tiles * blockIdx.x / gridDim.x;
        const u32 run = (n_tiles * (blockIdx.x + 1) / gridDim.x - first_n_tile) * k_blocks;
        part = (run + WARPS - 1) / WARPS;
        const u32 begin = min(warp * part, run);
        left = min(part, run - begin);
        cursor.seek(first_n_tile * k_blocks + begin);
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++, cursor.advance()) {
            ring.fetch(stage < left, stage * WeightStages::BYTES, cursor.source);
            cp_async_commit();
        }
        n_tile = first_n_tile + begin / k_blocks;
        k_block = begin % k_blocks;
    }

    // `product` gives each k-block's inputs in a form that `multiply` takes, and finishes each n-tile. Its `start` comes
    // early enough to hide a load. The caller has made that call for the first n-tile.
    template <class Product> __device__ __forceinline__ void run(Product& product, const Inputs& inputs) {
        const u32 g = threadIdx.x % 32 / 4;
        const u32 t = threadIdx.x % 4;
        const u32 rows = inputs.rows;
        auto partial = [&](u32 of_warp, int r) -> float2& { return inputs.partials[(of_warp * rows + 2 * t + r) * 8 + g]; };
        u32 stage = 0;
        float acc[4];
        // The k-blocks that later warps have of an n-tile that this one started.
        int missing = 0;
#pragma unroll 1
        while (left > 0) {
            const bool starts_n_tile = k_block == 0;
            const u32 end_k_block = min(k_blocks, k_block + left);
            acc[0] = acc[1] = acc[2] = acc[3] = 0;
#pragma unroll 1
            do {
                const auto x = product.inputs(k_block);
                cp_async_wait<STAGES - 1>();
                __syncwarp();
                const Weights weights(ring, stage);
                __syncwarp();
                ring.fetch(left > STAGES, stage, cursor.source);
                cp_async_commit();
                multiply(acc, weights, x);
                cursor.advance();
                stage = stage == (STAGES - 1) * WeightStages::BYTES ? 0 : stage + WeightStages::BYTES;
                left--;
            } while (++k_block < end_k_block);

            if (!starts_n_tile) {
#pragma unroll
                for (int r = 0; r < 2 && 2 * t + r < rows; r++) partial(warp, r) = {acc[r], acc[2 + r]};
            } else if (k_block < k_blocks) {
                missing = k_blocks - k_block;
                break;
            } else {
                product.finish(n_tile, acc);
            }
            k_block = 0;
            product.start(++n_tile);
        }

        __syncthreads();
        if (missing == 0) return;
#pragma unroll 1
        for (u32 other = warp + 1; missing > 0; other++, missing -= part) {
#pragma unroll
            for (int r = 0; r < 2 && 2 * t + r < rows; r++) {
                acc[r] += partial(other, r).x;
                acc[2 + r] += partial(other, r).y;
            }
        }
        product.finish(n_tile, acc);
    }
};
