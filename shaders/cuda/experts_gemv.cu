// A mixture of experts for up to eight rows, in two launches. Both are bound by the bytes of the active experts, which are
// those that some row chose, and each reads them once for all rows. Every block routes the rows for itself.
//
// To gemv.cuh the active experts are one matrix. In `experts_up` they lie side by side along the outputs, and a row keeps
// the results of its own experts. In `experts_down` they lie along K, so the sum over a row's experts is the matmul's own.
//
// module experts_gemv_int4_g32 for sm_75 sm_80 sm_90: WEIGHT_BITS=4 K_BLOCK_GROUPS=4
// module experts_gemv_int4_g64 for sm_75 sm_80 sm_90: WEIGHT_BITS=4 K_BLOCK_GROUPS=2
// module experts_gemv_int4_g128 for sm_75 sm_80 sm_90: WEIGHT_BITS=4 K_BLOCK_GROUPS=1
// module experts_gemv_int8_g32 for sm_75 sm_80 sm_90: WEIGHT_BITS=8 K_BLOCK_GROUPS=4
// module experts_gemv_int8_g64 for sm_75 sm_80 sm_90: WEIGHT_BITS=8 K_BLOCK_GROUPS=2
// module experts_gemv_int8_g128 for sm_75 sm_80 sm_90: WEIGHT_BITS=8 K_BLOCK_GROUPS=1
// module experts_gemv_f16 for sm_75 sm_80 sm_90: WEIGHT_BITS=16 K_BLOCK_GROUPS=0
#include "gemv.cuh"
#include "router.cuh"

// One warp routes each.
constexpr u32 MAX_ROWS = WARPS;

struct Experts {
    // Its matrix is the first expert's. The rows between the two kernels are by row and choice: to `experts_up` each is
    // a row, and to `experts_down` a row's are one.
    Linear linear;
    Router router;
    // Of `experts_up`.
    Norm norm;
    // Of `experts_down`: what a shared expert gave. Without one, `data` is null.
    Rows shared;
};

// What a row has of an expert. It is zeros if the row did not choose it.
struct alignas(8) Share {
    // Among the row's choices.
    u32 rank;
    float weight;
};

// In shared memory. The active experts are in the order of their numbers.
struct Active {
    alignas(16) Share shares[MAX_ROWS * MAX_TOP_K][MAX_ROWS];
    u32 experts[MAX_ROWS * MAX_TOP_K];
    alignas(16) u32 is_active[MAX_EXPERTS / 32];

    // How many are active among the experts before this one.
    __device__ __forceinline__ u32 before(u32 expert) const {
        u32 count = 0;
#pragma unroll
        for (int i = 0; i < MAX_EXPERTS / 32; i++) {
            const int bits = int(expert) - 32 * i;
            count += __popc(is_active[i] & (bits >= 32 ? ~0u : (1u << max(bits, 0)) - 1));
        }
        return count;
    }

    // The whole block fills it in, and gets the number of active experts.
    __device__ __forceinline__ u32 route(const Router& router, u32 rows, u32 live_rows) {
        const u32 row = uniform_warp();
        const u32 rank = threadIdx.x % 32;
#pragma unroll 1
        for (u32 i = threadIdx.x; i < rows * router.top_k * MAX_ROWS; i += 32 * WARPS) shares[i / MAX_ROWS][i % MAX_ROWS] = {};
        if (threadIdx.x < MAX_EXPERTS / 32) is_active[threadIdx.x] = 0;
        const Choice choice = row < live_rows ? router.choose(row) : Choice{};
        const bool has_choice = row < live_rows && rank < router.top_k;
        __syncthreads();
        const u32 bit = 1u << choice.expert % 32;
        const bool is_first = has_choice && !(atomicOr(is_active + choice.expert / 32, bit) & bit);
        __syncthreads();
        const u32 index = before(choice.expert);
        if (is_first) experts[index] = choice.expert;
        if (has_choice) shares[index][row] = {rank, choice.weight};
        return __syncthreads_count(is_first);
    }
};

// Takes `length` k-blocks of each active expert in turn, and then the next `length` of each.
struct Cursor {
    const Linear& op;
    const u32* experts;
    u32 active;
    u32 length;
    // Where it is: at which active expert, how far into that the turn starts, and how much of the turn is left.
    u32 index;
    u32 start;
    u32 left;
    const uint4* source;

    __device__ void enter(u32 skipped) {
        source = op.k_block(experts[index] * op.matrix.n_tiles, start + skipped) + threadIdx.x % 32;
        left = length - skipped;
    }

    __device__ void seek(u32 k_blocks) {
        const u32 turn = k_blocks / length;
        index = turn % active;
        start = turn / active * length;
        enter(k_blocks % length);
    }

    __device__ __forceinline__ void advance() {
        source += WEIGHT_CHUNKS;
        if (--left > 0) return;
        index = index + 1 == active ? 0 : index + 1;
        start += index == 0 ? length : 0;
        enter(0);
    }
};

struct GateUp {
    const Experts& op;
    const Active& active;
    LaneInputs lane_inputs;

    __device__ void start(u32 /* n_tile */) {}
    __device__ InputFragment inputs(u32 k_block) const { return lane_inputs.at(k_block, k_block, k_block); }

    __device__ __forceinline__ void finish(u32 n_tile, const float (&acc)[4]) const {
        const Linear& linear = op.linear;
        const u32 column = n_tile % linear.matrix.n_tiles * 8 + threadIdx.x % 32 / 4;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const u32 row = threadIdx.x % 4 * 2 + r;
            const Share share = active.shares[n_tile / linear.matrix.n_tiles][row];
            const float x = linear.glu(acc[r] * (1 / UPPER_UNIT), acc[2 + r] * (1 / LOWER_UNIT));
            if (share.weight != 0) linear.output.halves(row * op.router.top_k + share.rank)[column] = to_half(x);
        }
    }
};

KERNEL(32 * WARPS, 2) experts_up(const Experts op) {
    extern __shared__ uint4 shared[];
    __shared__ Active active;
    const Linear& linear = op.linear;
    const Matrix& matrix = linear.matrix;
    const u32 live_rows = *op.router.live_rows;
    wait_for_previous_kernel();
    const u32 count = active.route(op.router, linear.rows, live_rows);
    const Cursor cursor = {linear, active.experts, count, matrix.n_tiles * matrix.k_blocks};
    Stream<Cursor> stream(shared, cursor, count * matrix.n_tiles, matrix.k_blocks);

    const Inputs inputs(shared, linear.rows, matrix.k_blocks);
    Stager(inputs).normalize(linear.input, op.norm);
    __syncthreads();
    GateUp product = {op, active, inputs};
    stream.run(product, inputs);
}

// With the routing weights of rows 2t and 2t + 1.
struct WeightedFragment {
    InputFragment inputs;
    float weights[2];
};

// A row that did not choose the expert multiplies its first choice's inputs, and drops the product.
INLINE void multiply(float (&acc)[4], const Weights& weights, const WeightedFragment& x) {
    float product[4] = {};
    multiply(product, weights, x.inputs);
#pragma unroll
    for (int i = 0; i < 4; i++) acc[i] = x.weights[i % 2] != 0 ? fmaf(x.weights[i % 2], product[i], acc[i]) : acc[i];
}

struct Down {
    const Experts& op;
    const Active& active;
    LaneInputs lane_inputs;
    // 2³¹ over an expert's k-blocks, rounded up, so that the main loop need not divide.
    u32 reciprocal = 0x7FFFFFFF / op.linear.matrix.k_blocks + 1;
    // Of rows 2t and 2t + 1, and as the accumulators are.
    float shared_weights[2] = {};
    float shared_results[4] = {};

    __device__ u32 row(int r) const { return min(threadIdx.x % 4 * 2 + r, op.linear.rows - 1); }

    __device__ __forceinline__ void start(u32 n_tile) {
        if (!op.shared.data) return;
        const u32 column = min(n_tile, op.linear.matrix.n_tiles - 1) * 16 + threadIdx.x % 32 / 4;
#pragma unroll
        for (int i = 0; i < 4; i++) shared_results[i] = op.shared.floats(row(i % 2))[column + i / 2 * 8];
    }

    __device__ __forceinline__ WeightedFragment inputs(u32 k_block) const {
        const u32 k_blocks = op.linear.matrix.k_blocks;
        const u32 index = __umulhi(2 * k_block, reciprocal);
        const auto at = [&](Share share) { return k_block + (share.rank - index) * k_blocks; };
        const Share* const shares = active.shares[index];
        const Share even = shares[threadIdx.x % 4 * 2];
        const Share odd = shares[threadIdx.x % 4 * 2 + 1];
        return {lane_inputs.at(at(shares[threadIdx.x % 32 / 4]), at(even), at(odd)), {even.weight, odd.weight}};
    }

    __device__ __forceinline__ void finish(u32 n_tile, const float (&acc)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const u32 row = threadIdx.x % 4 * 2 + i % 2;
            const float x = fmaf(shared_weights[i % 2], shared_results[i], acc[i] * (1 / (i < 2 ? UPPER_UNIT : LOWER_UNIT)));
            if (row < op.linear.rows) store_output(op.linear, row, n_tile * 16 + i / 2 * 8 + threadIdx.x % 32 / 4, x);
        }
    }
};

// The logits are older than `experts_up`, so this routes and fills its rings while that still runs.
KERNEL(32 * WARPS, 2) experts_down(const Experts op) {
    extern __shared__ uint4 shared[];
    __shared__ Active active;
    const Linear& linear = op.linear;
    const Matrix& matrix = linear.matrix;
    const u32 count = active.route(op.router, linear.rows, *op.router.live_rows);
    const Cursor cursor = {linear, active.experts, count, matrix.k_blocks};
    Stream<Cursor> stream(shared, cursor, matrix.n_tiles, count * matrix.k_blocks);

    const Inputs inputs(shared, linear.rows, op.router.top_k * matrix.k_blocks);
    Down product = {op, active, inputs};
    product.start(stream.n_tile);
#pragma unroll
    for (int r = 0; r < 2 && op.shared.data; r++) product.shared_weights[r] = op.router.shared_weight(product.row(r));
    Stager(inputs).copy_halves(linear.input);
    __syncthreads();
    stream.run(product, inputs);
}
