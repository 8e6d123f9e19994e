// One tile of a GEMM, which a thread block multiplies.
//
// A warp multiplies two n-tiles by all rows of the tile, a k-block at a time. Tiles of few rows are narrow, which keeps
// their split-k parts small, and their warps then split K too. A cp.async stage holds each warp's weights, and the rows of
// each k-block that is in work. The rows are swizzled against bank conflicts: odd ones swap the halves of each 128 bytes.
#pragma once
#include "linear.cuh"
#include "stream_k.cuh"

// Wider weights leave shared memory for fewer warps.
constexpr int WARPS = WEIGHT_BITS == 4 ? 8 : 4;
constexpr int THREADS = 32 * WARPS;
// For the stages: all that a block can have on the smallest card from Ampere on. An H100's SM has it twice.
constexpr int SHARED_BYTES = 99 << 10;

struct Gemm {
    Linear linear;
    // Two split-k parts for each block, and for each how many parts are done of the tile that it leaves unfinished.
    float4* parts;
    u32* arrivals;
    Schedule schedule;
    u32 unused;
};

// One tile, or one split-k part of it. MAX_PARTS is as many as registers let the join load in two round trips.
template <int ROWS, int MAX_PARTS, int N_WARPS = (ROWS / 8 < WARPS ? ROWS / 8 : WARPS)> struct Tile {
    static constexpr int M_TILES = ROWS / 8;
    static constexpr int K_WARPS = WARPS / N_WARPS;
    static constexpr int STAGE_INPUT_CHUNKS = K_WARPS * ROWS * INPUT_CHUNKS;
    static constexpr int STAGE_BYTES = 16 * STAGE_INPUT_CHUNKS + WARPS * 2 * WeightStages::BYTES;
    static constexpr int FITTING_STAGES = SHARED_BYTES / STAGE_BYTES;
    // Turing's copies are synchronous, so more would not help it.
    static constexpr int STAGES = TURING ? 1 : FITTING_STAGES < 2 ? 2 : FITTING_STAGES > 4 ? 4 : FITTING_STAGES;
    static constexpr int STAGES_AHEAD = STAGES - 1;

    // A fragment is 8 rows of one n-tile. A warp computes those of 2m + n, and after `add_k_warps` owns some in a row.
    static constexpr int FRAGMENTS = 2 * M_TILES;
    static constexpr int OWN_FRAGMENTS = FRAGMENTS / K_WARPS;
    static constexpr int OWN_N_TILES = OWN_FRAGMENTS < 2 ? 1 : 2;
    static constexpr int OWN_ROWS = 8 * OWN_FRAGMENTS / OWN_N_TILES;

    const Linear& op;
    uint4* shared;
    const u32 warp = K_WARPS > 1 ? uniform_warp() : threadIdx.x / 32;
    const u32 lane = threadIdx.x % 32;
    const u32 k_warp = warp / N_WARPS;
    const Job& job;
    float acc[FRAGMENTS][4] = {};

    __device__ Tile(const Linear& op, uint4* shared, const Job& job) : op(op), shared(shared), job(job) {}

    __device__ u32 first_row() const { return job.tile_row * ROWS; }
    __device__ u32 first_n_tile() const { return 2 * (job.tile_column * N_WARPS + warp % N_WARPS); }
    __device__ u32 own_first_row() const { return first_row() + k_warp * OWN_FRAGMENTS / 2 * 8; }
    __device__ u32 own_first_n_tile() const { return first_n_tile() + k_warp * OWN_FRAGMENTS % 2; }

    // `sources` names the input row for each row of the op's only tile, or is null if rows are in order.
    __device__ __forceinline__ void multiply(const u32* sources = nullptr) {
        const u32 first_k_block = job.first_k_block + k_warp;
        // The warps of a k-block copy its rows, eight lanes to a row. Rows and n-tiles past the edge are clamped.
        constexpr int COPIED_ROWS = 4 * N_WARPS;
        const u32 copied_row = threadIdx.x / 8 % COPIED_ROWS;
        const uint4* input_source = reinterpret_cast<const uint4*>(op.input.halves(first_row())) + first_k_block * INPUT_CHUNKS + lane % 8;
        u32 row_offsets[ROWS / COPIED_ROWS];
#pragma unroll
        for (int i = 0; i < ROWS / COPIED_ROWS; i++) {
            const u32 row = min(copied_row + i * COPIED_ROWS, op.rows - 1 - first_row());
            row_offsets[i] = (sources ? sources[row] : row) * (op.input.padded() / 8);
        }
        const uint4* weight_sources[2];
#pragma unroll
        for (int n = 0; n < 2; n++) {
            weight_sources[n] = op.k_block(min(first_n_tile() + n, op.matrix.n_tiles - 1), first_k_block) + lane;
        }
        uint4* const inputs = shared + k_warp * ROWS * INPUT_CHUNKS;
        const SharedBase<uint4> input_target = inputs + copied_row * INPUT_CHUNKS + (lane % 8 ^ copied_row % 2 * 4);
        const WeightStages weights(shared + STAGE_INPUT_CHUNKS + warp * 2 * WEIGHT_CHUNKS);

        // A stage is named by its offset in bytes.
        auto fetch_stage_weights = [&](bool in_range, u32 stage) {
#pragma unroll
            for (int n = 0; n < 2; n++) {
                weights.fetch(in_range, stage + n * WeightStages::BYTES, weight_sources[n]);
                weight_sources[n] += K_WARPS * WEIGHT_CHUNKS;
            }
        };
        // Commits a group even past the end of K, so that every wait counts the same number of them.
        auto fetch_stage_inputs = [&](bool in_range, u32 stage) {
#pragma unroll
            for (int i = 0; i < ROWS / COPIED_ROWS; i++) {
                uint4* const target = input_target + stage + i * COPIED_ROWS * INPUT_CHUNKS;
                const uint4* const source = input_source + opaque(row_offsets[i]);
                cp_async_if(in_range, target, source, 0);
                cp_async_if(in_range, target, source, 8);
            }
            input_source += K_WARPS * INPUT_CHUNKS;
            cp_async_commit();
        };

        int left = job.k_blocks;
        auto has_k_block = [&](int stages_ahead) { return left > stages_ahead * K_WARPS + int(k_warp); };
#pragma unroll
        for (int stage = 0; stage < STAGES_AHEAD; stage++) fetch_stage_weights(has_k_block(stage), stage * STAGE_BYTES);
        wait_for_previous_kernel();
#pragma unroll
        for (int stage = 0; stage < STAGES_AHEAD; stage++) fetch_stage_inputs(has_k_block(stage), stage * STAGE_BYTES);

        const u32 swizzled_chunk = lane / 4 * INPUT_CHUNKS + lane / 4 % 2 * 4 + lane % 4;
        // The swizzle gives even and odd k-steps different bases.
        const SharedBase<uint4> by_parity[2] = {inputs + swizzled_chunk, inputs + (swizzled_chunk ^ 4)};
        u32 read_stage = 0;
        u32 write_stage = STAGES_AHEAD * STAGE_BYTES;
#pragma unroll 1
        do {
            cp_async_wait<STAGES - 2>();
            __syncthreads();
            fetch_stage_weights(has_k_block(STAGES_AHEAD), write_stage);
            fetch_stage_inputs(has_k_block(STAGES_AHEAD), write_stage);
            if (STAGES == 1) __syncthreads();
            if (K_WARPS == 1 || has_k_block(0)) multiply_k_block(weights, by_parity, read_stage);
            write_stage = read_stage;
            read_stage = read_stage == STAGES_AHEAD * STAGE_BYTES ? 0 : read_stage + STAGE_BYTES;
            left -= K_WARPS;
        } while (left > 0);
        // The stages' memory is used again below.
        __syncthreads();
    }

    __device__ __forceinline__ void multiply_k_block(const WeightStages& stages, const SharedBase<uint4> (&by_parity)[2], u32 stage) {
        const Weights weights[2] = {Weights(stages, stage, 0), Weights(stages, stage, 1)};
#pragma unroll
        for (int k_step = 0; k_step < K_STEPS; k_step++) {
            u32 a[2][2][4];
#pragma unroll
            for (int i = 0; i < 4; i++) weights[i / 2].dequant(k_step, i % 2, a[i / 2][i % 2]);
#pragma unroll
            for (int m = 0; m < M_TILES; m++) {
                const uint4 x = (by_parity[k_step % 2] + stage)[8 * m * INPUT_CHUNKS + k_step / 2 * 8];
#pragma unroll
                for (int n = 0; n < 2; n++) mma(acc[2 * m + n], a[n][0], x.x, x.y);
#pragma unroll
                for (int n = 0; n < 2; n++) mma(acc[2 * m + n], a[n][1], x.z, x.w);
            }
        }
    }

    __device__ float4 fragment(int i) const { return {acc[i][0], acc[i][1], acc[i][2], acc[i][3]}; }

    __device__ __forceinline__ void add(int i, float4 x, bool replaces) {
        acc[i][0] = replaces ? x.x : acc[i][0] + x.x;
        acc[i][1] = replaces ? x.y : acc[i][1] + x.y;
        acc[i][2] = replaces ? x.z : acc[i][2] + x.z;
        acc[i][3] = replaces ? x.w : acc[i][3] + x.w;
    }

    // The warps that split K each sum a share of their fragments.
    __device__ __forceinline__ void add_k_warps() {
        if constexpr (K_WARPS > 1) {
            // [fragment][warp][lane].
            float4* const sums = reinterpret_cast<float4*>(shared);
#pragma unroll
            for (int i = 0; i < FRAGMENTS; i++) sums[i * THREADS + threadIdx.x] = fragment(i);
            __syncthreads();
            const float4* const own = sums + k_warp * OWN_FRAGMENTS * THREADS + threadIdx.x % (32 * N_WARPS);
#pragma unroll
            for (int other = 0; other < K_WARPS; other++) {
#pragma unroll
                for (int i = 0; i < OWN_FRAGMENTS; i++) add(i, own[i * THREADS + other * 32 * N_WARPS], other == 0);
            }
            __syncthreads();
        }
    }

    // Split-k's join. Only the tile's last block to arrive gets true, and the sum.
    __device__ __forceinline__ bool join(const Gemm& gemm) {
        const u32 first_block = job.first_block;
        const u32 count = job.parts;
        // A block has a slot for a part that ends or continues a tile, and one for a part that starts one.
        auto slot = [&](u32 part) {
            return gemm.parts + (2 * (first_block + part) + (part == 0)) * OWN_FRAGMENTS * THREADS + threadIdx.x;
        };
        const u32 own_part = blockIdx.x - first_block;
#pragma unroll
        for (int i = 0; i < OWN_FRAGMENTS; i++) store_if(true, slot(own_part) + i * THREADS, fragment(i));
        if (!is_last_to_arrive(gemm.arrivals + first_block, count)) return false;
        if constexpr (MAX_PARTS == 2) {
            // Two numbers have the same sum in either order. Registers cannot take all of the other part, so most lands
            // in shared memory.
            constexpr int STAGED = TURING ? 0 : OWN_FRAGMENTS * 3 / 4;
            const float4* const other = slot(1 - own_part);
            uint4* const staged = shared + threadIdx.x;
#pragma unroll
            for (int i = 0; i < STAGED; i++) cp_async_if(true, staged, reinterpret_cast<const uint4*>(other), i * THREADS);
            cp_async_commit();
#pragma unroll
            for (int i = STAGED; i < OWN_FRAGMENTS; i++) add(i, other[i * THREADS], false);
            // Without a barrier the compiler moves some of those loads past the wait.
            __syncthreads();
            cp_async_wait<0>();
#pragma unroll
            for (int i = 0; i < STAGED; i++) add(i, reinterpret_cast<float4*>(staged)[i * THREADS], false);
            __syncthreads();
        } else {
#pragma unroll
            for (u32 part = 0; part < MAX_PARTS; part++) {
                // The branch keeps the compiler from holding more loads than registers take.
                if (part == MAX_PARTS / 2 && OWN_FRAGMENTS > 2 && count <= part) break;
#pragma unroll
                for (int i = 0; i < OWN_FRAGMENTS; i++) {
                    add(i, load_or_zero(slot(part) + i * THREADS, part < 2 || part < count), part == 0);
                }
            }
        }
        return true;
    }

    // Bias and the GLU, whose result takes the gate's place. Columns past the edge become the rows' padding of zeros.
    __device__ __forceinline__ void activate(const float2 (&biases)[OWN_N_TILES]) {
        if (op.bias) {
#pragma unroll
            for (int i = 0; i < OWN_FRAGMENTS; i++) {
                const float2 bias = biases[i % OWN_N_TILES];
                add(i, {bias.x, bias.x, bias.y, bias.y}, false);
            }
        }
        if (op.matrix.gated) {
#pragma unroll
            for (int i = 0; i < 2 * OWN_FRAGMENTS; i++) acc[i / 2][i % 2] = op.glu(acc[i / 2][i % 2], acc[i / 2][2 + i % 2]);
        }
        if (op.matrix.width % 16 != 0) {
#pragma unroll
            for (int i = 0; i < 4 * OWN_FRAGMENTS; i++) {
                const u32 column = op.first_column(own_first_n_tile() + i / 4 % OWN_N_TILES) + i % 4 / 2 * 8 + lane / 4;
                acc[i / 4][i % 4] = column < op.matrix.width ? acc[i / 4][i % 4] : 0;
            }
        }
    }

    // Of a warp's rows in shared memory. Four floats of padding put a fragment's numbers in 32 banks.
    static constexpr int STRIDE = 36;

    // Where a lane's 16 bytes go, when a warp writes its rows as numbers of this type.
    template <class Number> struct Target {
        static constexpr int COLUMNS = 16 / sizeof(Number);
        static constexpr int ROW_LANES = 16 * OWN_N_TILES / COLUMNS;
        // The rows that a warp writes at once.
        static constexpr int STEP = 32 / ROW_LANES;
        // Both within the warp's share.
        u32 row;
        u32 column;
        // How many of the warp's rows exist from the lane's first on. 0 if its columns do not.
        int rows;
        u8* first;
        // In bytes.
        u32 stride;

        __device__ Target(const Tile& tile) : row(tile.lane / ROW_LANES), column(tile.lane % ROW_LANES * COLUMNS) {
            const Linear& op = tile.op;
            const u32 n_tile = tile.own_first_n_tile() + column / 16;
            const bool exists = n_tile < op.matrix.n_tiles && !(op.matrix.gated && column % 16 >= 8);
            rows = exists ? min(int(op.rows - tile.own_first_row()), OWN_ROWS) - int(row) : 0;
            stride = opaque(op.output.padded() * sizeof(Number));
            first = op.output.data + u64(tile.own_first_row() + row) * stride;
            first += (op.first_column(n_tile) + column % 16) * sizeof(Number);
        }

        __device__ float4* at(u32 offset) const { return reinterpret_cast<float4*>(first + u64(offset) * stride); }

        __device__ const float4* read(const float* turned, int offset) const {
            return reinterpret_cast<const float4*>(turned + row * STRIDE + column) + offset * (STRIDE / 4);
        }
    };

    // A warp turns its fragments into rows by way of shared memory, so that each lane writes 16 bytes.
    __device__ __forceinline__ void store() {
        constexpr int MAX_PASS_ROWS = TURING ? 32 : 64;
        constexpr int PASS_ROWS = OWN_ROWS < MAX_PASS_ROWS ? OWN_ROWS : MAX_PASS_ROWS;
        constexpr int PASS_FRAGMENTS = PASS_ROWS / 8 * OWN_N_TILES;
        constexpr int STEP = Target<float>::STEP;
        float* const turned = reinterpret_cast<float*>(shared) + warp * PASS_ROWS * STRIDE;
        float* const lane_turned = turned + lane % 4 * 2 * STRIDE + lane / 4;
        auto turn = [&](int first) {
            __syncwarp();
#pragma unroll
            for (int i = 0; i < 4 * PASS_FRAGMENTS; i++) {
                const int fragment = i / 4;
                const int row = fragment / OWN_N_TILES * 8 + i % 2;
                const int column = fragment % OWN_N_TILES * 16 + i % 4 / 2 * 8;
                lane_turned[row * STRIDE + column] = acc[first / 8 * OWN_N_TILES + fragment][i % 4];
            }
            __syncwarp();
        };

        if (op.output.is_half) {
            const Target<u16> target(*this);
#pragma unroll
            for (int first = 0; first < OWN_ROWS; first += PASS_ROWS) {
                turn(first);
#pragma unroll 2
                for (int row = 0; row < min(PASS_ROWS, target.rows - first); row += Target<u16>::STEP) {
                    const float4 low = target.read(turned, row)[0];
                    const float4 high = target.read(turned, row)[1];
                    *reinterpret_cast<uint4*>(target.at(first + row)) = {to_halves(low.x, low.y), to_halves(low.z, low.w),
                                                                         to_halves(high.x, high.y), to_halves(high.z, high.w)};
                }
            }
            return;
        }
        const Target<float> target(*this);
#pragma unroll
        for (int first = 0; first < OWN_ROWS; first += PASS_ROWS) {
            turn(first);
            float4 residual[PASS_ROWS / STEP] = {};
            if (op.residual && first < target.rows) {
                const int last_row = (target.rows - 1) / STEP * STEP;
#pragma unroll
                for (int row = 0; row < PASS_ROWS; row += STEP) residual[row / STEP] = *target.at(min(first + row, last_row));
            }
#pragma unroll
            for (int row = 0; row < PASS_ROWS; row += STEP) {
                const float4 x = *target.read(turned, row);
                const float4 y = residual[row / STEP];
                store_if(first + row < target.rows, target.at(first + row), {x.x + y.x, x.y + y.y, x.z + y.z, x.w + y.w});
            }
        }
    }
};
